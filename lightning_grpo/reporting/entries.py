"""A group's completions as plain data and as tables, for the logs, the terminal and the report."""

import base64
import io
import json
import math
import re
from collections import defaultdict
from statistics import fmean
from typing import Any

from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from rich import box, get_console
from rich.table import Table
from rich.text import Text

from lightning_grpo.data.rows import IMAGE_COLUMNS, fold
from lightning_grpo.errors import visible
from lightning_grpo.records import Completion, Group, Messages, Row
from lightning_grpo.reporting.scores import Scores, Weights
from lightning_grpo.rewards.scorer import Scorer

Entry = dict[str, Any]  # one completion
Example = dict[str, Any]  # one group on a page: its "entries", and its "images" from `thumbnails`

COMPLETIONS_ON_PAGE = 8  # of one group
_THUMBNAIL = (256, 256)
_MAX_THUMBNAILS = 4
ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "target", "label")
_NON_ANSWER_COLUMNS = ("image", "images", "source", "source_name")
ROWS_ON_PAGE = 10
_MOST_VALUES = 30  # of a column
_FORMULA = re.compile(r"\s*(?:[=@]|[+-](?![\d.,\s]*$))")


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
        {"role": turn["role"], "name": turn.get("name"), "branch": turn.get("branch", 0), "text": _content(turn)}
        for turn in messages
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


def entries_of(group: Group, stage: str, step: int, scorer: Scorer) -> list[Entry]:
    """One entry for each completion of a group."""
    read_by_rewards = dict.fromkeys(name for function in scorer.functions for name in function.columns)
    row = group.prompt.row
    # The columns that the rewards name, or else those that usually hold an answer.
    known = {name.lower(): value for name, value in row.columns.items() if value is not None}
    names = [name for name in read_by_rewards if name.lower() in known and name.lower() not in _NON_ANSWER_COLUMNS]
    names = names or [name for name in ANSWER_COLUMNS if name in known]
    shared: Entry = {
        "stage": stage,
        "step": step,
        "row": row.where,
        "prompt": _transcript(row.prompt),
        "expected": {name: visible(str(known[name.lower()]), 1000) for name in names},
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


def worst_first(scores: dict[str, Scores], weights: Weights) -> list[int]:
    """The keys of the prompts that fall short of each reward's best score seen, or of 1 where all its scores are 0."""
    rewards = scores["reward"]
    unearned = [name for name, own in scores.items() if weights.get(name, 0) > 0 and own.lowest == own.highest == 0]
    best = rewards.highest + sum(weights[name] for name in unearned)
    means = rewards.by_prompt
    return sorted((key for key in means if means[key] < best - 1e-9), key=means.__getitem__)


def worst_completion(row: Row, entries: list[Entry], mean: float) -> dict[str, Any]:
    worst = min(entries, key=lambda entry: (entry["reward"] is not None, entry["reward"]))
    return {"entries": [worst], "images": thumbnails(row), "mean": mean}


def as_line(row: Row) -> str:
    """The row with the user's own columns, as a line of a training file. Its images' paths hold from any folder."""
    entry = row.origin[1]

    def placed(cell: Any) -> Any:
        if isinstance(cell, list):
            return list(map(placed, cell))
        is_path = isinstance(cell, str) and 0 < len(cell) < 256 and (entry.folder / cell).is_file()
        return str((entry.folder / cell).resolve()) if is_path else cell

    record = {name: placed(cell) if fold(name) in IMAGE_COLUMNS else cell for name, cell in entry.record.items()}
    return json.dumps(json_safe(record)) + "\n"


def breakdown(column: str, values: dict[int, str], scores: dict[str, Scores]) -> list[list[str]]:
    """A header, and a line for each of the column's commonest values, the worst first."""
    keys = defaultdict(list)
    for key in scores["reward"].by_prompt:
        keys[values[key]].append(key)
    shown = {name: own.by_prompt for name, own in scores.items() if not name.startswith("pass@")}
    commonest = sorted(keys, key=lambda value: -len(keys[value]))[:_MOST_VALUES]
    lines = [[column, "prompts", *shown]]
    for value in sorted(commonest, key=lambda value: fmean(shown["reward"][key] for key in keys[value])):
        means = ([own[key] for key in keys[value] if key in own] for own in shown.values())
        lines.append([value, str(len(keys[value])), *(number(fmean(own) if own else None) for own in means)])
    return lines


def _each_reward(entry: Entry) -> dict[str, str]:
    """The score from each reward, or nothing if there is only one reward."""
    return {name: number(value) for name, value in entry["rewards"].items() if len(entry["rewards"]) > 1}


def _totals(entry: Entry) -> dict[str, str]:
    """The total reward, and in training the advantage."""
    names = ["reward"] if entry["stage"] == "val" else ["reward", "advantage"]
    return {name: number(entry[name]) for name in names}


def _completion(entry: Entry, limit: int | None = None) -> str:
    text = visible(entry["completion"], limit)
    if entry["truncated"]:
        text += " [cut off]"
    if "error" in entry:
        text += " [left out]"  # an error may quote a key, so only the terminal and completions.jsonl have its text
    return text


def print_group(entries: list[Entry], limit: int) -> None:
    """Prints a group's table. Everything goes in as `Text`, since rich would read a plain string as markup."""
    first = entries[0]
    table = Table(box=box.HORIZONTALS, show_lines=True, pad_edge=False)
    table.add_column("completion", overflow="fold")
    for name in _totals(first):
        table.add_column(name, justify="right", no_wrap=True)
    for entry in entries:
        scores = _each_reward(entry)
        text = Text(_completion(entry, limit))
        if "error" in entry:
            text.append(f" {visible(entry['error'], limit)}")
        if scores:  # below the text, which a column for each would squeeze
            text.append("\n" + ", ".join(f"{name} {value}" for name, value in scores.items()), style="dim")
        table.add_row(text, *map(Text, _totals(entry).values()))
    title = Text(visible(f"\n{first['stage']} step {first['step']} · {first['row']}"), style="bold")
    expected = [Text(visible(f"{name}: {value}", limit), style="dim") for name, value in first["expected"].items()]
    get_console().print(title, Text(visible(first["prompt"], limit)), *expected, table, sep="\n")


def _escaped(text: str) -> str:
    """The text with its punctuation as character references, in which neither HTML nor Markdown finds syntax."""
    return re.sub(r"[^\w ]|_", lambda match: "<br>" if match[0] == "\n" else f"&#{ord(match[0])};", text)


def _spreadsheet_row(row: list[str]) -> list[str | float | None]:
    """A row with its scores as numbers, and a quote before any text that a spreadsheet would run as a formula."""
    texts = [f"'{cell}" if _FORMULA.match(cell) else cell for cell in row[:2]]
    scores = [None if cell == number(None) else float(cell) for cell in row[2:]]
    return [*texts, *scores]


def log_table(logger: Logger, entries: list[Entry]) -> None:
    """Sends the entries to TensorBoard or Weights & Biases. Other loggers get nothing."""
    first = entries[0]
    key = f"{first['stage']}/completions"
    header = ["prompt", "completion", *_each_reward(first), *_totals(first)]
    rows = [
        [visible(entry["prompt"]), _completion(entry), *_each_reward(entry).values(), *_totals(entry).values()]
        for entry in entries
    ]
    if isinstance(logger, TensorBoardLogger):
        lines = [list(map(_escaped, header)), ["---"] * len(header)]
        lines += [list(map(_escaped, row)) for row in rows]
        logger.experiment.add_text(key, "\n".join(f"| {' | '.join(cells)} |" for cells in lines), first["step"])
    elif isinstance(logger, WandbLogger):  # its tables are exported to spreadsheets
        logger.log_table(key, header, [_spreadsheet_row(row) for row in rows], step=first["step"])
