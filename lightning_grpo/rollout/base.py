"""What an engine is given and what it must return, as a batch or as a stream."""

import math
import numbers
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from lightning_grpo.distributed import Ranks
from lightning_grpo.errors import EngineError, require, require_count, require_counts, require_number
from lightning_grpo.model.anatomy import tokenizer_of
from lightning_grpo.policy.policy import Policy
from lightning_grpo.records import Completion, Filter, Request

Generate = Callable[[list[Request]], list[list[Completion]]]

_FIRST_LINGER = 0.2  # seconds
_LEAST_LINGER = 0.02
MAX_FIRST_MISMATCH = 1.0
MIN_MISMATCH_LIMIT = 0.05


@dataclass(frozen=True)
class Sampling:
    """Only the stop tokens come from the model's own generation config.

    Args:
        num_generations: Completions for each prompt.
        max_new_tokens: The longest completion, tool output included.
        temperature: Also divides the logits in training. 0 is greedy, for validation only.
        top_p: Sample among the likeliest tokens that together have this probability.
        top_k: Sample among this many tokens; 0 or -1 is all.
        min_p: Leave out tokens less likely than this share of the likeliest.
        stop: Strings that end a completion. They stay in it.
        stop_token_ids: Tokens that end one, besides the model's and the tokenizer's.
    """

    num_generations: int = 8
    max_new_tokens: int = 512
    temperature: float = 1.0
    top_p: float | None = 1.0
    top_k: int | None = 0
    min_p: float | None = None
    stop: list[str] | str | None = None
    stop_token_ids: list[int] | None = None

    def __post_init__(self) -> None:
        require_count("num_generations", self.num_generations)
        require_count("max_new_tokens", self.max_new_tokens)
        require_counts(-1, top_k=self.top_k)
        if self.top_k == -1:  # as vLLM and SGLang write it
            object.__setattr__(self, "top_k", 0)
        require_number("temperature", self.temperature, at_least=0)
        require_number("top_p", self.top_p, above=0, at_most=1, optional=True)
        require_number("min_p", self.min_p, at_least=0, at_most=1, optional=True)
        not_text = f"stop={self.stop!r} must be non-empty text, or a list of such."
        require(isinstance(self.stop, Collection | None), not_text)
        require(all(isinstance(stop, str) and stop for stop in self.stop_strings), not_text)
        not_ids = f"stop_token_ids={self.stop_token_ids!r:.80} must be a list of whole numbers of at least 0."
        require(isinstance(self.stop_token_ids, Collection | None), not_ids)
        for token in self.stop_token_ids or ():
            require(isinstance(token, numbers.Integral) and not isinstance(token, bool) and token >= 0, not_ids)

    def check_vocabulary(self, size: int) -> None:
        for token in self.stop_token_ids or ():
            require(token < size, f"stop_token_ids has {token}, but the model's ids end at {size - 1}. Remove it.")

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())

    @property
    def filter(self) -> Filter:
        """Greedy decoding has none."""
        return Filter(self.top_k or 0, self.top_p or 1.0, self.min_p or 0.0) if self.temperature else Filter()


@dataclass(frozen=True, slots=True)
class Arrival:
    request: Request
    index: int  # of the seed that it was drawn with
    completion: Completion


@dataclass(frozen=True, slots=True)
class Usage:
    """How well an engine's batch was used."""

    steps: int = 0  # of decoding, each of which reads all the weights
    places: int = 0  # the rows that those steps had room for
    row_passes: int = 0  # the places that a running completion took
    tokens: int = 0  # that they drew
    tail_seconds: float = 0.0  # in which nothing waited, and under a quarter of the rows still ran

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(sum, zip(astuple(self), astuple(other), strict=True)))


class Stream(ABC):
    usage = Usage()  # so far; an engine that does not count leaves it empty
    ticks = 1  # the passes of one `advance`, where it does not finish all completions
    linger = 0.0  # seconds for which it pays to wait for more requests, before an idle stream advances

    @abstractmethod
    def submit(self, requests: list[Request]) -> None:
        """They start with the next `advance`, beside those that are running."""

    @property
    @abstractmethod
    def busy(self) -> bool:
        """Whether a completion is still to come."""

    @abstractmethod
    def advance(self) -> list[Arrival]:
        """Does some work, and returns the completions that have ended."""

    def unfinished(self) -> list[Arrival]:
        """What has been drawn of the other completions, for a later request's `begun`."""
        return []


class BatchStream(Stream):
    """The stream of an engine that has only `generate`. One `advance` finishes all that was submitted."""

    def __init__(self, generate: Generate, engine_name: str) -> None:
        self.linger = _FIRST_LINGER
        self._generate = generate
        self._engine_name = engine_name
        self._requests: list[Request] = []

    def submit(self, requests: list[Request]) -> None:
        self._requests += requests

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def advance(self) -> list[Arrival]:
        requests = self._requests
        self._requests = []
        start = time.monotonic()
        results = self._generate(requests)
        # A request that comes too late waits for a whole batch, so a tenth of that time is well spent on a fuller one.
        self.linger = max(_LEAST_LINGER, (time.monotonic() - start) / 10)
        fits = [len(result) for result in results] == [len(request.seeds) for request in requests]
        require(fits, f"{self._engine_name} must return a completion a seed, with a log-prob a token.")
        return [
            Arrival(request, index, completion)
            for request, result in zip(requests, results, strict=True)
            for index, completion in enumerate(result)
        ]


@dataclass(frozen=True)
class RolloutContext:
    policy: Policy
    processor: Any
    stop_ids: frozenset[int]
    banned_ids: frozenset[int]  # image tokens: the model would look for pixels to put there
    ranks: Ranks
    model_kwargs: dict[str, Any]
    max_length: int  # of the longest prompt known, with its completion; 0 if none is known
    progress: Callable[[int], None]  # takes the number of tokens generated since its last call
    overlapped: bool = False  # `generate` runs in a thread of its own, while the trainer's weights move
    folder: Path = Path()  # the run's, where an engine may keep files while it lives

    @property
    def tokenizer(self) -> Any:
        return tokenizer_of(self.processor)


class Rollout(ABC):
    """Makes completions. To add an engine, implement `generate`, and `sync` if it keeps weights of its own."""

    # True for an engine with its own copy of the weights: its log-probs are then compared with the trainer's.
    separate_weights = False
    # True if `generate` may run in a thread while the trainer updates. It must then touch nothing of the policy.
    concurrent = False
    min_p_first = False  # True if it applies min-p before top-k and top-p, not after
    max_gap: float | None = None  # between the two, on average; by default from the first that is seen
    context: RolloutContext
    _first_mismatch: float | None = None

    def check(self, sampling: Sampling, corrected: bool) -> None:  # noqa: B027
        """Refuses what this engine cannot do, before the model loads. `corrected`: the loss may use its log-probs."""

    def check_model(self, outline: Callable[[], Any]) -> None:  # noqa: B027
        """Called before a named model loads. `outline` builds its modules, without weights."""

    def setup(self, context: RolloutContext) -> None:
        """Called on every rank, with the model on its device."""
        self.context = context

    def sync(self) -> None:  # noqa: B027
        """Called on every rank before the first rollout, and before each one that follows a change of the weights."""

    def begin(self, rounding_seed: int | None) -> None:  # noqa: B027
        """Called before each rollout. With a seed, the loss corrects for the sampler, so it may round at random."""

    @abstractmethod
    def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        """For each request, a completion for each seed. The text is filled in afterwards."""

    def open_stream(self, sampling: Sampling) -> AbstractContextManager[Stream]:
        """Around one rollout. Override it for an engine that can take requests while it is decoding others."""
        return nullcontext(BatchStream(lambda requests: self.generate(requests, sampling), type(self).__name__))

    def pinned_sizes(self) -> dict[str, int]:
        """The fields of `Sizes` that the user has set on this engine."""
        return {}

    @property
    def checks_gap(self) -> bool:
        """Whether `observe_gap` is to be called."""
        return self.separate_weights

    @property
    def can_pause(self) -> bool:
        """After `setup`: whether its stream gives out unfinished completions, and goes on from them."""
        return False

    @property
    def differs_from_trainer(self) -> bool:
        """After `setup`: whether its log-probs may differ from the trainer's with no lag, so the loss corrects them."""
        return self.separate_weights

    def longest_sequence(self) -> int | None:
        """The tokens that a request and its completion may have, where that is less than the model's context."""
        return None

    def cancel(self) -> None:  # noqa: B027
        """Called from another thread, again and again, when the run ends while a concurrent `generate` goes on."""

    def rest(self) -> bool:
        """Frees memory for the update. Returns whether that dropped the weights, so that a sync must follow."""
        return False

    def observe_gap(self, gap: float) -> None:
        """Gets the mean distance between this engine's log-probs and the trainer's, before the optimizer steps."""
        if not math.isfinite(gap):
            raise EngineError("The engine's log-probs are not finite. Check its weights and its dtype.")
        first = self._first_mismatch
        limit = self.max_gap or (MAX_FIRST_MISMATCH if first is None else max(5 * first, MIN_MISMATCH_LIMIT))
        if gap > limit:
            then = "In a first step, it may hold another model" if first is None else f"At first it was {first:.2g}"
            raise EngineError(
                f"The engine's weights may be stale: its log-probs are {gap:.2g} from the trainer's on average, past "
                f"the limit of {limit:.2g}. {then}. If the gap is honest (bf16, QLoRA, a mixture of experts), raise "
                "the rollout's max_gap."
            )
        self._first_mismatch = gap if first is None else first

    def reserved_bytes(self, phase: str) -> int:
        """Device memory that the engine will take in "generation" or in the "update", and has not taken yet."""
        return 0

    def teardown(self) -> None:  # noqa: B027
        """Called when the Trainer is done, or has failed."""

    @property
    def is_slowed(self) -> bool:
        """After `setup`: whether a faster path has failed its check."""
        return False

    def describe(self) -> str:
        return type(self).__name__
