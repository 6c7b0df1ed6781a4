"""Tensor code that knows no model."""
