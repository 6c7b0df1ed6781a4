"""Error bars, against textbook values and against simulated runs whose truth is known."""

import harness
import launch
import numpy as np
import pytest
from tiny_models import tiny_model

from lightning_grpo import PromptDataModule
from lightning_grpo.reporting.intervals import Gain, interval_of, t_quantile

TRIALS = 2000


def by_prompt(rewards):
    return {key: (mean, rewards.shape[1]) for key, mean in enumerate(rewards.mean(1).tolist())}


def chances(generator, shape, level):
    """Two models' chances on each prompt. Prompts differ widely, so a prompt's completions are correlated."""
    difficulty = generator.normal(level, 2.0, shape)
    improvement = generator.normal(0.7, 0.7, shape)
    return 1 / (1 + np.exp(-difficulty)), 1 / (1 + np.exp(-difficulty - improvement))


def coverage(prompts, completions, level, scale=1, trials=TRIALS):
    """How often the intervals hold the truth: that of a mean, that of a gain, and one that counts completions."""
    generator = np.random.default_rng(0)
    truth, later_truth = (scale * chance.mean() for chance in chances(generator, 10**6, level))
    hits = []
    for _ in range(trials):
        before, after = (
            scale * (generator.random((prompts, completions)) < chance)
            for chance in chances(generator, (prompts, 1), level)
        )
        low, high = interval_of(by_prompt(before))
        least, most = Gain.between(by_prompt(before), by_prompt(after)).interval
        naive = abs(before.mean() - truth) <= 1.96 * before.std(ddof=1) / before.size**0.5
        hits.append([low <= truth <= high, least <= later_truth - truth <= most, naive])
    return np.mean(hits, 0)


@pytest.mark.parametrize(
    ("prompts", "completions", "level", "scale"),
    [(12, 8, 0, 1), (24, 8, -2.5, 1), (24, 8, 0, 10), (100, 4, 2, 1), (100, 1, -1, 1)],
)
def test_the_intervals_cover_the_truth_95_times_in_100(prompts, completions, level, scale):
    of_mean, of_gain, naive = coverage(prompts, completions, level, scale)
    assert 0.92 <= of_mean <= 0.98 and 0.92 <= of_gain <= 0.98
    assert completions == 1 or naive < 0.85


def test_textbook_values():
    table = {1: 12.706, 3: 3.182, 5: 2.571, 23: 2.069, 1000: 1.962}
    assert {degrees: t_quantile(degrees) for degrees in table} == pytest.approx(table, rel=0.002)
    assert interval_of(by_prompt(np.zeros((20, 8)))) == pytest.approx((0, 0.1611), abs=1e-4)  # Wilson's, for 0 of 20
    # Student's own example: the hours of sleep that two drugs added for ten patients.
    first = np.array([[0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]]).T
    second = np.array([[1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]]).T
    gain = Gain.between(by_prompt(first), by_prompt(second))
    assert gain.interval == pytest.approx((0.7001, 2.4599), abs=1e-3) and gain.verdict == "beyond noise"


def test_luck_is_not_called_a_gain():
    before = np.zeros((12, 8))
    after = before.copy()
    after[0, 0] = 1
    assert Gain.between(by_prompt(before), by_prompt(after)).verdict == "within noise"
    assert Gain.between(by_prompt(before[:3]), by_prompt(before[:3] + 1)).verdict == "from too few prompts to be sure"
    assert Gain.between(by_prompt(before[:1]), by_prompt(after[:1])).verdict == "within noise"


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
