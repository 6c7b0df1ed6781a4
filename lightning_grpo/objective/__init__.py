"""Advantages and losses: functions of rewards and log-probs, with no model in sight."""
