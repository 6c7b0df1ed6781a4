"""Seconds for PythonTests to judge a hundred small programs, of which half are right, as a training step would."""

import resource
import time

from measure import print_row

from lightning_grpo.records import Completion, Group, Prompt, Row
from lightning_grpo.rewards import PythonTests
from lightning_grpo.rewards.caller import Caller
from lightning_grpo.rewards.scorer import Scorer, Scoring, TrainerState

PROGRAM = "Here it is:\n```python\nimport math\n\ndef scaled(xs):\n    return [math.floor(x * {}) for x in xs]\n```"


def group_for(factor: int) -> Group:
    tests = [f"assert scaled([1, 2]) == [{factor}, {2 * factor}]", "assert scaled([]) == []"]
    completions = [Completion([5], [-1.0], False, text=PROGRAM.format(factor + n % 2)) for n in range(10)]
    return Group(Prompt(Row(f"row {factor}", "Scale a list.", {"tests": tests}), [10]), completions)


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def judge(processes: int) -> tuple[float, float]:
    """The seconds on the clock, and those of the CPU in all processes."""
    scorer = Scorer([PythonTests()], caller=Caller(processes=processes))
    groups = [group_for(factor) for factor in range(10)]
    start = time.perf_counter()
    cpu_start = cpu_seconds()
    Scoring(scorer, TrainerState(), with_metrics=False).finish(groups, lambda: None)
    seconds = (time.perf_counter() - start, cpu_seconds() - cpu_start)
    scorer.caller.pause()
    assert all(group.scores["python_tests"] == [1, 0] * 5 for group in groups)
    return seconds


if __name__ == "__main__":
    print_row("reward_processes", "100 programs", "CPU time", header=True)
    for processes in (0, 2):
        print_row(processes, *(f"{seconds:.1f} s" for seconds in judge(processes)))
