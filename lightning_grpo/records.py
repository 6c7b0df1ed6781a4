"""What moves through a step: row → prompt → group of completions → samples to train on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from PIL.Image import Image
from torch import Tensor

Messages = list[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class PromptFormat:
    """How a row becomes token ids. `PromptDataModule` documents the fields."""

    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_prompt_length: int | None = None
    long_prompts: Literal["error", "skip", "truncate"] = "error"


@dataclass(frozen=True, slots=True)
class Row:
    where: str  # "train.jsonl, line 3": how messages name this row
    prompt: str | Messages
    columns: Mapping[str, Any] = field(default_factory=dict)
    images: Sequence[Callable[[], Image]] = ()  # each call opens the picture again
    format: PromptFormat = field(default_factory=PromptFormat)
    serial: tuple[int, int] = (0, 0)  # the pass over the data and the place in it, counted over all ranks


@dataclass(frozen=True, slots=True)
class Pictures:
    """A prompt's images, as the processor sees them."""

    pixels: Callable[[Sequence[int]], dict[str, Tensor]]  # the tower's inputs for the images at these indices
    token_inputs: dict[str, Tensor]  # each [prompt tokens], such as token types
    geometry: dict[str, Tensor]  # grids and sizes of all the images, without the pixels
    unexpanded_ids: list[int]  # one placeholder an image, for engines that expand them


@dataclass(frozen=True, eq=False)
class Prompt:
    row: Row
    ids: list[int]
    pictures: Pictures | None = None


@dataclass(slots=True)
class Completion:
    ids: list[int]  # ends with the stop token where one was sampled
    logprobs: list[float]  # the sampler's, at its temperature; 0 at tokens that it did not sample
    truncated: bool
    loss_mask: list[bool] = field(default_factory=list)  # left empty, every token carries loss
    text: str = ""
    turns: Messages | None = None  # the messages of a multi-turn episode
    environment: Any = None

    def __post_init__(self) -> None:
        self.loss_mask = self.loss_mask or [True] * len(self.ids)


@dataclass(slots=True)
class Group:
    """A prompt's completions. Scoring fills in the rest, one entry a completion; NaN stands for no score."""

    prompt: Prompt
    completions: list[Completion]
    scores: dict[str, list[float]] = field(default_factory=dict)  # by reward, before weights
    rewards: list[float] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)  # columns from a reward's `log_extra`


@dataclass(slots=True, eq=False)
class Sample:
    """A completion to train on. Tensors have one entry for each token with loss."""

    prompt: Prompt
    ids: list[int]
    scored: list[int]  # indices into `ids` of the tokens with loss
    advantage: float = 0.0
    sampler_logprobs: Tensor | None = None
    old_logprobs: Tensor | None = None
    ref_logprobs: Tensor | None = None
    selected: Tensor | None = None  # bool: among the highest-entropy tokens


# One forward pass: runs of samples, each run with one prompt.
MicroBatch = list[list[Sample]]
