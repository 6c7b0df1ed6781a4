"""Rewards that fail, overrun or hang: none is rewarded, and none is silent."""

import asyncio
import math
import re
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import dense
import harness
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import tiny_model

from lightning_grpo import GRPOLoss, PromptDataModule, RewardError
from lightning_grpo.distributed import Ranks
from lightning_grpo.objective.advantages import attach_advantages, rewards_of
from lightning_grpo.records import Completion, Group, Prompt, Row
from lightning_grpo.rewards.caller import Caller
from lightning_grpo.rewards.scorer import Scorer, Scoring, TrainerState

pytestmark = pytest.mark.filterwarnings("ignore:.*took over reward_timeout")
AGGREGATIONS = ["sum_then_normalize", "normalize_then_sum"]


def scored(*rewards, weights=None, overran=(), loss=None, **caller):
    """A group of four completions, whose texts are their places."""
    completions = [Completion([5], [-1.0], False, text=str(n), overran=n in overran) for n in range(4)]
    group = Group(Prompt(Row("row 1", "w10"), [10]), completions)
    scorer = Scorer(rewards, weights, caller=Caller(**caller))
    try:
        Scoring(scorer, TrainerState(), False).finish([group], lambda: None)
    finally:
        scorer.caller.pause()
        scorer.caller.loop.close()
    group.rewards = rewards_of(group, scorer.weights)
    attach_advantages([group], loss or GRPOLoss(), scorer.weights, Ranks())
    return group


def giving(scores):
    return lambda completions: scores


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_a_time_out_does_not_beat_negative_scores(aggregation):
    async def judge(completion):
        await asyncio.sleep(999 if completion == "1" else 0)
        return -2

    loss = GRPOLoss(multi_objective_aggregation=aggregation)
    assert scored(giving([1] * 4), judge, timeout=0.3, loss=loss).advantages == [0] * 4
    advantages = scored(giving([0, 9, 1, 1]), judge, timeout=0.3, loss=loss).advantages
    assert advantages == pytest.approx(dense.advantages([0, 0, 1, 1]), abs=1e-3)


SCORES = st.lists(st.sampled_from([-3, -1, 0, 0.5, 2, None]), min_size=4, max_size=4)
WEIGHTS = st.lists(st.sampled_from([1, 0.1, -2]), min_size=2, max_size=2)
SOME = st.sets(st.integers(0, 3), min_size=1, max_size=3)
LOSSES = st.builds(GRPOLoss, multi_objective_aggregation=st.sampled_from(AGGREGATIONS), leave_one_out=st.booleans())


@settings(max_examples=150)
@given(SCORES, SCORES, WEIGHTS, SOME, st.sampled_from([math.inf, -math.inf]), LOSSES)
def test_no_failure_is_ever_rewarded(first, second, weights, failed, failure, loss):
    second = [failure if n in failed else score for n, score in enumerate(second)]
    advantages = scored(giving(first), giving(second), weights=weights, loss=loss).advantages
    assert {advantages[n] for n in failed} == {min(advantages)} and min(advantages) <= 0


@settings(max_examples=150)
@given(SCORES, SCORES, WEIGHTS, SOME, LOSSES)
def test_an_overrun_ranks_below_any_positive_score_and_above_none(agent, other, weights, overran, loss):
    agent = [None if n in overran else score or 0 for n, score in enumerate(agent)]
    advantages = scored(giving(agent), giving(other), weights=weights, overran=overran, loss=loss).advantages
    best_overrun = max(advantages[n] for n in overran)
    for n in set(range(4)) - overran:
        assert best_overrun <= advantages[n]
        assert best_overrun < advantages[n] or agent[n] * weights[0] <= 0


def test_where_every_episode_overran_the_other_rewards_still_compare_them():
    assert scored(giving([None] * 4), overran=range(4)).rewards == [0] * 4
    assert scored(giving([None] * 4), giving([1, 2, 3, 4]), overran=range(4)).rewards == [1, 2, 3, 4]


def test_a_failure_of_a_reward_without_weight_changes_nothing():
    assert scored(giving([1, 2, 3, 4]), giving([0, 0, 0, math.inf]), weights=[1, 0]).rewards == [1, 2, 3, 4]


@pytest.mark.filterwarnings("ignore:.*Its completion is left out")
def test_validation_says_how_much_of_it_failed():
    def judge(completion, completion_ids):
        return {1: 1.0, 12: -math.inf, 7: None}[len(completion_ids)]  # and raises on the fourth

    options = dict(rewards=[judge], rollout=harness.Scripted(), reward_on_failure="drop")
    module = harness.module_for(tiny_model("llama", num_hidden_layers=1), **options)
    (logged,) = harness.trainer_for().validate(module, PromptDataModule(val=harness.rows(3)), verbose=False)
    names = ("failed_share", "failed_rewards", "missing_rewards", "pass@1")
    assert [logged[f"val/{name}"] for name in names] == [0.5, 1, 3, pytest.approx(1 / 3)]  # a failure is wrong


def spins():
    while True:
        with suppress(Exception):
            sum(range(100))


def sleeps():
    time.sleep(999)


def backtracks():
    re.match("(a+)+$", "a" * 99 + "b")


def swallows_everything():
    with suppress(BaseException):
        time.sleep(999)


def stuck_on_one(hang):
    def reward(completion):
        if completion == "1":
            hang()
        return 1

    return reward


@pytest.mark.parametrize("hang", [spins, sleeps, backtracks, swallows_everything])
def test_a_time_out_that_is_set_holds_for_a_plain_reward(hang):
    assert scored(stuck_on_one(hang), timeout=0.3).failed == {"reward": [1]}


def test_it_holds_for_a_batch_reward():
    assert scored(lambda completions: spins(), timeout=0.1).failed == {"lambda": [0, 1, 2, 3]}


@pytest.mark.parametrize("threads", [1, 2])
def test_it_holds_beside_the_main_thread_and_ends_the_thread_that_loops(threads):
    def hang():
        stuck.append(threading.current_thread())
        spins()

    stuck = []
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(scored, stuck_on_one(hang), timeout=0.5, threads=threads).result().failed == {"reward": [1]}
    stuck[0].join(60)
    assert not stuck[0].is_alive()


@pytest.mark.parametrize("timeout", ["auto", 300.0])
def test_a_plain_reward_can_use_an_alarm_and_a_connection(timeout):
    def reward(completion):
        signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN))
        return database.execute("select ?", [int(completion)]).fetchone()[0]

    database = sqlite3.connect(":memory:")
    assert scored(reward, timeout=timeout).rewards == [0, 1, 2, 3]
    assert signal.getitimer(signal.ITIMER_VIRTUAL)[0] == 0


def test_beside_the_main_thread_all_calls_share_one_thread():
    seen = set()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(scored, lambda completion: seen.add(threading.current_thread()), timeout=300).result()
    assert len(seen) == 1


@pytest.mark.parametrize("settings", [{}, {"timeout": 60}, {"threads": 2}])
@pytest.mark.parametrize("on_main_thread", [True, False])
def test_coroutines_that_a_plain_reward_returns_run_together_and_are_tried_again(settings, on_main_thread):
    async def judge(completion):
        if completion not in begun:
            begun.add(completion)
            await asyncio.wait_for(together.wait(), 60)
            met.add(completion)
            raise ConnectionError
        return int(completion)

    begun, met = set(), set()
    together = asyncio.Barrier(4)
    run = partial(scored, lambda completion: judge(completion), retries=1, **settings)
    with ThreadPoolExecutor(1) as pool:
        assert (run() if on_main_thread else pool.submit(run).result()).rewards == [0, 1, 2, 3]
    assert len(met) == 4


@pytest.mark.parametrize(("settings", "most"), [({}, 1), ({"timeout": 60}, 1), ({"threads": 2}, 2)])
def test_no_call_begins_after_the_one_that_stops_the_run(settings, most):
    def paid(completion):
        begun.append(completion)
        raise ConnectionError

    begun = []
    with ThreadPoolExecutor(1) as pool, pytest.raises(RewardError, match="paid raised ConnectionError"):
        pool.submit(scored, paid, **settings).result()
    assert len(begun) <= most


def test_a_plain_reward_can_run_an_event_loop_of_its_own():
    assert scored(lambda completion: asyncio.run(asyncio.sleep(0, int(completion)))).rewards == [0, 1, 2, 3]


def test_a_time_out_waits_for_the_handler_of_another_signal():
    def save(number, frame):
        time.sleep(0.4)
        saved.append(True)

    saved = []
    previous = signal.signal(signal.SIGUSR1, save)
    try:
        scored(stuck_on_one(lambda: signal.raise_signal(signal.SIGUSR1)), timeout=0.1)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert saved


def test_a_long_silence_is_named_while_it_lasts(monkeypatch, caplog):
    def wait_until_named():
        deadline = time.monotonic() + 60
        while not caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)

    monkeypatch.setattr("lightning_grpo.rewards.caller.LONG_SILENCE", 0.1)
    assert scored(stuck_on_one(wait_until_named)).rewards == [1] * 4
    assert re.search("On row 1, the reward reward has been running for .* set reward_timeout", caplog.text)


def test_so_is_one_in_which_no_other_thread_could_run(monkeypatch, caplog):
    def end_once_named(number, frame):
        if caplog.text:
            raise Abort

    def hang():
        signal.signal(signal.SIGVTALRM, end_once_named)  # the trainer's timer calls it
        backtracks()

    monkeypatch.setattr("lightning_grpo.rewards.caller.LONG_SILENCE", 0.1)
    try:
        with pytest.raises(RewardError, match="raised Abort"):
            scored(stuck_on_one(hang))
    finally:
        signal.signal(signal.SIGVTALRM, signal.SIG_IGN)
    assert "the reward reward has been running" in caplog.text


class Abort(BaseException):
    pass


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("kind", [asyncio.CancelledError, GeneratorExit, StopIteration, Abort])
def test_any_exception_is_reported_with_the_rewards_name(kind, threads):
    def judge(completion):
        raise kind

    with pytest.raises(RewardError, match=f"On row 1, the reward judge raised {kind.__name__}"):
        scored(judge, threads=threads, timeout=30)


@pytest.mark.parametrize("kind", [asyncio.CancelledError, Abort])
def test_so_is_one_of_an_async_reward(kind):
    async def judge(completion):
        raise kind

    with pytest.raises(RewardError, match=f"the reward judge raised {kind.__name__}"):
        scored(judge)


@pytest.mark.parametrize("logged", [("x", None), ("x", "high"), ("x", [1, None]), ("x", {}), ("x", 10**400), (3, 1)])
def test_a_metric_that_is_no_number_is_reported_at_once(logged):
    def judge(completion, log_metric):
        log_metric(*logged)

    with pytest.raises(RewardError, match=r"the reward judge .*log_metric"):
        scored(judge, on_failure="drop", retries=9)


@pytest.mark.parametrize("power", [39, 400, 5000])
def test_a_score_too_large_to_compute_with_is_reported(power):
    with pytest.raises(RewardError, match=r"The reward lambda returned a number beyond .* for row 1"):
        scored(lambda completion: -(10**power))
