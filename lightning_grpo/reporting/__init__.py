"""Completions for people to read: in a terminal, a file, a logger or a report. A model's text stays text in each."""
