"""What the command prints: a mistake in its settings, and no noise from other libraries."""
