"""The README.md of an export: its base, its rewards, its settings and its held-out scores. It may be published."""

import hashlib
import os
import re
from importlib.resources import files
from pathlib import Path, PurePath
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from peft import PeftModel

from lightning_grpo.errors import visible
from lightning_grpo.model import anatomy
from lightning_grpo.reporting.results import Results
from lightning_grpo.reporting.scores import Scores, gaming
from lightning_grpo.reporting.settings import PROMPTS, as_yaml, shareable

NAME = "README.md"
_CHOSEN = "This step was chosen as the best on these rows, so its score is partly luck. Confirm it on other rows."
_LAST_LINE = "<!-- lightning-grpo {}: once you edit this file, no export replaces it. -->\n"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# All but what is harmless in a name: an underscore inside a word, and the @ of pass@8.
_MARKUP = re.compile(r"[^\w .,/()@%+:-]|(?<=\w):(?! )|(?<![^\W_])_|_(?![^\W_])|@(?!\d+$)|(?<=www)\.|^[-.+]")


def _as_text(text: str) -> str:
    """One line in which Markdown finds no markup, no HTML and no link."""
    line = " ".join(visible(text).split())
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", line)


def _without_folders(value: Any) -> Any:
    """Settings with each absolute path cut to its last part, since the rest may name a user or a project."""
    if isinstance(value, dict):
        return {name: item if name in PROMPTS else _without_folders(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    if not isinstance(value, str):
        return value
    if os.path.isabs(value):
        return PurePath(value).name
    source, separator, path = value.partition(": ")  # a named source
    return source + separator + PurePath(path).name if os.path.isabs(path) else value


def _cell(scores: Scores | None) -> str:
    if not scores:
        return "–"
    error = scores.standard_error
    return f"{scores.mean:.3g}" + ("" if error is None else f" ± {error:.2g}")


def _score_table(scores: dict[str, dict[str, Scores]]) -> list[list[str]]:
    """A line for each score, and a column for each stage."""
    names = dict.fromkeys(name for by_name in scores.values() for name in by_name)
    if not names:
        return []
    lines = [["score", *scores], ["---"] * (len(scores) + 1)]
    for name in sorted(names, key=lambda name: (name != "reward", len(name) if "@" in name else 0, name)):
        lines.append([_as_text(name), *(_cell(by_name.get(name)) for by_name in scores.values())])
    return lines


def _signed(text: str) -> str:
    return text + _LAST_LINE.format(hashlib.sha256(text.encode()).hexdigest()[:12])


def render_card(model: Any, merge: bool, steps: int, rewards: list[str], results: Results) -> str:
    base = anatomy.transformer_of(model)
    name = str(base.name_or_path)
    is_on_hub = bool(_HUB_NAME.fullmatch(name)) and not os.path.exists(name)
    is_adapter = isinstance(model, PeftModel) and not merge
    stages = results.stages()
    tables = list(stages.values())
    scores = {label: table.columns(results.weights, tables) for label, table in stages.items()}
    verdict = results.verdict(quotes=False)  # a completion may quote private data
    if results.is_chosen:
        verdict = [*gaming(tables[-2:][0], tables[-1], results.weights, quotes=False), _CHOSEN]
    prompts = max((len(own.by_prompt) for by_name in scores.values() for own in by_name.values()), default=0)
    notes = [f"Each is a mean ± its standard error over {prompts:,} prompts, measured in training, before any export."]
    if f"step {steps}" not in scores:
        notes.append(f"The weights in this folder are those of step {steps}, which was not scored.")
    data = ModelCardData(
        base_model=name if is_on_hub else None,  # the Hub refuses a card that names a folder
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="image-text-to-text" if anatomy.tower_of(base) else "text-generation",
        tags=["lightning-grpo", "grpo"] if rewards else ["lightning-grpo"],
    )
    settings = as_yaml(_without_folders(results.settings)) if results.settings else ""
    card = ModelCard.from_template(
        data,
        template_str=files(__package__).joinpath("templates", "model_card.md").read_text("utf-8"),
        base=_as_text(shareable(_without_folders(name)) or "an unnamed model"),
        is_adapter=is_adapter,
        steps=steps,
        rewards=list(map(_as_text, rewards)),
        table=_score_table(scores),
        verdict=[_as_text(line) for line in verdict],
        notes=notes,
        settings=settings,
        fence="```" + max(re.findall("`+", settings), key=len, default=""),  # longer than any that the settings hold
    )
    return _signed(str(card).rstrip() + "\n\n")


def may_write_card(folder: Path) -> bool:
    """Whether the folder has no README.md, or one that an export wrote and nobody has edited."""
    path = folder / NAME
    if not path.exists():
        return True
    text = path.read_text("utf-8", errors="replace")
    return text == _signed(text.rpartition("<!-- lightning-grpo ")[0])
