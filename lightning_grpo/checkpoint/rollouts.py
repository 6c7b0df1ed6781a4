"""Rollouts in flight, in the form that a checkpoint holds them."""

from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import chain
from typing import Any

import torch

from lightning_grpo.checkpoint.format import plain
from lightning_grpo.checkpoint.values import UnstorableError, decoded, digest, encoded
from lightning_grpo.records import Branch, Completion, Group, Prompt, Row
from lightning_grpo.rollout.base import Sampling

_BY_TOKEN = {"ids": torch.int32, "logprobs": torch.float64, "loss_mask": torch.bool}  # lists would load slowly
_PLAIN = ("text", "turns", "agent_reward", "error")


def _scoring(group: Group) -> dict[str, Any]:
    """What the rewards gave, or nothing if a checkpoint cannot hold it all. A resume then scores the group again."""
    try:
        return {"scores": plain(group.scores), "failed": plain(group.failed), "extras": encoded(group.extras)}
    except UnstorableError:
        return {}


def stored(group: Group, scored: bool) -> dict[str, Any]:
    completions = group.completions
    prompts = group.prompts
    by_token = {
        name: torch.tensor(list(chain.from_iterable(getattr(c, name) for c in completions)), dtype=dtype)
        for name, dtype in _BY_TOKEN.items()
    }
    rest: dict[str, Any] = {
        "prompt": group.prompt.row.prompt,
        "policy_version": group.policy_version,
        "lengths": [len(c.ids) for c in completions],
        "tools": group.prompt.row.tools,
        "completions": [
            {name: getattr(c, name) for name in _PLAIN} | {"truncated": bool(c.truncated), "overran": bool(c.overran)}
            for c in completions
        ],
        "branches": [[(prompts.index(branch.prompt), branch.length) for branch in c.branches] for c in completions],
        "other_prompts": [
            {"messages": p.row.prompt, "tools": p.row.tools, "ids": p.ids}
            | {"template_kwargs": dict(p.row.format.chat_template_kwargs)}
            for p in prompts[1:]
        ],
        "columns": digest(group.prompt.row.columns),
        "scores": {},
        "failed": {},
        "extras": {},
    }
    prompt_ids = torch.tensor(group.prompt.ids, dtype=torch.int32)
    drawn: dict[str, Any] = {"kept": [torch.tensor(c.kept, dtype=torch.int32) for c in completions]}
    drawn["experts"] = [c.experts for c in completions]
    return plain(rest) | by_token | drawn | {"prompt_ids": prompt_ids} | (_scoring(group) if scored else {})


def _sampling_values(sampling: Sampling) -> dict[str, Any]:
    as_lists = {"stop": sampling.stop_strings, "stop_token_ids": sorted(map(int, sampling.stop_token_ids or ()))}
    return asdict(sampling) | as_lists


def stored_paused(group: Group, paused: list[int], sampling: Sampling) -> dict[str, Any]:
    """A group whose `paused` completions have yet to end. Their lengths are their places in their random numbers."""
    return stored(group, scored=False) | {"paused": paused, "sampling": encoded(_sampling_values(sampling))}


def sampling_of(entry: dict[str, Any], current: Sampling) -> Sampling:
    """The settings that a paused group began with."""
    values = decoded(entry["sampling"])
    return current if values == _sampling_values(current) else Sampling(**values)


def has_same_columns(entry: dict[str, Any], row: Row) -> bool | None:
    """Whether the row's columns are those that the rollout was made with. None if the entry does not say."""
    return entry["columns"] and entry["columns"] == digest(row.columns)


def forget_scores(group: Group) -> None:
    group.scores = {}
    group.failed = {}
    group.extras = {}
    for completion in group.completions:
        if completion.ids:  # a reward had dropped it; a failed episode has no tokens
            completion.error = None


def as_begun(row: Row, entry: dict[str, Any]) -> Row:
    """With the first observation and the tools that its environments gave."""
    return replace(row, prompt=entry["prompt"], tools=row.tools if entry["tools"] is None else entry["tools"])


def restored(entry: dict[str, Any], prompt: Prompt | None, encode: Callable[..., Prompt | None]) -> Group | None:
    """None if a prompt is no longer what it was. `encode` makes a branch's, from its messages and its tools."""
    if prompt is None or prompt.ids != entry["prompt_ids"].tolist():
        return None
    prompts = [prompt]
    for other in entry["other_prompts"]:
        again = encode(other["messages"], other["tools"], other["template_kwargs"])
        if again is None or again.ids != other["ids"]:
            return None
        prompts.append(again)
    parts = {name: entry[name].split(entry["lengths"]) for name in _BY_TOKEN}
    completions = [
        Completion(**{name: values[index].tolist() for name, values in parts.items()}, **rest)
        for index, rest in enumerate(entry["completions"])
    ]
    for completion, branches in zip(completions, entry["branches"], strict=False):
        completion.branches = [Branch(prompts[place], length) for place, length in branches]
    for completion, kept, experts in zip(completions, entry["kept"], entry["experts"], strict=False):
        completion.kept = kept.tolist()
        completion.experts = experts
    as_stored = {name: entry[name] for name in ("scores", "policy_version", "failed")}
    return Group(prompt, completions, extras=decoded(entry["extras"]), **as_stored)
