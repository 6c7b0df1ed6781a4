"""What a transformers model is: loading it, finding its parts, running it once, and exporting it."""
