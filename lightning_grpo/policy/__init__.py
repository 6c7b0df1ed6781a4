"""The log-probs of samples: layouts and their checks, the reference, and the sharded form."""
