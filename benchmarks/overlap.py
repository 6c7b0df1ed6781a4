"""Seconds a step when stages take one second each, by `max_staleness`. The stages sleep, on a tiny model."""

import statistics
import time
from itertools import pairwise

import lightning as L
from measure import apart, print_row

from lightning_grpo import PromptDataModule, Sampling

STEPS = 10


def seconds_a_step(slow_engine: bool, max_staleness: int) -> float:
    import harness

    class Server(harness.Scripted):
        concurrent = True

        def generate(self, requests, sampling):
            time.sleep(1)
            return super().generate(requests, sampling)

    def judge(completions, completion_ids):
        time.sleep(1)
        return [harness.varied("", ids) for ids in completion_ids]

    class SlowUpdate(L.Callback):
        def on_before_optimizer_step(self, *_):
            time.sleep(1)
            ends.append(time.perf_counter())

    ends, data = [], PromptDataModule(harness.rows(), batch_size=3)
    options = dict(rollout=Server() if slow_engine else None, sampling=Sampling(4, 12), max_staleness=max_staleness)
    harness.fit(harness.tiny_model("llama"), data, [SlowUpdate()], {"max_steps": STEPS}, rewards=[judge], **options)
    # The last steps draw nothing ahead, which would flatter the mean.
    return statistics.fmean(b - a for a, b in pairwise(ends[1 : STEPS - 2]))


if __name__ == "__main__":
    print_row("stages of 1 s", "`max_staleness` 0", 1, 2, header=True)
    for name, slow_engine in (("a concurrent engine, a reward, the update", True), ("a reward, the update", False)):
        print_row(name, *(f"{apart(seconds_a_step, slow_engine, k):.2f} s" for k in range(3)))
