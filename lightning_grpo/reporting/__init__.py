"""What people read of a run: advice, error bars, tables and pages. A model's text stays text in each."""
