"""A group's completions as plain data, for the logs and the report."""

import base64
import io
import math
from collections.abc import Collection
from typing import Any

from lightning_grpo.errors import visible
from lightning_grpo.records import Completion, Group, Messages, Row
from lightning_grpo.rewards.scorer import Scorer

Entry = dict[str, Any]  # one completion
Example = dict[str, Any]  # one group on a page: its "entries", and its "images" from `thumbnails`

COMPLETIONS_ON_PAGE = 8  # of one group
_THUMBNAIL = (256, 256)
_MAX_THUMBNAILS = 4
ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "target", "label")
_NON_ANSWER_COLUMNS = ("image", "images", "source", "source_name")


def number(value: float | None) -> str:
    """A score as text for a table, or a dash for None."""
    return "–" if value is None else f"{value + 0:.3g}"  # without the sign of a zero


def _content(message: dict[str, Any]) -> str:
    content = message.get("content", "")
    if isinstance(content, str):
        return content
    return " ".join(part.get("text", "[image]") for part in content)


def _transcript(messages: str | Messages) -> str:
    if isinstance(messages, str):
        return messages
    return "\n".join(f"{message['role']}: {_content(message)}" for message in messages)


def _turns(group: Group, completion: Completion) -> list[dict[str, Any]]:
    """An episode, message by message. An agent's own opening messages come first."""
    messages: Messages = []
    if completion.branches:
        opening = completion.branches[0].prompt.row.prompt
        if isinstance(opening, list) and opening != group.prompt.row.prompt:
            messages += opening
    messages += completion.turns or []
    return [
        {
            "role": message["role"],
            "name": message.get("name"),
            "branch": message.get("branch", 0),
            "text": _content(message),
        }
        for message in messages
    ]


def json_safe(value: Any) -> Any:
    """The value in types that strict JSON holds: NaN and infinity become None, and other objects become text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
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
    names = [name for name in read_by_rewards if name.lower() in known and name.lower() not in _NON_ANSWER_COLUMNS]
    names = names or [name for name in ANSWER_COLUMNS if name in known]
    return {name: visible(str(known[name.lower()]), 1000) for name in names}


def entries_of(group: Group, stage: str, step: int, scorer: Scorer) -> list[Entry]:
    """One entry for each completion of a group."""
    read_by_rewards = dict.fromkeys(name for function in scorer.functions for name in function.columns)
    row = group.prompt.row
    shared: Entry = {
        "stage": stage,
        "step": step,
        "row": row.where,
        "prompt": _transcript(row.prompt),
        "expected": _expected(row, read_by_rewards),
    }
    if row.source:
        shared["source"] = row.source
    entries = []
    for index, completion in enumerate(group.completions):
        entry = {
            **shared,
            "completion": _transcript(completion.turns or completion.text),
            "reward": group.rewards[index],
            "rewards": {name: values[index] for name, values in group.scores.items()},
            "advantage": group.advantages[index] if group.advantages else None,
            "tokens": len(completion.ids),
            "truncated": completion.truncated,
            "extra": {name: values[index] for name, values in group.extras.items()},
        }
        if completion.turns:
            entry["turns"] = _turns(group, completion)
        if completion.error:
            entry["error"] = completion.error
        entries.append(entry)
    return json_safe(entries)


def example_of(entries: list[Entry], images: list[str]) -> Example:
    return {"entries": entries[:COMPLETIONS_ON_PAGE], "images": images}


def thumbnails(row: Row) -> list[str]:
    """Small copies of the prompt's first images, as JPEG in base64."""
    found = []
    for load in row.images[:_MAX_THUMBNAILS]:
        image = load()
        file = io.BytesIO()
        image.thumbnail(_THUMBNAIL)
        image.save(file, "JPEG", quality=85)
        found.append(base64.b64encode(file.getvalue()).decode())
    return found
