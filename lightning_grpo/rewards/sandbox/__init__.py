"""Running untrusted Python, confined by Landlock, seccomp and resource limits."""
