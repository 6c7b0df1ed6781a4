"""Error bars, against textbook values and against simulated runs whose truth is known."""

import harness
import launch
import numpy as np
import pytest
from tiny_models import tiny_model

from lightning_grpo import PromptDataModule
from lightning_grpo.reporting.scores import Gain, Scores, t_quantile

TRIALS = 500


def scores_of(rewards):
    return Scores(dict(enumerate(rewards.mean(1).tolist())), float(rewards.min()), float(rewards.max()))


def drawn(generator, kind, prompts, completions, level):
    """Two models' scores. Prompts differ widely, so a prompt's completions are correlated."""
    shape = prompts, completions
    difficulty = generator.normal(level, 2.0, (prompts, 1))
    if kind == "continuous":
        return difficulty + generator.normal(0, 1, shape), difficulty + generator.normal(0.3, 1, shape)
    if kind == "rare changes":
        before = np.ones(shape) * (generator.random((prompts, 1)) < 1 / (1 + np.exp(-level)))
        return before, np.where(generator.random((prompts, 1)) < 0.06, 1.0, before)
    improvement = 0 if kind == "no learning" else generator.normal(0.7, 0.7, (prompts, 1))
    return tuple(generator.random(shape) < 1 / (1 + np.exp(-difficulty - more)) for more in (0, improvement))


@pytest.mark.parametrize("prompts", [8, 24, 200])
@pytest.mark.parametrize(
    ("kind", "completions", "level", "scale"),
    [
        ("learning", 8, -4, 1),
        ("learning", 1, 3, 1),
        ("learning", 4, -3, 1.1),
        ("learning", 8, 0, 10),
        ("rare changes", 1, -4, 1),
        ("rare changes", 8, 0, 1),
        ("continuous", 4, 0, 1),
        ("no learning", 1, 0, 1),
        ("no learning", 8, 3, 1),
    ],
)
def test_intervals_cover_the_truth_and_luck_is_rarely_a_gain(kind, completions, level, scale, prompts):
    generator = np.random.default_rng(0)
    truth, later = (scale * scores.mean() for scores in drawn(generator, kind, 10**6, 1, level))
    hits = []
    for _ in range(TRIALS):
        before, after = (scores_of(scale * scores) for scores in drawn(generator, kind, prompts, completions, level))
        gain = Gain.between(before, after)
        covered = (
            before.interval[0] <= truth <= before.interval[1],
            gain.interval[0] <= later - truth <= gain.interval[1],
        )
        hits.append([*covered, gain.is_sure and gain.difference > 0])
    of_mean, of_gain, better = np.mean(hits, 0)
    assert of_mean >= 0.93 and of_gain >= 0.93
    assert better <= 0.05 if kind == "no learning" else prompts < 200 or better > 0.25


def test_textbook_values():
    table = {3: 3.182, 5: 2.571, 23: 2.069, 1000: 1.962}
    assert {degrees: t_quantile(degrees) for degrees in table} == pytest.approx(table, rel=0.002)
    assert t_quantile(10, risk=0.01) == pytest.approx(3.169, rel=0.002)


def test_without_a_change_the_interval_is_not_empty():
    same = scores_of(np.zeros((12, 8)))
    low, high = Gain.between(same, same).interval
    assert low < -0.1 and high > 0.1


def validated(**trainer):
    def length(completion_ids, completion, number):
        return len(completion_ids) + number**2

    module = harness.module_for(tiny_model("llama"), rollout=harness.Scripted(), rewards=[length])
    data = PromptDataModule(val=harness.rows(3, 4, 5, 6, 7), batch_size=2, chat=False)
    return harness.trainer_for(**trainer).validate(module, data, verbose=False)[0]


EXPECTED_ERROR = np.std([0, 1, 4, 9, 16], ddof=1) / 5**0.5  # each group has the same lengths


def test_validation_logs_the_standard_error_over_prompts():
    logged = validated()
    assert logged["val/reward_stderr"] == logged["val/rewards/length_stderr"] == pytest.approx(EXPECTED_ERROR)


def on_two_ranks():
    return validated(**launch.spread("ddp"))["val/reward_stderr"]


@pytest.mark.slow
def test_two_ranks_log_the_same_standard_error(tmp_path):
    assert launch.results(on_two_ranks, tmp_path, ranks=2) == pytest.approx([EXPECTED_ERROR] * 2)
