"""The default engine: generation with the model in training itself."""
