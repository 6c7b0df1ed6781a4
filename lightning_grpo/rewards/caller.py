"""Making a batch's calls, with time-outs, retries and a rate limit.

A call is made in one of two ways: in line, or by a task on the event loop, which awaits a coroutine, a thread or a
process. `Caller._settle` makes the attempts of both.
"""

import asyncio
import inspect
import math
import random
import re
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch

from lightning_grpo.errors import Blame, CheckError, RewardError, require_choice, require_count, require_number, visible
from lightning_grpo.log import log
from lightning_grpo.rewards.deadlines import Alarm, can_interrupt, letting_threads_run
from lightning_grpo.rewards.function import Call, RewardFunction, task_of
from lightning_grpo.rewards.loop import (
    EventLoop,
    JobThread,
    blamed,
    call_user,
    gather_or_cancel,
    start_thread,
    use_device,
    within,
)
from lightning_grpo.rewards.pool import MemoryLimitError, Task, close_pool, shared_pool
from lightning_grpo.rewards.worker import retry_after

FIRST_PAUSE = 0.5  # seconds before a retry
LONGEST_PAUSE = 60.0
AUTO_TIMEOUT = 300.0  # seconds, for calls that run side by side
LONG_SILENCE = 30.0  # seconds, after which a call is named
_JITTER = random.SystemRandom()  # the user's own generator must not move
# These read an error's message, which is all that comes back from a worker.
_MISTAKE = re.compile(r" raised (?:Type|Attribute|Name|UnboundLocal|Key|Index|Value|ZeroDivision|ModuleNotFound)Error")
_WRONG_FORM = re.compile(r" raised (?:Type|Attribute)Error: .*\b(?:str|string|list)\b")

Lane = Literal["tasks", "threads", "processes", "in turn"]  # which limit an awaited call counts against


def _advice(call: Call, message: str) -> str | None:
    """What may help after this exception. Another attempt does not mend a mistake in the code."""
    if not _MISTAKE.search(message):
        tried = f"That was attempt {call.retries + 1}."
        return f"{tried} For a judge that fails now and then, set reward_retries or reward_on_failure."
    if not _WRONG_FORM.search(message):
        return None
    is_batch = call.reward.scope == "batch"
    given = "`prompts` and `completions` hold" if is_batch else "A completion is always text. `prompt` holds"
    if isinstance(call.entries[0][0].prompt.row.prompt, str):
        return f"{given} plain text here. For lists of messages, set `chat: true` on the data."
    return f'{given} messages here, as the prompt is a chat. The last one\'s text is `[-1]["content"]`.'


@dataclass
class UnderWay:
    """The awaited calls of one batch, and what they share."""

    slots: dict[str, asyncio.Semaphore]  # by lane
    calls: set[Call] = field(default_factory=set)
    tasks: dict[RewardFunction, Task] = field(default_factory=dict)  # those for the worker processes
    futures: list[Future[list[None]]] = field(default_factory=list)

    async def wait(self) -> None:
        await asyncio.gather(*map(asyncio.wrap_future, self.futures))

    def cancel(self) -> None:
        for future in self.futures:
            future.cancel()


@dataclass
class Caller:
    """`GRPOModule` documents the settings, each with `reward_` before its name."""

    concurrency: int = 32
    timeout: float | Literal["auto"] | None = "auto"
    retries: int = 0
    threads: int = 1
    processes: int = 0
    calls_per_second: float | Mapping[str, float] | None = None
    on_failure: str = "raise"

    def __post_init__(self) -> None:
        self.loop = EventLoop()
        self.ranks = 1  # they share the rate limit evenly
        self._kept_thread = JobThread()  # for calls in turn, which may share a connection
        self._named_silences: dict[str, float] = {}  # the longest of each reward
        self._next_start: dict[str, float] = {}
        if self.timeout != "auto":
            require_number("reward_timeout", self.timeout, above=0, at_most=10**8, optional=True)
        require_count("reward_concurrency", self.concurrency)
        require_count("reward_threads", self.threads)
        require_count("reward_processes", self.processes, 0)
        require_count("reward_retries", self.retries, 0)
        require_choice("reward_on_failure", self.on_failure, ("raise", "drop"))
        if isinstance(self.calls_per_second, Mapping):
            for name, rate in self.calls_per_second.items():
                require_number(f"reward_calls_per_second.{name}", rate, above=0)
        else:
            require_number("reward_calls_per_second", self.calls_per_second, above=0, optional=True)

    @property
    def _awaited_timeout(self) -> float | None:
        return AUTO_TIMEOUT if self.timeout == "auto" else self.timeout

    def check_sendable(self, rewards: Sequence[RewardFunction]) -> None:
        """Refuses a reward that should run in a worker process, and cannot be sent there."""
        for reward in rewards:
            if self.processes and reward.can_leave_trainer:
                task_of(reward)

    def place(self, device: torch.device, ranks: int) -> None:
        """Sets the device of the threads in which users' code runs, and the ranks that share the rate limit."""
        self.loop.device = device
        self.ranks = ranks

    def pause(self) -> None:
        """Ends its threads and the worker processes, until the next run."""
        self._kept_thread.close()
        self.loop.pause()
        close_pool()

    def under_way(self) -> UnderWay:
        sizes = {"tasks": self.concurrency, "threads": self.threads, "processes": self.processes, "in turn": 1}
        return UnderWay({lane: asyncio.Semaphore(size) for lane, size in sizes.items()})

    def start(self, calls: list[Call], under_way: UnderWay) -> None:
        """Begins those of the calls that are awaited, and returns at once."""
        lanes = {call: lane for call in calls if call not in under_way.calls and (lane := self._lane(call))}
        # Pickled for each batch, so that a worker sees what a callback has changed in a reward.
        for reward in {call.reward for call in lanes if self._is_in_process(call)}:
            under_way.tasks[reward] = task_of(reward)
        if lanes:
            under_way.calls.update(lanes)
            work = (self._awaited(call, lane, under_way) for call, lane in lanes.items())
            under_way.futures.append(self.loop.submit(gather_or_cancel(work)))

    def run(self, calls: list[Call], under_way: UnderWay, check: Callable[[], None]) -> None:
        """Gives each call its values or its failure. `check` is called now and then, and may raise to end the work."""
        use_device(self.loop.device)
        try:
            shared_pool().grow(self.processes)
            self.start(calls, under_way)
            with self._naming_silences(calls):
                for call in calls:
                    if call not in under_way.calls:
                        self._in_line(call, check)
                        self.start([call], under_way)  # if it has left something to be awaited
                if under_way.futures:
                    self.loop.result(self.loop.submit(under_way.wait()), self._awaited_timeout, check)
        finally:
            under_way.cancel()

    def _is_in_process(self, call: Call) -> bool:
        return self.processes > 0 and call.can_leave_trainer

    def _in_line_timeout(self, reward: RewardFunction) -> float | None:
        return None if self.timeout == "auto" or reward.is_self_limiting else self.timeout

    def _lane(self, call: Call) -> Lane | None:
        """None for a call that is made in line."""
        reward = call.reward
        if reward.is_async or call.pending:
            return "tasks"
        if self._is_in_process(call):
            return "processes"
        if reward.scope != "batch" and reward.is_self_limiting and self.processes > self.threads:
            return "processes"  # its thread only waits for a process of its own
        if reward.scope != "batch" and self.threads > 1:
            return "threads"
        return "in turn" if self._in_line_timeout(reward) and not can_interrupt() else None

    def _in_line(self, call: Call, check: Callable[[], None]) -> None:
        async def attempt() -> Any:
            if seconds := self._in_line_timeout(call.reward):
                return Alarm(seconds).call(call.title, call.seeded_attempt)
            with Blame(call.title):
                return call.seeded_attempt()

        async def sleep(seconds: float) -> None:
            end = time.monotonic() + seconds
            check()
            while (left := end - time.monotonic()) > 0:
                time.sleep(min(left, 0.05))
                check()

        # Neither of the two ever suspends, so one step runs it to its end, with no event loop.
        with suppress(StopIteration):
            self._settle(call, attempt, sleep).send(None)

    async def _awaited(self, call: Call, lane: Lane, under_way: UnderWay) -> None:
        seconds = None if call.reward.is_self_limiting else self._awaited_timeout

        async def attempt() -> Any:
            if call.reward.is_async or call.pending:
                return await call_user(call.title, call.awaited_attempt, seconds)
            with closing(JobThread()) as own_thread:
                if self._is_in_process(call):  # the pool keeps the time, since loading the reward does not count
                    return await own_thread.run(partial(call.attempt_in_process, under_way.tasks[call.reward], seconds))
                thread = self._kept_thread if lane == "in turn" else own_thread
                try:
                    return await within(call.title, thread.run(partial(blamed, call.title, call.attempt)), seconds)
                except TimeoutError:
                    thread.interrupt()
                    raise

        await under_way.slots[lane].acquire()
        await self._settle(call, attempt, asyncio.sleep)
        under_way.slots[lane].release()  # not after an error, which ends the batch: no other call is to begin
        if call.pending:
            await self._awaited(call, "tasks", under_way)

    async def _settle(
        self, call: Call, attempt: Callable[[], Awaitable[Any]], sleep: Callable[[float], Awaitable[None]]
    ) -> None:
        """Makes attempts until the call has its values, its failure, or something left to be awaited."""
        while call.failure is None:
            if not call.pending:  # it has had its turn
                await sleep(self._wait_for_start(call.reward))
            call.started = time.monotonic()
            try:
                result = await attempt()
            except (RewardError, TimeoutError) as error:
                call.started = None
                await sleep(self._after_failure(call, error))
                continue
            call.started = None
            if inspect.isawaitable(result):
                call.pending = result
            else:
                call.accept(result)
            return

    @contextmanager
    def _naming_silences(self, calls: list[Call]) -> Iterator[None]:
        over = threading.Event()

        def watch() -> None:
            while not over.wait(LONG_SILENCE / 10):
                for call in calls:
                    self._name_if_silent(call)

        start_thread(watch)
        try:
            with letting_threads_run(after=LONG_SILENCE):
                yield
        finally:
            over.set()

    def _name_if_silent(self, call: Call) -> None:
        """A reward that is always slow is named again only when it takes twice as long."""
        if (started := call.started) is None:
            return
        seconds = time.monotonic() - started
        if seconds > max(LONG_SILENCE, 2 * self._named_silences.get(call.reward.name, 0)):
            self._named_silences[call.reward.name] = seconds
            advice = " To limit a call, set reward_timeout." if self.timeout in ("auto", None) else ""
            log.warning("%s has been running for %.0f s.%s", visible(call.title), seconds, advice)

    def _wait_for_start(self, reward: RewardFunction) -> float:
        """Books this reward's next start, and returns the seconds until then. Built-in rewards call no service."""
        given = self.calls_per_second
        now = time.monotonic()
        rate = given.get(reward.name) if isinstance(given, Mapping) else None if reward.is_built_in else given
        start = max(now, self._next_start.get(reward.name, now))
        self._next_start[reward.name] = start + self.ranks / (rate or math.inf)
        return start - now

    def _after_failure(self, call: Call, error: Exception) -> float:
        """Returns the pause before the next attempt, or gives the call up."""
        if call.retries < self.retries:
            pause = FIRST_PAUSE * 2 ** min(call.retries, 10)
            call.retries = call.retries + 1
            return min(LONGEST_PAUSE, max(pause * _JITTER.uniform(0.5, 1), retry_after(error.__cause__)))
        if isinstance(error, TimeoutError):
            call.failure = f"{call.title} took over reward_timeout={self._awaited_timeout:g} s."
            return 0.0
        call.failure = str(error)
        counts_as_time_out = isinstance(error.__cause__, CheckError | MemoryLimitError)
        if self.on_failure == "raise" and not counts_as_time_out:
            if advice := _advice(call, str(error)):
                error.add_note(advice)
            raise error
        return 0.0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_next_start": {}}  # another machine has another clock
