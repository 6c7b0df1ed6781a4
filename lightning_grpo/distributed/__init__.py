"""Several ranks: who they are, what they exchange, and which strategies can run them."""
