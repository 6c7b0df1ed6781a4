"""Where episodes wait for the engine. Every turn is tokenised, generated and read on the engine's thread."""

import asyncio
import contextlib
import time
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from itertools import groupby
from queue import Empty, SimpleQueue
from typing import Any

from lightning_grpo.episodes.episode import Episode, Refusal, Turn
from lightning_grpo.errors import RewardError
from lightning_grpo.records import Completion, Request
from lightning_grpo.rewards.loop import BlockWatch

Generate = Callable[[list[Request]], list[list[Completion]]]

_POLL = 0.01  # this and those below are seconds
_FIRST_LINGER = 0.2
_LEAST_LINGER = 0.02
_SETTLE = 0.1  # for an agent's other requests, which it may have sent at the same time
_HELD = 0.5  # an async agent that holds the loop for so long is making a blocking call
_OVER = "This episode is over.", "episode_limit"


@dataclass(eq=False)
class _Ask:
    episode: Episode
    make_turn: Callable[[], Turn]
    answer: Future[Turn] = field(default_factory=Future)

    @property
    def is_void(self) -> bool:
        return self.answer.cancelled() or not self.episode.is_playing

    def settle(self, outcome: Turn | Refusal) -> None:
        with contextlib.suppress(InvalidStateError):  # whoever asked has gone
            self.answer.set_exception(outcome) if isinstance(outcome, Refusal) else self.answer.set_result(outcome)


class Batcher:
    """The engine takes whichever turns are waiting. With `in_step` it waits for every episode, so timing is moot."""

    def __init__(self, episodes: list[Episode], generate: Generate, in_step: bool, agents: bool) -> None:
        self.episodes = episodes
        self.generate = generate
        self.in_step = in_step
        self.agents = agents
        self._arrivals: SimpleQueue[_Ask] = SimpleQueue()
        self._waiting: list[_Ask] = []
        self._order = {episode: number for number, episode in enumerate(episodes)}
        self._chats: Counter[Episode] = Counter()
        self._linger: float | None = _FIRST_LINGER if agents else None  # a group's first turns go in one request

    async def ask(self, episode: Episode, make_turn: Callable[[], Turn]) -> Turn:
        """From any event loop. Raises `Refusal`."""
        self._arrivals.put(ask := _Ask(episode, make_turn))
        return await asyncio.wrap_future(ask.answer)

    def serve(self, playing: Future[Any], watch: BlockWatch, patience: float, check: Callable[[], None]) -> None:
        """Until `playing` is done. The loop may be blocked for `patience` seconds, between two turns."""
        last_event = time.monotonic()
        while not playing.done():
            check()
            with contextlib.suppress(Empty):
                self._waiting.append(self._arrivals.get(timeout=_POLL))
                while not self._arrivals.empty():
                    self._waiting.append(self._arrivals.get())
                last_event = time.monotonic()
            held = watch.held_for()
            quiet = time.monotonic() - last_event
            if self._waiting and self._is_ready(quiet, held):
                self._take_turns()
                last_event = time.monotonic()
            elif min(held, quiet) > patience:
                raise RewardError(watch.complaint(patience))
        playing.result()

    def _is_ready(self, quiet: float, held: float) -> bool:
        asking = {ask.episode for ask in self._waiting}
        everyone = all(episode in asking for episode in self.episodes if episode.is_playing)
        if self.agents and held > _HELD:  # no other async agent can ask until this one has its answer
            if self.in_step and not everyone:
                warnings.warn(
                    "An async agent blocks the event loop, so turns may not stay in step. Use a plain def.",
                    stacklevel=1,
                )
            return True
        if self.in_step or self._linger is None:
            return everyone and (not self.agents or quiet >= _SETTLE)
        return everyone or quiet >= self._linger

    def _take_turns(self) -> None:
        start = time.monotonic()
        sent = []
        for ask in self._waiting:
            try:
                if ask.is_void:
                    raise Refusal(*_OVER)
                turn = ask.make_turn()
                sent.append((ask, turn, int(min(ask.episode.room(turn), turn.most))))
                self._chats[ask.episode] += turn.parent is None
            except Refusal as refusal:
                ask.settle(refusal)
        sent.sort(key=lambda item: (self._order[item[0].episode], item[1].seed))
        requests = self._requests([(turn, room) for _, turn, room in sent])
        sampled = [completion for some in self.generate(requests) for completion in some] if sent else []
        outcomes: list[Turn | Refusal] = []
        for (ask, turn, _), completion in zip(sent, sampled, strict=True):
            try:
                if ask.is_void:  # a reply that nobody read has led to nothing
                    ask.episode.was_abandoned = True
                else:
                    ask.episode.take(turn, completion)
                outcomes.append(turn)
            except Refusal as refusal:
                outcomes.append(refusal)
        for (ask, *_), outcome in zip(sent, outcomes, strict=True):
            ask.settle(outcome)
        self._waiting = []
        # A fuller batch is worth a wait, if that is short beside the time that a batch takes.
        self._linger = max(_LEAST_LINGER, (time.monotonic() - start) / 10)

    def _requests(self, turns: list[tuple[Turn, int]]) -> list[Request]:
        """vLLM derives all seeds of a request from its first, so turns share one only where timing has no say."""
        chats = sum(min(2, max(1, self._chats[episode])) for episode in self.episodes)
        requests = []
        for _, alike in groupby(turns, lambda pair: pair[0] if self.agents or pair[0].parent else pair[0].prompt):
            (first, room), *others = alike
            seeds = [first.seed, *(turn.seed for turn, _ in others)]
            requests.append(Request(first.prompt, seeds, room, list(first.prefix), chats, first.stop))
        return requests

    def close(self) -> None:
        while not self._arrivals.empty():
            self._waiting.append(self._arrivals.get())
        for ask in self._waiting:
            ask.settle(Refusal(*_OVER))
