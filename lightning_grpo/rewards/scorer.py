"""Scores groups with every reward."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torchmetrics import Metric, MetricCollection

from lightning_grpo.errors import require, require_choice, require_number, visible, warn
from lightning_grpo.records import Completion, Group, Messages, Row
from lightning_grpo.rewards.caller import Caller
from lightning_grpo.rewards.function import PLURALS, Call, Entry, RewardFunction, resolve
from lightning_grpo.rewards.model import RewardModel
from lightning_grpo.rewards.torch_metrics import HeldOutMetric


@dataclass(frozen=True, slots=True)
class TrainerState:
    """The fields of transformers' `TrainerState` that rewards read."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    num_train_epochs: int = 0
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


def _as_trl(row: Row, completion: Completion) -> str | Messages:
    """A batch reward gets messages for a chat prompt, as in TRL."""
    if isinstance(row.prompt, str):
        return completion.text
    return completion.turns or [{"role": "assistant", "content": completion.text}]


class Scorer:
    """A function in `metrics` is scored like a reward, and left out of the sum."""

    def __init__(
        self,
        rewards: Sequence[Any],
        weights: Sequence[float] | None = None,
        metrics: Sequence[Any] = (),
        caller: Caller | None = None,
        pass_at_k_reward: str | None = None,
    ) -> None:
        weights = [1.0] * len(rewards) if weights is None else weights
        require(isinstance(weights, Collection), f"reward_weights={weights!r} must be a list of numbers.")
        require(len(weights) == len(rewards), f"reward_weights has {len(weights)} entries for {len(rewards)} rewards.")
        for index, weight in enumerate(weights):
            require_number(f"reward_weights[{index}]", weight.item() if isinstance(weight, torch.Tensor) else weight)
        self.functions: list[RewardFunction] = []
        self.held_out_metrics: list[HeldOutMetric] = []
        resolved: list[Callable[..., Any]] = []
        for given in metrics:
            resolved += given.values() if isinstance(given, MetricCollection) else [resolve(given)]
        for given in (*rewards, *(metric for metric in resolved if not isinstance(metric, Metric))):
            self.functions.append(RewardFunction(given, self.names))
        for given in resolved:
            if isinstance(given, Metric):
                self.held_out_metrics.append(HeldOutMetric(given, self.names))
        self.weights = {f.name: float(weight) for f, weight in zip(self.functions, weights, strict=False)}
        self.caller = caller or Caller()
        self.pass_at_k_reward = pass_at_k_reward
        names = [function.name for function in self.functions]
        rates = self.caller.calls_per_second
        if pass_at_k_reward is not None:
            require_choice("pass_at_k_reward", pass_at_k_reward, names)
        if isinstance(rates, Mapping):
            for name in rates:
                require_choice("a name in reward_calls_per_second", name, names)
        self.caller.check_sendable(self.functions)
        self._warned: set[str] = set()

    @property
    def reward_models(self) -> list[RewardModel]:
        return [function.reward_model for function in self.functions if function.reward_model is not None]

    @property
    def names(self) -> list[str]:
        return [function.name for function in self.functions] + [metric.name for metric in self.held_out_metrics]

    def place(self, device: torch.device, ranks: int) -> None:
        """Puts the reward models on the run's device, and makes it that of the threads in which users' code runs."""
        if device != self.caller.loop.device:
            for reward_model in self.reward_models:
                reward_model.place(device)
        self.caller.place(device, ranks)

    def check_columns(self, row: Row, with_metrics: bool) -> None:
        for function in self.active(with_metrics):
            function.check_columns(row)
        if with_metrics:
            for metric in self.held_out_metrics:
                metric.check_columns(row)

    def active(self, with_metrics: bool) -> list[RewardFunction]:
        return self.functions if with_metrics else self.functions[: len(self.weights)]

    def record(self, calls: list[Call], groups: list[Group], with_metrics: bool) -> None:
        """Fills in each group's `scores` and `failed`, from calls that have ended."""
        for group in groups:
            group.scores = {reward.name: [math.nan] * len(group.completions) for reward in self.active(with_metrics)}
            group.failed = {}
        for call in (call for call in calls if call.failure is None):
            for place, (group, index) in enumerate(call.entries):
                if math.isinf(call.values[place]):
                    group.failed.setdefault(call.reward.name, []).append(index)
                else:
                    group.scores[call.reward.name][index] = call.values[place]
                for column, values in call.extras.items():
                    group.extras.setdefault(column, [None] * len(group.completions))[index] = values[place]
        for call in (call for call in calls if call.failure is not None):
            self._give_up(call)

    def _give_up(self, call: Call) -> None:
        drops = self.caller.on_failure == "drop" and call.reward.name in self.weights
        for group, index in call.entries:
            group.failed.setdefault(call.reward.name, []).append(index)
            if drops:
                group.completions[index].error = call.failure
                for scores in group.scores.values():
                    scores[index] = math.nan
        if call.reward.name not in self._warned:
            self._warned.add(call.reward.name)
            if drops:
                result = f"Its {call.reward.scope} is left out"
            elif self.weights.get(call.reward.name) and call.reward.scope == "completion":
                result = "Its completion ranks last in its group"
            elif self.weights.get(call.reward.name):
                result = f"No completion of its {call.reward.scope} has an advantage"
            else:
                result = "It has no score"
            warn(f"{visible(str(call.failure), 1000)} {result}, as for all in failed_rewards.")


class Scoring:
    """The scoring of one batch. It may begin while later groups are still being generated."""

    def __init__(self, scorer: Scorer, state: TrainerState, with_metrics: bool) -> None:
        self._scorer = scorer
        self._state = state
        self._with_metrics = with_metrics
        self._under_way = scorer.caller.under_way()
        self._started: dict[tuple[str, int], list[Call]] = {}  # by a reward's name and a group's id

    def start(self, group: Group) -> None:
        """Begins the async rewards that do not need the batch. Plain ones would take the engine's time."""
        for reward in self._scorer.active(self._with_metrics):
            if reward.is_async and reward.scope != "batch":
                calls = _calls(reward, [group], self._state)
                self._started[reward.name, id(group)] = calls
                self._scorer.caller.start(calls, self._under_way)

    @contextmanager
    def cancelled_on_failure(self) -> Iterator[None]:
        with ExitStack() as on_failure:
            on_failure.callback(self._under_way.cancel)
            yield
            on_failure.pop_all()

    def finish(self, groups: list[Group], check: Callable[[], None]) -> list[Call]:
        """Makes the other calls, and scores the groups. `check` is called often, and may raise to end the work."""
        calls: list[Call] = []
        for reward in self._scorer.active(self._with_metrics):
            if reward.scope == "batch":
                calls += _calls(reward, groups, self._state)
                continue
            for group in groups:
                calls += self._started.pop((reward.name, id(group)), []) or _calls(reward, [group], self._state)
        self._scorer.caller.run(calls, self._under_way, check)
        self._scorer.record(calls, groups, self._with_metrics)
        return calls


def _calls(reward: RewardFunction, groups: list[Group], state: TrainerState) -> list[Call]:
    """One call for each completion, for each group or for them all, by the reward's scope."""
    if reward.scope == "group":
        return [call for group in groups if (call := _group_call(reward, group, state))]
    samples = [sample for group in groups for sample in _samples(reward, group)]
    if reward.scope == "completion":
        return [Call(reward, [entry], arguments | {"trainer_state": state}) for entry, arguments in samples]
    if not samples:
        return []
    names = dict.fromkeys(name for _, arguments in samples for name in arguments)
    ordered = sorted(names, key=PLURALS.__contains__)  # ours last: they win over a column of the same name
    table = {PLURALS.get(name, name): [arguments.get(name) for _, arguments in samples] for name in ordered}
    return [Call(reward, [entry for entry, _ in samples], table | {"trainer_state": state})]


def _group_call(reward: RewardFunction, group: Group, state: TrainerState) -> Call | None:
    """The call for a group, with the row's values once and the completions' as lists. None if all of them failed."""
    places = [index for index, completion in enumerate(group.completions) if completion.error is None]
    if not places:
        return None
    completions = [group.completions[index] for index in places]
    own: dict[str, Any] = {
        "prompt": group.prompt.row.prompt,
        "group": [completion.text for completion in completions],
        "completion_ids": [completion.ids for completion in completions],
        "trainer_state": state,
    }
    if any(completion.environment is not None for completion in completions):
        own["environments"] = [completion.environment for completion in completions]
    if "agent_reward" in reward.named:
        own["agent_reward"] = [completion.agent_reward for completion in completions]
    return Call(reward, [(group, index) for index in places], _columns(reward, group) | own)


def _columns(reward: RewardFunction, group: Group) -> dict[str, Any]:
    """The row's columns, with the prefill and the images that the reward asks for."""
    row = group.prompt.row
    columns = ({"prefill": group.prompt.prefill} if "prefill" in reward.named else {}) | dict(row.columns)
    images = {name: load() for name, load in row.image_columns.items() if name in columns and reward.wants(name)}
    return columns | images


def _samples(reward: RewardFunction, group: Group) -> Iterator[tuple[Entry, dict[str, Any]]]:
    """Each completion that is to be scored, with all that the reward may ask of it."""
    row = group.prompt.row
    columns = _columns(reward, group)
    for index, completion in enumerate(group.completions):
        if completion.error is not None:
            continue
        # An environment of TRL's kind may begin each episode in its own way.
        has_own_start = completion.environment is not None and completion.branches
        begun = completion.branches[0].prompt.row if has_own_start else row
        own: dict[str, Any] = {"prompt": begun.prompt, "completion_ids": completion.ids}
        own["completion"] = completion.text if reward.scope == "completion" else _as_trl(row, completion)
        if completion.environment is not None:
            own["environment"] = completion.environment
        if "agent_reward" in reward.named:
            own["agent_reward"] = completion.agent_reward
        yield (group, index), columns | own
