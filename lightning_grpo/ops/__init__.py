"""Tensor code that knows no model: the tiled head, packed attention and matmuls."""
