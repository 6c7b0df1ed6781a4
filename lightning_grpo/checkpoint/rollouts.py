"""Rollouts in flight, in the form that a checkpoint holds them."""

from dataclasses import replace
from itertools import chain
from typing import Any

import torch

from lightning_grpo.checkpoint.format import plain
from lightning_grpo.records import Completion, Group, Prompt, Row

_BY_TOKEN = {"ids": torch.int32, "logprobs": torch.float64, "loss_mask": torch.bool}  # lists would load slowly


def stored(group: Group, scored: bool) -> dict[str, Any]:
    completions = group.completions
    by_token = {
        name: torch.tensor(list(chain.from_iterable(getattr(c, name) for c in completions)), dtype=dtype)
        for name, dtype in _BY_TOKEN.items()
    }
    rest = {
        "prompt": group.prompt.row.prompt,
        "policy_version": group.policy_version,
        "lengths": [len(c.ids) for c in completions],
        "completions": [{"truncated": bool(c.truncated), "text": c.text, "turns": c.turns} for c in completions],
        "scores": group.scores if scored else {},
        "extras": group.extras if scored else {},
    }
    return plain(rest) | by_token | {"prompt_ids": torch.tensor(group.prompt.ids, dtype=torch.int32)}


def as_begun(row: Row, entry: dict[str, Any]) -> Row:
    """With the first observation that its environments gave."""
    return replace(row, prompt=entry["prompt"])


def restored(entry: dict[str, Any], prompt: Prompt | None) -> Group | None:
    """None if the row is no longer the prompt that it was."""
    if prompt is None or prompt.ids != entry["prompt_ids"].tolist():
        return None
    parts = {name: entry[name].split(entry["lengths"]) for name in _BY_TOKEN}
    completions = [
        Completion(**{name: values[index].tolist() for name, values in parts.items()}, **rest)
        for index, rest in enumerate(entry["completions"])
    ]
    return Group(prompt, completions, entry["scores"], extras=entry["extras"], policy_version=entry["policy_version"])
