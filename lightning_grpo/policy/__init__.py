"""The log-probs of samples: layouts and their checks, the reference, the teacher, and the sharded form."""
