"""A step: collecting groups, the update, and its metrics."""
