"""Scores groups with every reward: plain ones in turn, async ones all at once."""

import asyncio
import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning_grpo.errors import Blame, require, require_choice, require_counts
from lightning_grpo.records import Completion, Group, Row, own_copy
from lightning_grpo.rewards.function import PLURALS, RewardFunction
from lightning_grpo.rewards.loop import EventLoop, call_user, together

Entry = tuple[Group, int]  # a completion, by its group and its place there


@dataclass(frozen=True, slots=True)
class TrainerState:
    """The fields of transformers' `TrainerState` that rewards read."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    num_train_epochs: int = 0
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


@dataclass(frozen=True, slots=True)
class _Call:
    reward: RewardFunction
    entries: list[Entry]
    arguments: dict[str, Any]

    @property
    def rows(self) -> list[str]:
        return [group.prompt.row.where for group, _ in self.entries]

    @property
    def title(self) -> str:
        rows = list(dict.fromkeys(self.rows))
        return f"On {'; '.join(rows[:4])}{'; …' if len(rows) > 4 else ''}, the reward {self.reward.name}"

    def run(self) -> Any:
        return self.reward.function(**own_copy(self.arguments))

    async def begin(self) -> Any:
        return await self.run()


def _as_trl(row: Row, completion: Completion) -> Any:
    """A batch reward gets messages for a chat prompt, as in TRL."""
    if isinstance(row.prompt, str):
        return completion.text
    return completion.turns or [{"role": "assistant", "content": completion.text}]


class Scorer:
    """`metrics` are scored like rewards, and left out of the sum."""

    def __init__(
        self,
        rewards: Sequence[Any],
        weights: Sequence[float] | None = None,
        metrics: Sequence[Any] = (),
        concurrency: int = 32,
        timeout: float | None = None,
        pass_at_k_reward: str | None = None,
    ) -> None:
        weights = [1.0] * len(rewards) if weights is None else weights
        require(len(weights) == len(rewards), f"reward_weights has {len(weights)} entries for {len(rewards)} rewards.")
        require(all(map(math.isfinite, weights)), f"reward_weights={weights} must be finite numbers.")
        require(timeout is None or timeout > 0, f"reward_timeout={timeout} must be above 0, or None for no limit.")
        require_counts(reward_concurrency=concurrency)
        self.functions: list[RewardFunction] = []
        for given in (*rewards, *metrics):
            self.functions.append(RewardFunction(given, [function.name for function in self.functions]))
        self.weights = {f.name: float(weight) for f, weight in zip(self.functions, weights, strict=False)}
        if pass_at_k_reward is not None:
            require_choice("pass_at_k_reward", pass_at_k_reward, [function.name for function in self.functions])
        self.concurrency, self.timeout, self.pass_at_k_reward = concurrency, timeout, pass_at_k_reward
        self.loop = EventLoop()

    def check_columns(self, row: Row, with_metrics: bool) -> None:
        for function in self._active(with_metrics):
            function.check_columns(row.columns, row.where)

    def _active(self, with_metrics: bool) -> list[RewardFunction]:
        return self.functions if with_metrics else self.functions[: len(self.weights)]

    def score(
        self,
        groups: list[Group],
        state: TrainerState,
        log_metric: Callable[[str, float], None],
        with_metrics: bool,
        check: Callable[[], None],
    ) -> None:
        """Fills in each group's `scores`. `check` is called now and then, and may raise to end the work."""
        shared = {"trainer_state": state, "log_metric": log_metric}
        calls = [call for reward in self._active(with_metrics) for call in self._calls(reward, groups, shared)]
        waiting = [(call, call.begin) for call in calls if call.reward.is_async]
        pending, late, results = [self.loop.submit(self._gather(waiting))] if waiting else [], [], []
        try:
            for call in (call for call in calls if not call.reward.is_async):
                check()
                with Blame(call.title):
                    result = call.run()
                if inspect.isawaitable(result):
                    late.append((call, partial(asyncio.wait_for, result, None)))
                else:
                    results.append((call, call.reward.values(result, call.rows)))
            pending += [self.loop.submit(self._gather(late))] if late else []
            results += [result for future in pending for result in self.loop.result(future, self.timeout, check)]
        finally:
            for future in pending:
                future.cancel()
        for group in groups:
            group.scores = {f.name: [math.nan] * len(group.completions) for f in self._active(with_metrics)}
        for call, values in results:
            for (group, index), value in zip(call.entries, values, strict=True):
                group.scores[call.reward.name][index] = value

    def _calls(self, reward: RewardFunction, groups: list[Group], shared: dict[str, Any]) -> Iterator[_Call]:
        entries: list[Entry] = []
        samples: list[dict[str, Any]] = []
        for group in groups:
            row = group.prompt.row
            columns = ({"prefill": group.prompt.prefill} if "prefill" in reward.named else {}) | dict(row.columns)
            columns |= {k: load() for k, load in row.image_columns.items() if k in columns and reward.wants(k)}
            for index, completion in enumerate(group.completions):
                if completion.error is not None:
                    continue
                own: dict[str, Any] = {"prompt": row.prompt, "completion_ids": completion.ids}
                own["completion"] = completion.text if reward.per_sample else _as_trl(row, completion)
                if completion.environment is not None:
                    own["environment"] = completion.environment
                if "agent_reward" in reward.named:
                    own["agent_reward"] = completion.agent_reward
                entries.append((group, index))
                samples.append(columns | own)
        if reward.per_sample:
            parts = [([entry], sample) for entry, sample in zip(entries, samples, strict=True)]
        else:
            names = dict.fromkeys(name for sample in samples for name in sample)
            ordered = sorted(names, key=PLURALS.__contains__)  # ours last: they win over a column of the same name
            table = {PLURALS.get(name, name): [sample.get(name) for sample in samples] for name in ordered}
            parts = [(entries, table)] if entries else []
        for some, arguments in parts:
            yield _Call(reward, some, reward.select(arguments | shared | {"log_extra": _extra_logger(reward, some)}))

    async def _gather(self, calls: Sequence[tuple[_Call, Callable[[], Any]]]) -> list[tuple[_Call, list[float]]]:
        slots = asyncio.Semaphore(self.concurrency)

        async def run(call: _Call, work: Callable[[], Any]) -> tuple[_Call, list[float]]:
            try:
                async with slots:
                    return call, call.reward.values(await call_user(call.title, work, self.timeout), call.rows)
            except TimeoutError:
                late = f"{call.reward.name} took over reward_timeout={self.timeout} s: it counts as None."
                warnings.warn(late, stacklevel=1)
                return call, [math.nan] * len(call.entries)

        return await together(run(*pair) for pair in calls)


def _extra_logger(reward: RewardFunction, entries: list[Entry]) -> Callable[[str, Any], None]:
    def log_extra(column: str, values: Any) -> None:
        values = [values] if reward.per_sample else list(values)
        require(len(values) == len(entries), f"log_extra({column!r}) got {len(values)} values for {len(entries)} rows.")
        for (group, index), value in zip(entries, values, strict=True):
            group.extras.setdefault(column, [None] * len(group.completions))[index] = value

    return log_extra
