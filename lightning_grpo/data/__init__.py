"""Rows in, encoded prompts out, and the position that a run resumes from."""
