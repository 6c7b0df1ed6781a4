"""How much memory is free, what this model's work costs, and the sizes that follow."""
