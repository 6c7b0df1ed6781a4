"""A built-in reward that reaches no verdict has failed. It has not found the completion wrong."""

import math
import os

import pytest
from scoring import group_of, score

from lightning_grpo.rewards import JSONSchema, MathEquivalence, RegexMatch, pool
from lightning_grpo.rewards.caller import Caller
from lightning_grpo.rewards.scorer import Scorer

ENDLESS = "a" * 60 + "b"


@pytest.mark.parametrize(
    ("reward", "endless", "right", "settings"),
    [
        (MathEquivalence(), r"\boxed{9^{9^{9^{9}}}}", r"\boxed{5}", {}),
        (RegexMatch("(a+)+$"), ENDLESS, "a", {"threads": 2}),
        (JSONSchema({"pattern": "^(a+)+$"}), f'"{ENDLESS}"', '"a"', {"on_failure": "drop"}),
        (lambda completion: 1 * RegexMatch("(a+)+$")(completion), ENDLESS, "a", {}),
    ],
)
def test_a_time_out_is_counted_and_does_not_stop_the_run(reward, endless, right, settings, monkeypatch):
    monkeypatch.setattr(pool, "CHECK_SECONDS", 1.0)
    scorer = Scorer([reward], caller=Caller(**settings))
    group = group_of(endless, right, answer="5")
    with pytest.warns(UserWarning, match="its check took over 1 s"):
        calls = score(scorer, group)
    (name,) = scorer.names
    assert math.isnan(group.scores[name][0]) and group.scores[name][1] == 1
    assert group.failed == {name: [0]} and [bool(call.failure) for call in calls] == [True, False]


@pytest.mark.parametrize(
    ("search", "cause"), [(lambda text: os._exit(1), "ended its process"), (lambda text: 1 / 0, "ZeroDivisionError")]
)
def test_so_is_a_worker_that_dies_and_a_check_that_raises(search, cause):
    reward = RegexMatch("a")
    reward.pattern = type("Pattern", (), {"search": staticmethod(search)})()
    group = group_of("a")
    with pytest.warns(UserWarning, match=cause):
        score(Scorer([reward]), group)
    assert group.failed == {"regex_match": [0]}
