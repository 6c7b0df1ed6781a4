"""A group's completions as a table, for a terminal, TensorBoard and Weights & Biases."""

import re

from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from rich import box, get_console
from rich.table import Table
from rich.text import Text

from lightning_grpo.reporting.entries import Entry, number, visible

_FORMULA = re.compile(r"\s*(?:[=@]|[+-](?![\d.,\s]*$))")


def _columns(entries: list[Entry], limit: int | None) -> tuple[list[str], list[list[str]]]:
    names = list(entries[0]["rewards"]) if len(entries[0]["rewards"]) > 1 else []
    totals = ["reward"] if entries[0]["advantage"] is None else ["reward", "advantage"]
    rows = [
        [
            visible(entry["completion"], limit) + (" [cut off]" if entry["truncated"] else ""),
            *(number(entry["rewards"][name]) for name in names),
            *(number(entry[name]) for name in totals),
        ]
        for entry in entries
    ]
    return ["completion", *names, *totals], rows


def print_group(entries: list[Entry], limit: int) -> None:
    first, (header, rows) = entries[0], _columns(entries, limit)
    table = Table(box=box.SIMPLE_HEAD, row_styles=["", "dim"], pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(Text(name), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))  # a plain string would be read as markup
    title = Text(visible(f"\n{first['stage']} step {first['step']} · {first['row']}"), style="bold")
    get_console().print(title, Text(visible(first["prompt"], limit)), table, sep="\n")


def _inert(text: str) -> str:
    """Neither HTML nor Markdown finds any syntax among character references."""
    return re.sub(r"[^\w ]|_", lambda match: "<br>" if match[0] == "\n" else f"&#{ord(match[0])};", text)


def log_table(logger: Logger, entries: list[Entry]) -> None:
    (header, rows), key, step = _columns(entries, None), f"{entries[0]['stage']}/completions", entries[0]["step"]
    header, rows = ["prompt", *header], [[visible(e["prompt"]), *row] for e, row in zip(entries, rows, strict=True)]
    if isinstance(logger, TensorBoardLogger):
        lines = [header, ["---"] * len(header), *rows]
        text = "\n".join(f"| {' | '.join(line if i == 1 else map(_inert, line))} |" for i, line in enumerate(lines))
        logger.experiment.add_text(key, text, step)
    elif isinstance(logger, WandbLogger):  # its tables are exported to spreadsheets
        cells = [[f"'{cell}" if _FORMULA.match(cell) else cell for cell in row[:2]] for row in rows]
        numbers = [[None if cell == number(None) else float(cell) for cell in row[2:]] for row in rows]
        logger.log_table(key, header, [[*a, *b] for a, b in zip(cells, numbers, strict=True)], step=step)
