"""A group as plain data, and its text made harmless."""

import base64
import io
import math
from collections.abc import Collection
from typing import Any

from lightning_grpo.errors import visible
from lightning_grpo.records import Completion, Group, Messages, Row

Entry = dict[str, Any]  # one completion

_THUMBNAIL = (256, 256)
_MAX_THUMBNAILS = 4
_ANSWERS = ("answer", "solution", "ground_truth", "target", "label")
_NO_ANSWERS = ("image", "images", "source", "source_name")


def number(value: float | None) -> str:
    return "–" if value is None else f"{value + 0:.3g}"  # without the sign of a zero


def _content(message: dict[str, Any]) -> str:
    parts = message.get("content", "")
    return parts if isinstance(parts, str) else " ".join(part.get("text", "[image]") for part in parts)


def _transcript(messages: str | Messages) -> str:
    return messages if isinstance(messages, str) else "\n".join(f"{m['role']}: {_content(m)}" for m in messages)


def _turns(group: Group, completion: Completion) -> list[dict[str, Any]]:
    """An episode, message by message. An agent's own opening messages come first."""
    opening = completion.branches[0].prompt.row.prompt if completion.branches else group.prompt.row.prompt
    messages = [
        *(opening if isinstance(opening, list) and opening != group.prompt.row.prompt else ()),
        *(completion.turns or ()),
    ]
    return [
        {"role": m["role"], "name": m.get("name"), "branch": m.get("branch", 0), "text": _content(m)} for m in messages
    ]


def json_safe(value: Any) -> Any:
    """Only what strict JSON holds."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {str(key): json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


def _expected(row: Row, read_by_rewards: Collection[str]) -> dict[str, str]:
    """The columns that the rewards name, or else those that usually hold an answer."""
    known = {name.lower(): value for name, value in row.columns.items() if value is not None}
    names = [name for name in read_by_rewards if name.lower() in known and name.lower() not in _NO_ANSWERS]
    names = names or [name for name in _ANSWERS if name in known]
    return {name: visible(str(known[name.lower()]), 1000) for name in names}


def entries_of(group: Group, stage: str, step: int, read_by_rewards: Collection[str]) -> list[Entry]:
    row = group.prompt.row
    shared = {"stage": stage, "step": step, "row": row.where, "prompt": _transcript(row.prompt)}
    shared |= {"expected": _expected(row, read_by_rewards)} | ({"source": row.source} if row.source else {})  # type: ignore[dict-item]
    entries = [
        {
            **shared,
            "completion": _transcript(completion.turns or completion.text),
            "reward": group.rewards[i],
            "rewards": {name: values[i] for name, values in group.scores.items()},
            "advantage": group.advantages[i] if group.advantages else None,
            "tokens": len(completion.ids),
            "truncated": completion.truncated,
            "extra": {name: values[i] for name, values in group.extras.items()},
        }
        | ({"turns": _turns(group, completion)} if completion.turns else {})
        | ({"error": completion.error} if completion.error else {})
        for i, completion in enumerate(group.completions)
    ]
    return json_safe(entries)


def thumbnails(group: Group) -> list[str]:
    """JPEG, in base64."""
    found = []
    for load in group.prompt.row.images[:_MAX_THUMBNAILS]:
        image = load()
        file = io.BytesIO()
        image.thumbnail(_THUMBNAIL)
        image.save(file, "JPEG", quality=85)
        found.append(base64.b64encode(file.getvalue()).decode())
    return found
