"""A user's `torchmetrics.Metric` in `val_metrics`: it sees every held-out completion, and is computed at the end."""

import inspect
from collections.abc import Collection, Mapping
from types import UnionType
from typing import Any, Union, get_args, get_origin

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_grpo.distributed import Ranks
from lightning_grpo.errors import Blame, RewardError, require
from lightning_grpo.ops.shadow import entered, shadow
from lightning_grpo.records import Group, Row, own_copy
from lightning_grpo.rewards.function import Parameters, lacking_column, unique_name

_OF_A_COMPLETION = ("completion", "completions", "preds", "completion_ids", "prompt", "prompts")


def _text_depths(annotation: Any) -> set[int]:
    """In how many lists an annotation takes texts: 0 and 1 for `str | list[str]`."""
    if annotation is str:
        return {0}
    if get_origin(annotation) in (Union, UnionType):
        return {depth for option in get_args(annotation) for depth in _text_depths(option)}
    items = get_args(annotation)
    return {depth + 1 for depth in _text_depths(items[0])} if len(items) == 1 else set()


def _references(cell: Any) -> list[str]:
    """A row's reference texts. An empty cell has none."""
    items = np.array(cell, object).flat
    return [str(item) for item in items if item is not None and item == item]


class HeldOutMetric:
    """Calls the metric's `update` with what it names, as a reward is called, and `compute` after the last batch.

    Every rank updates its copy with all ranks' completions, in the order of the data. So the metric needs no sync of
    its own, and a rank without held-out rows cannot hang the others.
    """

    def __init__(self, metric: Metric, taken_names: Collection[str]) -> None:
        self.metric = metric
        self.name = unique_name(metric, taken_names)
        self.parameters = Parameters.of(metric.update)
        self.per_sample = "completion" in self.parameters.named
        depths = {name: _text_depths(p.annotation) for name, p in inspect.signature(metric.update).parameters.items()}
        is_usable = depths.get("preds") or not metric.update.__module__.startswith("torchmetrics.")
        require(bool(is_usable), f"The metric {self.name} does not take texts. Subclass it with an `update` that does.")
        # BLEU wants a list of references for each text, and would take a string's letters for that list.
        self._target_depths = set() if self.per_sample else depths.get("target", set()) - {0}

    @staticmethod
    def _columns(row: Row) -> dict[str, Any]:
        """Torchmetrics' own text metrics call the reference `target`."""
        target = {"target": row.columns["answer"]} if "answer" in row.columns else {}
        return target | dict(row.columns)

    def check_columns(self, row: Row) -> None:
        columns = self._columns(row)
        for name in self.parameters.required:
            if name not in columns and name not in _OF_A_COMPLETION:
                way_out = "`update` takes columns, `completions`, `completion` or `preds`, and `target` for `answer`."
                raise lacking_column(f"The metric {self.name}", name, row, way_out)
        if self._target_depths == {1} and len(_references(columns.get("target"))) > 1:
            raise RewardError(f"The metric {self.name} takes one reference, but {row.where} has several. Keep one.")

    def _samples(self, group: Group) -> list[dict[str, Any]]:
        row = group.prompt.row
        samples = []
        for completion in group.completions:
            if completion.error is None:
                texts = dict.fromkeys(("completion", "completions", "preds"), completion.text)
                prompts = dict.fromkeys(("prompt", "prompts"), row.prompt)
                offered = self._columns(row) | texts | prompts | {"completion_ids": completion.ids}
                samples.append({name: own_copy(offered[name]) for name in self.parameters.named if name in offered})
        return samples

    def _with_references(self, samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The samples that have a reference, with `target` in a form that the annotation of `update` allows."""
        kept = [sample | {"target": texts} for sample in samples if (texts := _references(sample.get("target")))]
        if 1 in self._target_depths and all(len(sample["target"]) == 1 for sample in kept):
            return [sample | {"target": sample["target"][0]} for sample in kept]
        return kept

    def reset(self) -> None:
        with torch.inference_mode(False):
            self.metric.reset()

    def update(self, groups: list[Group], ranks: Ranks) -> None:
        """Gives the metric one batch. All ranks must call it."""
        own = {group.prompt.row.row_id: self._samples(group) for group in groups}
        by_row = {row_id: samples for share in ranks.gather(own) for row_id, samples in share.items()}
        samples = [sample for row_id in sorted(by_row) for sample in by_row[row_id]]
        if self._target_depths and any("target" in sample for sample in samples):
            samples = self._with_references(samples)
        with Blame(f"The metric {self.name}"), torch.inference_mode(False):
            if self.per_sample:
                for sample in samples:
                    self.metric.update(**sample)
            elif samples:
                names = dict.fromkeys(name for sample in samples for name in sample)
                self.metric.update(**{name: [sample.get(name) for sample in samples] for name in names})

    def compute(self) -> dict[str, float]:
        """By the names to log. A metric that returns a dict has one for each key."""
        if not self.metric.update_called:
            return {}
        unsynced = entered(shadow(part, distributed_available_fn=lambda: False) for part in self.metric.modules())
        with Blame(f"The metric {self.name}"), unsynced:
            result = self.metric.compute()
        if isinstance(result, Mapping):
            return {f"metrics/{self.name}/{key}": self._number(value) for key, value in result.items()}
        return {f"metrics/{self.name}": self._number(result)}

    def _number(self, value: object) -> float:
        if isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1):
            return float(value)
        raise RewardError(f"The metric {self.name} computed {value!r:.80}. Return one number, or a dict of them.")
