"""A `config.yaml` that the first release saved names this function here."""

from lightning_grpo.episodes.tools import parse_tool_calls

__all__ = ["parse_tool_calls"]
