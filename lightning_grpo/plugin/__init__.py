"""All that touches Lightning's loops: the step's boundary, signals, checkpoints, strategies and the bar."""
