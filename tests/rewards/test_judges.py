"""Rewards that are slow, fail and are rate-limited."""

import asyncio
import json
import random
import threading
import time
import zlib
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import dense
import harness
import pytest
from harness import Scripted, fit
from tiny_models import tiny_model

from examples import judge
from lightning_grpo import PromptDataModule, RewardError


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr("lightning_grpo.rewards.caller.FIRST_PAUSE", 0.01)


def train(*rewards, steps=1, **options):
    model, options = tiny_model("llama", num_hidden_layers=1), {"rollout": Scripted()} | options
    data = PromptDataModule(harness.rows(4, 5), batch_size=2, chat=True, shuffle=False)
    return fit(model, data, rewards=rewards, trainer={"max_steps": steps}, **options)


@pytest.fixture
def server(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            case = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
            status = mock.luck.choices([200, 429, 500], mock.odds)[0]
            mock.log.append((time.monotonic(), status))
            time.sleep(mock.luck.uniform(0, mock.delay))
            message = {"role": "assistant", "content": str(zlib.crc32(case.encode()) % 11)}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After", str(mock.retry_after))
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": message}]} if status == 200 else {}).encode())

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.odds, mock.delay, mock.retry_after, mock.luck, mock.log = [1, 0, 0], 0, 0, random.Random(0), []
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{mock.server_port}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        yield mock
        mock.shutdown()


@pytest.mark.slow
def test_a_slow_and_faulty_judge_gives_the_weights_of_a_faultless_one(server):
    options = judge.PATIENCE | dict(steps=20, rollout=None, reward_retries=9, reward_calls_per_second=500)
    faultless = train(judge.Judge(), **options)
    server.odds, server.delay = [8, 1, 1], 0.05
    faulty = train(judge.Judge(), **options)
    statuses = Counter(status for _, status in server.log)
    assert sum(step["train/retried_rewards"] for step in faulty.logged) == statuses[429] + statuses[500] > 20
    before, after = faultless.steps[0].weights, harness.weights_of(faultless.module.model)
    assert all(
        w.equal(after[name]) and not w.equal(before[name])
        for name, w in harness.weights_of(faulty.module.model).items()
    )


def test_the_pause_is_at_least_what_the_server_asks_for_and_the_error_gives_the_way_out(server):
    server.odds, server.retry_after = [0, 1, 0], 0.3
    with pytest.raises(RewardError, match=r"(?s)judge raised RateLimitError.*attempt 3.*reward_on_failure"):
        train(judge.Judge(), reward_retries=2, reward_concurrency=1)
    assert all(later[0] - earlier[0] >= 0.3 for earlier, later in pairwise(server.log[:3]))


def in_form(form, work):
    """A reward of this kind, and the settings that it needs."""

    def plain(completion, completion_ids, log_metric):
        return work(completion_ids, log_metric)

    async def awaited(completion, completion_ids, log_metric):
        return await asyncio.to_thread(work, completion_ids, log_metric)

    def batch(completion_ids, log_metric):
        return [work(ids, log_metric) for ids in completion_ids]

    reward = {"in turn": plain, "threads": plain, "async": awaited, "batch": batch}[form]
    reward.__name__ = "judge"
    return reward, {"reward_threads": 8 if form == "threads" else 1}


@pytest.mark.parametrize("form", ["in turn", "threads", "async", "batch"])
def test_only_the_attempt_that_succeeds_is_logged(form):
    failures = iter([True] * 3)

    def work(ids, log_metric):
        log_metric("wrong", fails := next(failures, False))
        return len(ids) / (not fails)

    reward, options = in_form(form, work)
    run = train(reward, reward_retries=3, **options)
    assert run.groups[0][0].rewards == [1, 12, 7, 3]
    assert (run.logged[0]["train/wrong"], run.logged[0]["train/retried_rewards"]) == (0, 3)


@pytest.mark.parametrize(("form", "how"), [("in turn", "raises"), ("threads", "hangs"), ("async", "hangs")])
def test_a_call_that_failed_for_good_can_drop_its_completion_from_the_group(form, how):
    def work(ids, _):
        if len(ids) == 7:
            time.sleep(2 if how == "hangs" else 1 / 0)
        return 5

    reward, options = in_form(form, work)
    with pytest.warns(UserWarning, match="Its completion is left out"):
        run = train(harness.varied, reward, reward_on_failure="drop", reward_timeout=0.5, **options)
    lines = []
    for group in run.groups[0]:
        kept = [c.ids for c in group.completions if len(c.ids) != 7]
        advantages = dense.advantages([harness.varied("", ids) for ids in kept])
        lines += [dense.Line(group.prompt.ids, *pair) for pair in zip(kept, advantages, strict=True)]
    assert run.logged[0]["train/failed_rewards"] == 2 and harness.error_of(run, lines=lines) < 1e-4


def test_plain_rewards_run_side_by_side_only_with_threads():
    together, threads = threading.Barrier(4, timeout=10), set()
    train(lambda completion: together.wait(), reward_threads=4)
    train(lambda completion: threads.add(threading.current_thread()) or 1, reward_timeout=60)
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("form", ["in turn", "threads", "async"])
def test_calls_start_no_faster_than_the_limit(form):
    starts = []
    reward, options = in_form(form, lambda *_: starts.append(time.monotonic()))
    run = train(reward, harness.varied, reward_calls_per_second={"judge": 20}, **options)
    seconds = run.logged[0]["train/time/rollout"] + run.logged[0]["train/time/reward"]  # async calls begin in the first
    assert len(starts) == 8 and seconds >= 7 / 20 - 0.01


@pytest.mark.parametrize("on_failure", ["raise", "drop"])
def test_a_reward_that_keeps_failing_stops_the_run(on_failure):
    async def gone(completion, trainer_state, number):
        steps.add(trainer_state.global_step)
        await asyncio.sleep(999 if number and trainer_state.global_step != 2 else 0)
        return number or None

    steps = set()
    with pytest.raises(RewardError, match=r"The reward gone has only failed for 3 batches.*reward_timeout=0.05"):
        train(harness.varied, gone, steps=9, reward_timeout=0.05, reward_on_failure=on_failure)
    assert max(steps) == 5


@pytest.mark.parametrize(
    "setting",
    [
        {"reward_retries": -1},
        {"reward_threads": 0},
        {"reward_calls_per_second": {"jugde": 1}},
        {"reward_on_failure": "skip"},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        train(harness.varied, **setting)
