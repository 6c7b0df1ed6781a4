"""What an engine is given, and what it must return."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lightning_grpo.policy.policy import Policy
from lightning_grpo.ranks import Ranks
from lightning_grpo.records import Completion, Prompt
from lightning_grpo.rollout.sampling import Sampling


@dataclass(frozen=True, slots=True)
class Request:
    """One completion for each seed, going on from the prompt and then `prefix`, the earlier turns of an episode."""

    prompt: Prompt
    seeds: list[int]
    max_new_tokens: int
    prefix: list[int] = field(default_factory=list)

    @property
    def ids(self) -> list[int]:
        return self.prompt.ids + self.prefix


@dataclass(frozen=True)
class RolloutContext:
    policy: Policy
    processor: Any
    stop_ids: frozenset[int]
    banned_ids: frozenset[int]  # image tokens: the model would look for pixels to put there
    ranks: Ranks
    model_kwargs: dict[str, Any]
    max_length: int  # of the longest prompt known, with its completion
    progress: Callable[[int], None]  # takes the number of tokens generated since its last call

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)


class Rollout(ABC):
    """Makes completions. To add an engine, implement `generate`, and `sync` if it keeps weights of its own."""

    # True for an engine with its own copy of the weights: its log-probs are then compared with the trainer's.
    separate_weights = False
    context: RolloutContext

    def check(self, sampling: Sampling, corrected: bool) -> None:  # noqa: B027
        """Refuses what this engine cannot do, before the model loads."""

    def setup(self, context: RolloutContext) -> None:
        """Called on every rank, with the model on its device."""
        self.context = context

    def sync(self) -> None:  # noqa: B027
        """Called on every rank before the first rollout, and before each one that follows a change of the weights."""

    @abstractmethod
    def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        """For each request, a completion for each seed. The text is filled in afterwards."""

    def rest(self) -> None:  # noqa: B027
        """Called when generation is over for this step, to free memory for the update."""

    def observe_gap(self, gap: float) -> None:  # noqa: B027
        """Gets the mean distance between this engine's log-probs and the trainer's, before the optimizer steps."""

    def reserved_bytes(self) -> int:
        """Device memory that the engine will take during the update and has not taken yet."""
        return 0

    def teardown(self) -> None:  # noqa: B027
        """Called when the Trainer is done."""

    def describe(self) -> str:
        return type(self).__name__
