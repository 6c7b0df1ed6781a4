"""Rows in, encoded prompts out, and the position that a run resumes from."""

from lightning_grpo.data.module import PromptDataModule

__all__ = ["PromptDataModule"]
