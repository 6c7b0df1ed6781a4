"""Several ranks: who they are, what they exchange, and their shards of a tensor."""
