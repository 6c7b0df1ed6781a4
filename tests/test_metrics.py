import math
from pathlib import Path

import harness
import launch
import pytest
import torch
from harness import Scripted
from tiny_models import tiny_model
from torchmetrics import Metric, MetricCollection
from torchmetrics.text import WordErrorRate

from lightning_grpo import PromptDataModule, RewardError, cli
from lightning_grpo.distributed import Ranks
from lightning_grpo.metrics import Metrics


def test_means_are_weighted_sums_are_exact_and_a_nan_stays_one():
    metrics = Metrics()
    metrics.add("mean", torch.tensor([1.0, 2.0, 3.0]))
    metrics.add("mean", 10.0)
    metrics.add("tokens", [2**24, 1], "sum")
    metrics.add("most", [-3.0, -2.0], "max")
    metrics.add("broken", [1.0, math.nan])
    values = metrics.drain(Ranks())
    assert math.isnan(values.pop("broken"))
    assert values == {"mean": 4.0, "most": -2.0, "tokens": 2**24 + 1}
    assert metrics.drain(Ranks()) == {}


class MedianLength(Metric):
    """No mean of its batches' values gives this."""

    def __init__(self):
        super().__init__()
        self.add_state("lengths", [], dist_reduce_fx="cat")

    def update(self, completion, completion_ids, number):
        self.lengths.append(torch.tensor([len(completion_ids) + number**3]))

    def compute(self):
        return {"median": torch.cat(self.lengths).median(), "count": len(self.lengths)}


def validate(metrics, rows=3, times=1, **trainer):
    module = harness.module_for(tiny_model("llama"), rollout=Scripted(), val_metrics=metrics)
    data = PromptDataModule(val=[row | {"answer": "w1"} for row in harness.rows()[:rows]], batch_size=2, chat=False)
    for _ in range(times):
        (logged,) = harness.trainer_for(**trainer).validate(module, data, verbose=False)
    return logged


def test_a_users_metric_sees_every_held_out_completion_once():
    logged = validate([MedianLength(), MetricCollection([WordErrorRate()])], times=2)
    lengths = sorted(length + number**3 for length in (1, 12, 7, 3) for number in range(3))
    assert logged["val/metrics/median_length/median"] == lengths[5]
    assert logged["val/metrics/median_length/count"] == 12
    # Against a reference of one word that it lacks, each word of a completion is an error.
    assert logged["val/metrics/word_error_rate"] == pytest.approx((1 + 12 + 7 + 3) / 4)


def test_a_metric_that_cannot_work_is_named():
    class NeedsMore(MedianLength):
        def update(self, completions, level):
            pass

    class GivesMany(MedianLength):
        def compute(self):
            return torch.cat(self.lengths)

    with pytest.raises(RewardError, match=r"needs_more needs 'level'.*no such column"):
        validate([NeedsMore()])
    with pytest.raises(RewardError, match=r"gives_many computed.*one number"):
        validate([GivesMany()])


def test_a_yaml_can_name_a_metric(config):
    Path("rows.csv").write_text("prompt,answer\nw5 w6,w1\n")
    metrics = "--model.val_metrics=[{class_path: torchmetrics.text.WordErrorRate}]"
    assert cli.run(["validate", config, metrics]).model.logged["metrics/word_error_rate"] > 0


def on_two_ranks():
    return [validate([MedianLength()], rows, **launch.spread("ddp")) for rows in (3, 1)]


@pytest.mark.slow
def test_a_metric_has_one_processs_value_on_two_ranks_even_if_one_has_no_row(tmp_path):
    names = "val/metrics/median_length/median", "val/metrics/median_length/count"
    expected = [[validate([MedianLength()], rows)[name] for name in names] for rows in (3, 1)]
    for found in launch.results(on_two_ranks, tmp_path, ranks=2):
        assert [[logged[name] for name in names] for logged in found] == expected
