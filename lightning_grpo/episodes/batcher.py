"""Where episodes wait for the engine. Every turn is tokenised, generated and read on the engine's thread."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from itertools import groupby
from queue import Empty, SimpleQueue

import torch

from lightning_grpo.episodes.environment_pool import BLOCKING_GRACE
from lightning_grpo.episodes.episode import Episode, Refusal, Turn
from lightning_grpo.episodes.episodes import Episodes
from lightning_grpo.errors import RewardError, warn
from lightning_grpo.records import Prompt, Request
from lightning_grpo.rewards.loop import BlockWatch
from lightning_grpo.rollout.base import Arrival, Stream

ADMIT_EVERY = 32  # tokens, in a deterministic run
_POLL = 0.01  # this and those below are seconds
_SETTLE = 0.1  # for an agent's other requests, which it may have sent at the same time
_BLOCKED = 0.5  # an async agent that holds the loop for so long is making a blocking call
_OVER = "This episode is over.", "episode_limit"


@dataclass(eq=False)
class _Ask:
    episode: Episode
    make_turn: Callable[[], Turn]
    answer: Future[Turn] = field(default_factory=Future)

    @property
    def is_abandoned(self) -> bool:
        return self.answer.cancelled() or not self.episode.is_playing

    def settle(self, outcome: Turn | Refusal) -> None:
        with contextlib.suppress(InvalidStateError):  # whoever asked has gone
            if isinstance(outcome, Refusal):
                self.answer.set_exception(outcome)
            else:
                self.answer.set_result(outcome)


@dataclass(frozen=True)
class _Sent:
    ask: _Ask
    turn: Turn
    max_new_tokens: int


@dataclass
class Batcher:
    """Submits each turn to the engine's stream as it comes, so that no episode waits for another's reply.

    A deterministic run admits turns only every `ADMIT_EVERY` tokens, and waits there until every episode has a turn
    ready or running. Token counts then decide which turns share a batch, and timing does not.
    """

    episodes: list[Episode]
    stream: Stream
    watch: BlockWatch
    settings: Episodes

    def __post_init__(self) -> None:
        self._patience = self.settings.call_timeout + BLOCKING_GRACE  # seconds for which a task may block the loop
        self._deterministic = torch.are_deterministic_algorithms_enabled()
        self._has_agents = self.settings.agent is not None
        self._incoming: SimpleQueue[_Ask] = SimpleQueue()
        self._waiting: list[_Ask] = []
        self._running: dict[tuple[Request, int], _Sent] = {}  # by request and seed
        self._order = {episode: number for number, episode in enumerate(self.episodes)}
        self._chats: Counter[Episode] = Counter()
        self._has_begun = False
        self._tokens_since_admission = 0
        self._last_event = time.monotonic()

    async def ask(self, episode: Episode, make_turn: Callable[[], Turn]) -> Turn:
        """Awaits the model's turn, from any event loop. Raises `Refusal`."""
        ask = _Ask(episode, make_turn)
        self._incoming.put(ask)
        return await asyncio.wrap_future(ask.answer)

    def serve(self) -> None:
        """Admits the turns that may start, and advances the engine once. With nothing to do, it waits a moment."""
        self._receive()
        blocked = self.watch.held_for()
        if self._is_admission_due and self._may_admit(blocked):
            self._admit()
        if self.stream.busy and not (self._deterministic and self._is_admission_due):
            arrivals = self.stream.advance()
            self._tokens_since_admission += self.stream.ticks
            self._deliver(arrivals)
        elif min(blocked, self._quiet_for) > self._patience:
            raise RewardError(self.watch.complaint(self._patience))
        else:
            self._receive(_POLL)

    def _receive(self, timeout: float = 0.0) -> None:
        with contextlib.suppress(Empty):
            while True:
                self._waiting.append(self._incoming.get(timeout=timeout))
                self._last_event = time.monotonic()
                timeout = 0.0

    @property
    def _quiet_for(self) -> float:
        return time.monotonic() - self._last_event

    @property
    def _is_admission_due(self) -> bool:
        if self._deterministic and self.stream.busy:
            return self._tokens_since_admission >= ADMIT_EVERY
        return bool(self._waiting)

    def _may_admit(self, blocked: float) -> bool:
        present = {ask.episode for ask in self._waiting} | {sent.ask.episode for sent in self._running.values()}
        has_everyone = all(episode in present for episode in self.episodes if episode.is_playing)
        if self._has_agents and blocked > _BLOCKED:  # no other async agent can ask until this one has its answer
            if self._deterministic and not has_everyone:
                warn("An async agent blocks the event loop, so turns may not stay in step. Use a plain def.")
            return True
        if self._deterministic:
            return has_everyone and (not self._has_agents or self._quiet_for >= _SETTLE)
        if not (self._has_begun or self._has_agents):  # a group's first turns go in one request
            return has_everyone
        return has_everyone or self._quiet_for >= self.stream.linger

    def _admit(self) -> None:
        admitted = []
        for ask in self._waiting:
            try:
                admitted.append(self._prepare(ask))
            except Refusal as refusal:
                ask.settle(refusal)
                self._last_event = time.monotonic()
        self._waiting = []
        self._has_begun = True
        self._tokens_since_admission = 0
        admitted.sort(key=lambda sent: (self._order[sent.ask.episode], sent.turn.seed))
        chats = sum(min(2, max(1, self._chats[episode])) for episode in self.episodes)
        requests = []
        for _, alike in groupby(admitted, self._shares_a_request_by):
            members = list(alike)
            first = members[0].turn
            seeds = [sent.turn.seed for sent in members]
            request = Request(first.prompt, seeds, members[0].max_new_tokens, list(first.prefix), chats, first.stop)
            self._running |= {(request, index): sent for index, sent in enumerate(members)}
            requests.append(request)
        self.stream.submit(requests)

    def _prepare(self, ask: _Ask) -> _Sent:
        if ask.is_abandoned:
            raise Refusal(*_OVER)
        turn = ask.make_turn()
        max_new_tokens = int(min(ask.episode.room(turn), turn.max_tokens))
        self._chats[ask.episode] += turn.parent is None
        return _Sent(ask, turn, max_new_tokens)

    def _shares_a_request_by(self, sent: _Sent) -> Turn | Prompt:
        """vLLM derives all seeds of a request from its first, so turns share one only where timing has no say."""
        return sent.turn if self._has_agents or sent.turn.parent else sent.turn.prompt

    def _deliver(self, arrivals: list[Arrival]) -> None:
        outcomes: dict[_Ask, Turn | Refusal] = {}
        for arrival in arrivals:
            sent = self._running[arrival.request, arrival.index]
            outcomes[sent.ask] = sent.turn
            try:
                if sent.ask.is_abandoned:  # a reply that nobody read has led to nothing
                    sent.ask.episode.was_abandoned = True
                else:
                    sent.ask.episode.take(sent.turn, arrival.completion)
            except Refusal as refusal:
                outcomes[sent.ask] = refusal
        for arrival in arrivals:  # only now, so that no episode goes on while another of its turns is being read
            ask = self._running.pop((arrival.request, arrival.index)).ask
            ask.settle(outcomes[ask])
            self._last_event = time.monotonic()

    def close(self) -> None:
        self._receive()
        for ask in [*self._waiting, *(sent.ask for sent in self._running.values())]:
            ask.settle(Refusal(*_OVER))
