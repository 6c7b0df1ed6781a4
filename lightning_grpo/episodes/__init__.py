"""Multi-turn rollouts: tools, environments and agents."""
