"""Scores groups with every reward."""

import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lightning_grpo.errors import require, require_choice, require_number, visible
from lightning_grpo.records import Completion, Group, Row
from lightning_grpo.rewards.calls import Call, Caller, Entry
from lightning_grpo.rewards.function import PLURALS, RewardFunction
from lightning_grpo.rewards.model import RewardModel


@dataclass(frozen=True, slots=True)
class TrainerState:
    """The fields of transformers' `TrainerState` that rewards read."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    num_train_epochs: int = 0
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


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
        caller: Caller | None = None,
        pass_at_k_reward: str | None = None,
    ) -> None:
        weights = [1.0] * len(rewards) if weights is None else weights
        require(isinstance(weights, Collection), f"reward_weights={weights!r} must be a list of numbers.")
        require(len(weights) == len(rewards), f"reward_weights has {len(weights)} entries for {len(rewards)} rewards.")
        for index, weight in enumerate(weights):
            require_number(f"reward_weights[{index}]", weight.item() if isinstance(weight, torch.Tensor) else weight)
        self.functions: list[RewardFunction] = []
        for given in (*rewards, *metrics):
            self.functions.append(RewardFunction(given, [function.name for function in self.functions]))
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
        self._warned: set[str] = set()

    @property
    def reward_models(self) -> list[RewardModel]:
        return [function.reward_model for function in self.functions if function.reward_model is not None]

    def place(self, device: torch.device) -> None:
        """Puts the reward models on the run's device, and makes it that of the threads in which users' code runs."""
        if device != self.caller.loop.device:
            self.caller.loop.device = device
            for reward_model in self.reward_models:
                reward_model.place(device)

    def check_columns(self, row: Row, with_metrics: bool) -> None:
        for function in self._active(with_metrics):
            function.check_columns(row.columns, row.where)

    def _active(self, with_metrics: bool) -> list[RewardFunction]:
        return self.functions if with_metrics else self.functions[: len(self.weights)]

    def score(
        self, groups: list[Group], state: TrainerState, with_metrics: bool, check: Callable[[], None]
    ) -> list[Call]:
        """Fills in each group's `scores` and `failed`. `check` is called often, and may raise to end the work."""
        rewards = self._active(with_metrics)
        calls = [call for reward in rewards for call in self._calls(reward, groups, state)]
        self.caller.run(calls, check)
        for group in groups:
            group.scores = {reward.name: [math.nan] * len(group.completions) for reward in rewards}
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
        return calls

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
                result = "Its completion is left out"
            elif self.weights.get(call.reward.name):
                result = "Its completion ranks last in its group"
            else:
                result = "It has no score"
            warnings.warn(f"{visible(str(call.failure), 1000)} {result}, as for all in failed_rewards.", stacklevel=1)

    def _calls(self, reward: RewardFunction, groups: list[Group], state: TrainerState) -> Iterator[Call]:
        entries: list[Entry] = []
        samples: list[dict[str, Any]] = []
        for group in groups:
            row = group.prompt.row
            columns = ({"prefill": group.prompt.prefill} if "prefill" in reward.named else {}) | dict(row.columns)
            columns |= {k: load() for k, load in row.image_columns.items() if k in columns and reward.wants(k)}
            for index, completion in enumerate(group.completions):
                if completion.error is not None:
                    continue
                # An environment of TRL's kind may begin each episode in its own way.
                has_own_start = completion.environment is not None and completion.branches
                begun = completion.branches[0].prompt.row if has_own_start else row
                own: dict[str, Any] = {"prompt": begun.prompt, "completion_ids": completion.ids}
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
        return (Call(reward, some, arguments | {"trainer_state": state}) for some, arguments in parts)
