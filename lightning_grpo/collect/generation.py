"""An engine's stream as the collector uses it: what comes out is checked, and work that fails is repeated."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np

from lightning_grpo.errors import EngineError, require
from lightning_grpo.policy.policy import Policy
from lightning_grpo.records import Completion, Group, Request
from lightning_grpo.recovery import Recovery
from lightning_grpo.rollout import Rollout
from lightning_grpo.rollout.base import Arrival, Sampling, Stream

T = TypeVar("T")


@dataclass(eq=False)
class CheckedStream(Stream):
    """Enter it for one rollout. Without `recovery` it touches nothing but the engine, so it can run in a thread."""

    rollout: Rollout
    sampling: Sampling
    needs_finite_logprobs: bool
    policy: Policy | None = None  # these two are for the main thread, which alone may check or change the policy
    recovery: Recovery | None = None

    def __post_init__(self) -> None:
        self._opened = ExitStack()
        self._stream: Stream | None = None
        self._unfinished: dict[Request, list[int]] = {}  # the indices of the seeds that have no completion yet
        self._sent: dict[Request, tuple[Request, list[int]]] = {}  # to the open stream, with what each stands for
        self._unsent: list[Request] = []

    def __enter__(self) -> Self:
        self._attempt(self._open)
        return self

    def __exit__(self, *exception: Any) -> None:
        """Ends the engine's changes to the model. A later `advance` starts what is unfinished again, by its seeds."""
        if self._stream is not None:
            self.usage += self._stream.usage
        self._stream = None
        self._sent = {}
        self._unsent = list(self._unfinished)
        self._opened.__exit__(*exception)

    def _attempt(self, work: Callable[[], T]) -> T:
        return work() if self.recovery is None else self.recovery.attempt("generation", work)

    def _open(self) -> Stream:
        if self._stream is None:
            self._stream = self._opened.enter_context(self.rollout.open_stream(self.sampling))
            self.ticks = self._stream.ticks
            self.linger = self._stream.linger
        return self._stream

    def submit(self, requests: list[Request]) -> None:
        self.submit_parts({request: list(range(len(request.seeds))) for request in requests})

    def submit_parts(self, requests: dict[Request, list[int]]) -> None:
        """Draws only the completions with these indices. It removes each from its list as it ends."""
        prompts = [request.prompt for request in requests]
        if self.policy is not None and self.policy.must_check_images(prompts):  # a tool or an agent has brought them
            self.__exit__(None, None, None)
            self._attempt(partial(self.policy.check_images, prompts))
        self._unfinished |= requests
        self._unsent += requests

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    def advance(self) -> list[Arrival]:
        return self._attempt(self._advance)

    def _advance(self) -> list[Arrival]:
        with ExitStack() as on_failure:
            on_failure.push(self)
            stream = self._open()
            stream.submit([self._remainder(request) for request in self._unsent])
            self._unsent = []
            arrivals = stream.advance()
            on_failure.pop_all()
        self.linger = stream.linger
        return [self._received(arrival) for arrival in arrivals]

    def unfinished(self) -> list[Arrival]:
        arrivals = []
        for arrival in self._open().unfinished():
            request, indices = self._sent[arrival.request]
            arrivals.append(Arrival(request, indices[arrival.index], arrival.completion))
        return arrivals

    def groups(self, requests: list[Request]) -> Iterator[tuple[Request, list[Completion]]]:
        """Each request with its completions, as soon as the last of them has ended."""
        ended: dict[Request, dict[int, Completion]] = {request: {} for request in requests}
        self.submit(requests)
        while True:  # at least once, since an engine may count on a call from every rank
            for arrival in self.advance():
                own = ended[arrival.request]
                own[arrival.index] = arrival.completion
                if len(own) == len(arrival.request.seeds):
                    yield arrival.request, [own[index] for index in sorted(own)]
            if not self.busy:
                return

    def _remainder(self, request: Request) -> Request:
        indices = list(self._unfinished[request])
        begun = [request.begun[index] for index in indices] if request.begun else ()
        remainder = replace(request, seeds=[request.seeds[index] for index in indices], begun=begun)
        self._sent[remainder] = request, indices
        return remainder

    def _received(self, arrival: Arrival) -> Arrival:
        engine = type(self.rollout).__name__
        completion = arrival.completion
        is_whole = 0 < len(completion.ids) == len(completion.logprobs) == len(completion.loss_mask)
        require(is_whole, f"{engine} must return a completion a seed, with a log-prob a token.")
        if self.needs_finite_logprobs and not np.isfinite(completion.logprobs).all():
            raise EngineError(f"{engine} gave log-probs that are not finite. Check its weights and its dtype.")
        request, indices = self._sent[arrival.request]
        index = indices[arrival.index]
        self._unfinished[request].remove(index)
        if not self._unfinished[request]:
            del self._unfinished[request]
            del self._sent[arrival.request]
        return Arrival(request, index, arrival.completion)


@dataclass(frozen=True, eq=False)
class Unfinished:
    """A group as far as it has been drawn. `fill` changes only a copy, since a checkpoint may need it as it was."""

    group: Group
    seeds: list[int]
    paused: list[int]  # the completions that have yet to end
    sampling: Sampling  # it ends under the settings that it began with

    @classmethod
    def of(cls, request: Request, sampling: Sampling, step: int) -> "Unfinished":
        nothing_yet = [Completion([], [], truncated=True) for _ in request.seeds]
        group = Group(request.prompt, nothing_yet, policy_version=step)
        return cls(group, request.seeds, list(range(len(request.seeds))), sampling)

    @property
    def tokens(self) -> int:
        return sum(len(completion.ids) for completion in self.group.completions)

    def request(self) -> Request:
        return Request(self.group.prompt, self.seeds, self.sampling.max_new_tokens, begun=self.group.completions)


def fill(
    stream: CheckedStream, entries: list[Unfinished], due: Collection[Unfinished], step: int
) -> dict[Unfinished, Unfinished]:
    """Decodes the groups, first come first served, until the `due` ones are whole. Returns what has become of each."""
    advanced = {}
    for entry in entries:
        oldest_weights = entry.group.policy_version if entry.tokens else step
        group = Group(entry.group.prompt, list(entry.group.completions), policy_version=oldest_weights)
        advanced[entry] = replace(entry, group=group, paused=list(entry.paused))
    asked = {entry.request(): advanced[entry] for entry in entries}
    stream.submit_parts({request: entry.paused for request, entry in asked.items()})
    arrivals = []
    while any(advanced[entry].paused for entry in due):
        arrivals += stream.advance()
    for arrival in arrivals + stream.unfinished():
        asked[arrival.request].group.completions[arrival.index] = arrival.completion
    return advanced
