"""Making the calls of a batch: in turn, in threads or on the event loop, with time-outs, retries and a rate limit."""

import asyncio
import inspect
import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lightning_grpo.errors import Blame, RewardError, require, require_choice, require_counts
from lightning_grpo.records import Group, own_copy
from lightning_grpo.rewards.function import RewardFunction
from lightning_grpo.rewards.loop import EventLoop, call_user, together

Entry = tuple[Group, int]  # a completion, by its group and its place there

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 60.0  # seconds before a retry
_JITTER = random.SystemRandom()  # the user's own generator must not move


@dataclass(eq=False)
class Call:
    reward: RewardFunction
    entries: list[Entry]
    arguments: dict[str, Any]
    values: list[float] = field(default_factory=list)  # one for each entry, once it has succeeded
    metrics: list[tuple[str, float]] = field(default_factory=list)  # what its last attempt logged
    extras: dict[str, list[Any]] = field(default_factory=dict)
    retries: int = 0
    failure: str | None = None

    @property
    def rows(self) -> list[str]:
        return [group.prompt.row.where for group, _ in self.entries]

    @property
    def title(self) -> str:
        rows = list(dict.fromkeys(self.rows))
        return f"On {'; '.join(rows[:4])}{'; …' if len(rows) > 4 else ''}, the reward {self.reward.name}"

    def attempt(self) -> Any:
        metrics, extras = self.metrics, self.extras = [], {}

        def log_extra(column: str, values: Any) -> None:
            extras[column], count = [values] if self.reward.per_sample else list(values), len(self.entries)
            require(
                len(extras[column]) == count,
                f"log_extra({column!r}) got {len(extras[column])} values for {count} rows.",
            )

        loggers = {"log_metric": lambda name, value: metrics.append((name, value)), "log_extra": log_extra}
        return self.reward.function(**own_copy(self.reward.select(self.arguments | loggers)))

    async def awaited_attempt(self) -> Any:
        return await self.attempt()


def _retry_after(error: BaseException | None) -> float:
    """What the server asked for, where the error holds its reply, as those of openai, httpx and requests do."""
    headers = getattr(getattr(error, "response", error), "headers", None)
    asked = str(headers.get("retry-after", "")) if hasattr(headers, "get") else ""  # type: ignore[union-attr]
    return float(asked) if asked.replace(".", "", 1).isdecimal() else 0.0


def _sleep(seconds: float, check: Callable[[], None]) -> None:
    end = time.monotonic() + seconds
    check()
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, 0.05))
        check()


@dataclass
class Caller:
    """`GRPOModule` documents the settings, each with `reward_` before its name."""

    concurrency: int = 32
    timeout: float | None = None
    retries: int = 0
    threads: int = 1
    calls_per_second: float | Mapping[str, float] | None = None
    on_failure: str = "raise"
    loop: EventLoop = field(default_factory=EventLoop)
    ranks: int = 1  # they share the rate limit evenly
    _next_start: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        timeout, given = self.timeout, self.calls_per_second
        require(timeout is None or timeout > 0, f"reward_timeout={timeout} must be above 0, or None for no limit.")
        require_counts(reward_concurrency=self.concurrency, reward_threads=self.threads)
        require_counts(0, reward_retries=self.retries)
        require_choice("reward_on_failure", self.on_failure, ("raise", "drop"))
        rates = given.values() if isinstance(given, Mapping) else [] if given is None else [given]
        require(all(rate > 0 for rate in rates), f"reward_calls_per_second={given} must be above 0.")

    def run(self, calls: list[Call], check: Callable[[], None]) -> None:
        """Gives each call its values or its failure. `check` is called now and then, and may raise to end the work."""
        beside = {call: call.awaited_attempt for call in calls if call.reward.is_async}
        threaded = [call for call in calls if self.threads > 1 and call.reward.per_sample and call not in beside]
        beside |= {call: call.attempt for call in threaded}
        pending = [self.loop.submit(self._side_by_side(beside))] if beside else []
        try:
            results = {call: self._in_turn(call, check) for call in calls if call not in beside}
            if late := {call: partial(asyncio.wait_for, some, None) for call, some in results.items() if some}:
                pending.append(self.loop.submit(self._side_by_side(late)))
            for future in pending:
                self.loop.result(future, self.timeout, check)
        finally:
            for future in pending:
                future.cancel()

    def _in_turn(self, call: Call, check: Callable[[], None]) -> Any:
        """Returns what a plain function has left to be awaited, if anything."""
        while call.failure is None:
            _sleep(self._wait_for_start(call.reward), check)
            try:
                with Blame(call.title):
                    result = call.attempt()
            except RewardError as error:
                _sleep(self._after_failure(call, error), check)
                continue
            if inspect.isawaitable(result):
                return result
            call.values = call.reward.values(result, call.rows)
            break
        return None

    async def _side_by_side(self, calls: Mapping[Call, Callable[[], Any]]) -> None:
        tasks, threads = asyncio.Semaphore(self.concurrency), asyncio.Semaphore(self.threads)

        async def settle(call: Call, work: Callable[[], Any]) -> None:
            async with tasks if inspect.iscoroutinefunction(work) else threads:
                while call.failure is None:
                    await asyncio.sleep(self._wait_for_start(call.reward))
                    try:
                        result = await call_user(call.title, work, self.timeout)
                    except (RewardError, TimeoutError) as error:
                        await asyncio.sleep(self._after_failure(call, error))
                        work = call.awaited_attempt if call.reward.is_async else call.attempt
                        continue
                    call.values = call.reward.values(result, call.rows)
                    break

        await together(settle(*pair) for pair in calls.items())

    def _wait_for_start(self, reward: RewardFunction) -> float:
        """Books this reward's next start, and returns the seconds until then. Built-in rewards call no service."""
        given, now = self.calls_per_second, time.monotonic()
        rate = given.get(reward.name) if isinstance(given, Mapping) else None if reward.is_built_in else given
        start = max(now, self._next_start.get(reward.name, now))
        self._next_start[reward.name] = start + self.ranks / (rate or math.inf)
        return start - now

    def _after_failure(self, call: Call, error: Exception) -> float:
        """Returns the pause before the next attempt, or gives the call up."""
        if call.retries < self.retries:
            pause, call.retries = FIRST_PAUSE * 2 ** min(call.retries, 10), call.retries + 1
            return min(LONGEST_PAUSE, max(pause * _JITTER.uniform(0.5, 1), _retry_after(error.__cause__)))
        late = f"{call.title} took over reward_timeout={self.timeout:g} s." if self.timeout else ""
        call.failure = late if isinstance(error, TimeoutError) else str(error)
        if isinstance(error, RewardError) and self.on_failure == "raise":
            tried = f"That was attempt {call.retries + 1}."
            error.add_note(f"{tried} For a judge that fails now and then, set reward_retries or reward_on_failure.")
            raise error
        return 0.0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_next_start": {}}  # another machine has another clock


def first_failures(calls: Sequence[Call]) -> dict[str, str | None]:
    """By reward: None if it gave a number, or else its first failure. One that did neither is left out."""
    outcomes = {call.reward.name: call.failure for call in reversed(calls) if call.failure}
    return outcomes | {call.reward.name: None for call in calls if not all(map(math.isnan, call.values))}
