"""Tensor code that knows no model: the tiled head, attention over packs and pages, filters and matmuls."""
