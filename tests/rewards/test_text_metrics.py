"""Torchmetrics' text metrics get the references in the form that each wants."""

import pytest
from scoring import group_of
from torchmetrics import text

from lightning_grpo import RewardError
from lightning_grpo.distributed import Ranks
from lightning_grpo.rewards.torch_metrics import HeldOutMetric

SAID = "the cat sat on the mat"
WITH_SEVERAL = [
    (text.BLEUScore, 1),
    (text.SacreBLEUScore, 1),
    (text.CHRFScore, 1),
    (text.TranslationEditRate, 0),
]
WITH_ONE = [(text.WordErrorRate, 0), (text.CharErrorRate, 0), (text.EditDistance, 0), (text.WordInfoPreserved, 1)]


def computed(kind, *rows):
    """Each row is a completion and its answer."""
    metric = HeldOutMetric(kind(), ())
    groups = [group_of(said, said, answer=answer) for said, answer in rows]
    for number, group in enumerate(groups):
        object.__setattr__(group.prompt.row, "row_id", number)
        metric.check_columns(group.prompt.row)
    metric.update(groups, Ranks())
    (value,) = metric.compute().values()
    return value


@pytest.mark.parametrize(("kind", "best"), WITH_SEVERAL + WITH_ONE)
def test_perfect_output_gets_the_best_value_whatever_the_cell_holds(kind, best):
    assert computed(kind, (SAID, SAID)) == pytest.approx(best)
    assert computed(kind, (SAID, [SAID]), ("42", 42), ("no answer", None)) == pytest.approx(best)


@pytest.mark.parametrize(("kind", "best"), WITH_SEVERAL)
def test_a_row_may_have_several_references(kind, best):
    assert computed(kind, (SAID, ["a dog lay on a rug", SAID]), (SAID, SAID)) == pytest.approx(best)


def test_imperfect_output_gets_the_librarys_value():
    said = "the cat sat on the rug"
    assert computed(text.BLEUScore, (said, SAID)) == pytest.approx(text.BLEUScore()([said], [[SAID]]).item())


def test_what_a_metric_cannot_take_is_refused():
    with pytest.raises(RewardError, match="takes one reference, but row 1 has several"):
        computed(text.CharErrorRate, (SAID, [SAID, SAID]))
    for kind in (text.SQuAD, text.Perplexity):
        with pytest.raises(ValueError, match="does not take texts"):
            HeldOutMetric(kind(), ())
