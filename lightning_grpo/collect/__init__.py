"""Rows in, scored groups out."""
