"""Plain rewards in worker processes. The rewards here are closures, so that a worker need not import this file."""

import math
import multiprocessing
import os
import random
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import ModuleType, SimpleNamespace

import harness
import numpy as np
import psutil
import pytest
import torch
from harness import Scripted, fit
from scoring import ends, group_of, score
from tiny_models import tiny_model

from lightning_grpo import RewardError
from lightning_grpo.rewards import RegexMatch
from lightning_grpo.rewards.caller import Caller
from lightning_grpo.rewards.pool import close_pool
from lightning_grpo.rewards.scorer import Scorer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:On row 1, the reward")]


@pytest.fixture
def scorer_of(monkeypatch):
    monkeypatch.setattr("lightning_grpo.rewards.caller.FIRST_PAUSE", 0.01)
    close_pool()
    scorers = []

    def build(*rewards, **settings):
        scorers.append(Scorer(rewards, caller=Caller(**{"processes": 1} | settings)))
        return scorers[-1]

    yield build
    for scorer in scorers:
        scorer.caller.pause()


def scores_of(scorer, *texts):
    group = group_of(*texts)
    score(scorer, group)
    return [None if math.isnan(value) else value for value in group.scores[scorer.names[0]]]


def workers():
    children = (process for process in psutil.process_iter(["ppid", "cmdline"]) if process.info["ppid"] == os.getpid())
    return {child for child in children if "popen_loky" in " ".join(child.info["cmdline"] or ())}


def test_every_kind_of_plain_reward_trains_as_in_the_trainer_and_no_worker_outlives_the_run():
    def one(completion, completion_ids, number, log_metric, log_extra):
        log_metric(name="has_torch", value="torch" in sys.modules)
        log_extra("words", len(completion.split()))
        return sum(completion_ids) % 17 + number

    def batch(completions, **kwargs):
        return [len(text) + kwargs["trainer_state"].global_step for text in completions]

    rewards = [one, batch, lambda group: [sorted(group).index(text) for text in group]]
    options = dict(rewards=rewards, rollout=Scripted(), trainer={"max_steps": 2})
    here, apart = (fit(tiny_model("llama", num_hidden_layers=1), reward_processes=n, **options) for n in (0, 2))
    assert [(g.scores, g.extras) for g in apart.groups[1]] == [(g.scores, g.extras) for g in here.groups[1]]
    assert all(gradient.equal(here.steps[1].gradient[name]) for name, gradient in apart.steps[1].gradient.items())
    assert [run.logged[0]["train/has_torch"] for run in (here, apart)] == [1, 0]
    assert not workers()


def test_workers_run_side_by_side_and_built_in_rewards_share_them(scorer_of):
    def meet(completion):
        Path(completion).touch()
        while not (Path("a").exists() and Path("b").exists()):
            time.sleep(0.01)
        return os.getpid()

    group = group_of("a", "b", "a", "b")
    score(scorer_of(meet, RegexMatch("a"), processes=2), group)
    assert group.scores["regex_match"] == [1, 0, 1, 0]
    assert set(group.scores["meet"]) == {worker.pid for worker in workers()} and len(workers()) == 2


def test_a_call_that_is_stuck_in_c_is_killed_with_its_children_and_costs_only_itself(scorer_of):
    def stuck(completion):
        if completion == "stuck":
            child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(200)"])
            Path("pids").write_text(f"{os.getpid()} {child.pid}")
            sum(range(10**10))
        return 1

    with pytest.warns(UserWarning, match="took over reward_timeout=3 s. Its completion ranks last"):
        assert scores_of(scorer_of(stuck, timeout=3), "a", "stuck", "b") == [1, None, 1]
    pids = [int(pid) for pid in Path("pids").read_text().split()]
    assert all(ends(process) for process in psutil.process_iter() if process.pid in pids)


def test_loading_a_reward_does_not_count_against_its_time(scorer_of, tmp_path, monkeypatch):
    source = f"import os, time\ntime.sleep(3 * (os.getpid() != {os.getpid()}))\ndef one(completion): return 1"
    Path("slow_to_import.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert scores_of(scorer_of("slow_to_import.one", timeout=2.5), "a") == [1]


def test_memory_in_use_is_limited(scorer_of, monkeypatch):
    def hoard(completion):
        held = b"x" * (int(completion) << 20)
        time.sleep(0.5)
        return len(held) >> 20

    monkeypatch.setattr("lightning_grpo.rewards.pool.MAX_BYTES", 1 << 27)
    with pytest.warns(UserWarning, match="needed over 0.125 GiB of memory. Its completion ranks last"):
        assert scores_of(scorer_of(hoard), "1", "300", "2") == [1, None, 2]


@pytest.mark.parametrize("how", ["subprocess", "shell", "itself"])
def test_memory_that_is_only_mapped_is_free_for_a_reward_and_its_programs(scorer_of, how):
    def maps(completion):
        if completion == "itself":
            return len(bytes(3 << 30)) > 0
        command = [sys.executable, "-S", "-c", "bytes(3 << 30)"]
        return (os.system(shlex.join(command)) if completion == "shell" else subprocess.call(command)) == 0

    assert scores_of(scorer_of(maps), how) == [1]


@pytest.mark.parametrize("draw", [lambda: random.random(), lambda: np.random.rand(), lambda: torch.rand(()).item()])
def test_a_reward_draws_the_same_numbers_in_the_trainer_and_in_any_worker(scorer_of, draw):
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    here, apart = (scores_of(scorer_of(lambda completion: draw(), processes=n), *"abcd") for n in (0, 2))
    assert here == apart and len(set(here)) == 4
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


def test_a_built_in_reward_fails_alike_inside_a_reward_in_a_worker(scorer_of):
    def wrapper(completion):
        from lightning_grpo.rewards import RegexMatch, pool

        pool.CHECK_SECONDS = 1.0
        return 2 * RegexMatch("(a+)+$")(completion)

    with pytest.warns(UserWarning, match="its check took over 1 s. Its completion ranks last"):
        assert scores_of(scorer_of(wrapper), "a" * 60 + "b", "a") == [None, 2]


def test_a_crash_counts_as_an_exception(scorer_of):
    def crash(completion):
        return os._exit(3) if completion == "crash" else 1

    assert scores_of(scorer_of(crash, on_failure="drop"), "a", "crash", "b") == [1, None, 1]
    with pytest.raises(RewardError, match="On row 1, the reward crash ended its process"):
        scores_of(scorer_of(crash), "crash")


def test_a_crash_is_seen_at_once_though_a_child_of_the_worker_lives_on(scorer_of):
    def crash(completion):
        if child := os.fork():
            Path("pid").write_text(str(child))
        else:
            time.sleep(200)
        os._exit(3)

    with pytest.raises(RewardError, match="the reward crash ended its process"):
        scores_of(scorer_of(crash, timeout=100), "a")
    assert all(ends(process) for process in psutil.process_iter() if process.pid == int(Path("pid").read_text()))


def test_a_reward_that_a_worker_cannot_import_is_named(scorer_of, tmp_path, monkeypatch):
    source = f"import os\nassert os.getpid() == {os.getpid()}, 'not here'\ndef one(completion): return 1"
    Path("only_here.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RewardError, match=r"(?s)the reward one .*AssertionError: not here.*reward_processes=0"):
        scores_of(scorer_of("only_here.one"), "a")


def test_an_exception_comes_with_its_row_and_its_traceback_even_if_it_cannot_be_pickled(scorer_of):
    def broken(completion):
        error = KeyError("no such thing")
        error.lock = threading.Lock()
        raise error

    with pytest.raises(RewardError, match="On row 1, the reward broken raised KeyError: 'no such thing'") as caught:
        scores_of(scorer_of(broken), "a")
    assert "in broken" in str(caught.value.__cause__)
    with pytest.raises(RewardError, match="raised SystemExit"):
        scores_of(scorer_of(lambda completion: sys.exit(0)), "a")


def test_a_retry_waits_as_the_server_asks_and_logs_only_the_attempt_that_succeeds(scorer_of):
    attempts = []

    def flaky(completion, log_metric):
        attempts.append(time.monotonic())
        log_metric("attempt", len(attempts))
        if len(attempts) == 1:
            error = OSError("429")
            error.response = SimpleNamespace(headers={"retry-after": "0.3"})
            raise error
        return attempts[1] - attempts[0]

    (call,) = score(scorer_of(flaky, retries=1), group_of("a"))
    assert call.values[0] >= 0.3 and call.retries == 1 and call.metrics == [("attempt", [2])]


def test_a_scripts_function_is_sent_from_a_spawned_rank(scorer_of, monkeypatch):
    script = ModuleType("__mp_main__")
    exec("def length(completion): return len(completion)", vars(script))
    for name in ("__main__", "__mp_main__"):  # as multiprocessing leaves them
        monkeypatch.setitem(sys.modules, name, script)
    assert scores_of(scorer_of(script.length), "abc") == [3]


def test_a_change_to_a_reward_reaches_the_worker(scorer_of):
    class Level:
        level = 1

        def __call__(self, completion):
            return self.level

    reward = Level()
    scorer = scorer_of(reward)
    assert scores_of(scorer, "a") == [1]
    reward.level = 2
    assert scores_of(scorer, "a") == [2]


def test_async_rewards_and_those_that_get_an_environment_stay_in_the_trainer(scorer_of):
    lock = threading.Lock()

    async def awaited(completion):
        return lock.locked() + os.getpid()

    def named(completion, environment):
        return lock.locked() + os.getpid()

    group = group_of("a")
    group.completions[0].environment = lock
    score(scorer_of(awaited, named, lambda completions, **kwargs: [os.getpid()]), group)
    assert list(group.scores.values()) == [[os.getpid()]] * 3


def test_a_reward_that_cannot_be_sent_is_refused_before_the_model_loads():
    lock = threading.Lock()
    with pytest.raises(ValueError, match=r"cannot send the reward lambda .*use reward_threads"):
        harness.module_for("no/such-model", rewards=[lambda completion: lock.locked()], reward_processes=1)
    with pytest.raises(ValueError, match="reward_processes=-1 must be a whole number"):
        harness.module_for("no/such-model", reward_processes=-1)


def test_a_jobs_signals_do_not_fail_a_call(scorer_of):
    def signalled(completion):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            os.kill(os.getpid(), number)
        return 1

    assert scores_of(scorer_of(signalled), "a") == [1]


def test_a_worker_that_died_while_idle_is_replaced(scorer_of):
    scorer = scorer_of(lambda completion: os.getpid())
    (first,) = scores_of(scorer, "a")
    worker = psutil.Process(int(first))
    worker.kill()
    assert ends(worker)
    assert scores_of(scorer, "a")[0] not in (first, None)


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("daemon", [False, True])
def test_a_forked_process_has_workers_of_its_own_and_can_exit(daemon):
    reward = RegexMatch("a")
    assert reward("a") == 1
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(7 * int(reward("a"))), daemon=daemon)
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 7 and reward("b") == 0


SCRIPT = """
import os, sys
from pathlib import Path
from scoring import group_of, score
from lightning_grpo.rewards import PythonTests
from lightning_grpo.rewards.caller import Caller
from lightning_grpo.rewards.scorer import Scorer

with open("starts", "a") as file:
    file.write("x")

def stuck(completion):
    Path("stuck").touch()
    return sum(range(10**11))

program = "import time; open('running', 'w').close(); time.sleep(200)"
scorer = Scorer([stuck, PythonTests(timeout=200)], caller=Caller(processes=2, timeout=None))
score(scorer, group_of(program, tests="assert f()"))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")
def test_a_script_runs_once_and_its_workers_and_programs_end_when_it_is_killed(tmp_path):
    Path("train.py").write_text(SCRIPT)
    variables = {"TMPDIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "train.py"], env=os.environ | variables) as trainer:
        try:
            while not (Path("stuck").exists() and list(tmp_path.glob("*/running"))):
                assert trainer.poll() is None
                time.sleep(0.05)
            children = psutil.Process(trainer.pid).children()
            commands = " ".join(" ".join(child.cmdline()) for child in children)
        finally:
            trainer.kill()
    assert "popen_loky" in commands and "child.py" in commands
    assert [ends(child) for child in children] == [True] * len(children)
    assert Path("starts").read_text() == "x"
