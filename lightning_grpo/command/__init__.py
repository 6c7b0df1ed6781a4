"""The parts of `lightning-grpo`: its defaults and messages, resuming, the warm start, `check` and `compare`."""
