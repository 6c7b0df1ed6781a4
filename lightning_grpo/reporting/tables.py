"""A group's completions as a table, for a terminal, TensorBoard and Weights & Biases."""

import re

from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from rich import box, get_console
from rich.table import Table
from rich.text import Text

from lightning_grpo.errors import visible
from lightning_grpo.reporting.entries import Entry, number

_FORMULA = re.compile(r"\s*(?:[=@]|[+-](?![\d.,\s]*$))")


def _parts(entry: Entry) -> tuple[dict[str, str], dict[str, str]]:
    """Each reward, where there are several, and the totals."""
    each = entry["rewards"] if len(entry["rewards"]) > 1 else {}
    totals = ["reward"] if entry["stage"] == "val" else ["reward", "advantage"]
    return {name: number(value) for name, value in each.items()}, {name: number(entry[name]) for name in totals}


def _completion(entry: Entry, limit: int | None = None) -> str:
    left_out = f" [left out: {visible(entry['error'], limit)}]" if "error" in entry else ""
    return visible(entry["completion"], limit) + (" [cut off]" if entry["truncated"] else "") + left_out


def print_group(entries: list[Entry], limit: int) -> None:
    """Everything goes in as `Text`: a plain string would be read as markup."""
    first = entries[0]
    table = Table(box=box.HORIZONTALS, show_lines=True, pad_edge=False)
    table.add_column("completion", overflow="fold")
    for name in _parts(first)[1]:
        table.add_column(name, justify="right", no_wrap=True)
    for entry in entries:
        (each, totals) = _parts(entry)
        text = Text(_completion(entry, limit))
        if each:  # below the text, which a column for each would squeeze
            text.append("\n" + ", ".join(f"{name} {value}" for name, value in each.items()), style="dim")
        table.add_row(text, *map(Text, totals.values()))
    title = Text(visible(f"\n{first['stage']} step {first['step']} · {first['row']}"), style="bold")
    expected = [Text(visible(f"{name}: {value}", limit), style="dim") for name, value in first["expected"].items()]
    get_console().print(title, Text(visible(first["prompt"], limit)), *expected, table, sep="\n")


def _inert(text: str) -> str:
    """Neither HTML nor Markdown finds any syntax among character references."""
    return re.sub(r"[^\w ]|_", lambda match: "<br>" if match[0] == "\n" else f"&#{ord(match[0])};", text)


def log_table(logger: Logger, entries: list[Entry]) -> None:
    key = f"{entries[0]['stage']}/completions"
    step = entries[0]["step"]
    header = ["prompt", "completion", *(name for part in _parts(entries[0]) for name in part)]
    rows = [[visible(e["prompt"]), _completion(e), *(v for part in _parts(e) for v in part.values())] for e in entries]
    if isinstance(logger, TensorBoardLogger):
        lines = [header, ["---"] * len(header), *rows]
        text = "\n".join(f"| {' | '.join(line if i == 1 else map(_inert, line))} |" for i, line in enumerate(lines))
        logger.experiment.add_text(key, text, step)
    elif isinstance(logger, WandbLogger):  # its tables are exported to spreadsheets
        cells = [[f"'{cell}" if _FORMULA.match(cell) else cell for cell in row[:2]] for row in rows]
        numbers = [[None if cell == number(None) else float(cell) for cell in row[2:]] for row in rows]
        logger.log_table(key, header, [[*a, *b] for a, b in zip(cells, numbers, strict=True)], step=step)
