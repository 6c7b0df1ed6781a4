"""The collector on an engine's stream."""

import asyncio
import threading
from contextlib import nullcontext

import harness
import pytest
import torch
from harness import Scripted, fit
from tiny_models import tiny_model

from lightning_grpo import Sampling
from lightning_grpo.callbacks import MemoryAutotune
from lightning_grpo.rollout import Arrival, Stream
from lightning_grpo.rollout.local.shared import Batch


class OneByOne(Stream):
    """Finishes the latest request first, and calls `before` ahead of each."""

    def __init__(self, before):
        self.before = before
        self.requests = []

    def submit(self, requests):
        self.requests += requests

    @property
    def busy(self):
        return bool(self.requests)

    def advance(self):
        self.before(len(self.requests))
        request = self.requests.pop()
        (completions,) = Scripted().generate([request], None)
        return [Arrival(request, index, one) for index, one in reversed(list(enumerate(completions)))]


def streaming(before):
    class Streams(Scripted):
        def open_stream(self, sampling):
            return nullcontext(OneByOne(before))

    return Streams()


def test_an_async_reward_scores_a_whole_group_while_others_are_generated_and_keeps_to_its_limit():
    scored, at_once, most_at_once, batches = threading.Semaphore(0), set(), [], []

    async def judge(completion, completion_ids):
        at_once.add(call := object())
        most_at_once.append(len(at_once))
        await asyncio.sleep(0.01)
        at_once.remove(call)
        scored.release()
        return harness.varied(completion, completion_ids)

    def whole_batch(completions, number):
        batches.append(number)
        return [0.0] * len(completions)

    def before(requests_left):
        if requests_left == 1:
            assert all(scored.acquire(timeout=60) for _ in range(8))

    run = fit(tiny_model("llama"), rollout=streaming(before), rewards=[judge, whole_batch], reward_concurrency=3)
    assert max(most_at_once) == 3
    assert batches == [[0] * 4 + [1] * 4 + [2] * 4]
    plain = fit(tiny_model("llama"), rollout=Scripted())
    assert [group.rewards for group in run.groups[0]] == [group.rewards for group in plain.groups[0]]
    assert harness.error_of(run) < 1e-4


def test_after_running_out_of_memory_only_the_unfinished_completions_start_again(monkeypatch):
    def tokens():
        sampling = Sampling(4, 30, stop_token_ids=list(range(20, 35)))
        run = fit(tiny_model("llama"), callbacks=[MemoryAutotune()], sampling=sampling)
        return [[completion.ids for completion in group.completions] for group in run.groups[0]]

    expected, advance, submit = tokens(), Batch.advance, Batch.submit
    ended, submitted = [], []

    def is_rollout(sequence):
        return bool(sequence.request.seeds) and "start-up" not in sequence.request.prompt.row.where

    def fails_once(batch):
        if len(submitted) == 1 and len(ended) >= 5:
            raise torch.OutOfMemoryError("on purpose")
        found = advance(batch)
        ended.extend(filter(is_rollout, found))
        return found

    def counts(batch, sequences):
        if is_rollout(sequences[0]):
            submitted.append((len(ended), len(sequences)))
        submit(batch, sequences)

    monkeypatch.setattr(Batch, "advance", fails_once)
    monkeypatch.setattr(Batch, "submit", counts)
    assert tokens() == expected
    assert len(submitted) == 2 and list(map(sum, submitted)) == [12, 12]


def test_an_engine_that_returns_too_few_completions_is_named():
    class Short(Scripted):
        def generate(self, requests, sampling):
            return [some[:-1] for some in super().generate(requests, sampling)]

    with pytest.raises(ValueError, match="Short must return a completion a seed"):
        fit(tiny_model("llama"), rollout=Short())
