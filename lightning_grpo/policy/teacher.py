"""The frozen models that score the policy's tokens, through its layouts and head: the reference and the teacher."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

from torch import Tensor, nn
from transformers import AutoTokenizer

from lightning_grpo.distributed import local
from lightning_grpo.errors import DataError, SettingError, require
from lightning_grpo.model import anatomy
from lightning_grpo.model.dtypes import Uncast
from lightning_grpo.model.loading import ModelSource, elsewhere, hub_options
from lightning_grpo.policy.policy import Policy
from lightning_grpo.records import Prompt, Sample
from lightning_grpo.settings import Sizes

_GIVE_TOKENIZER = "give its tokenizer as teacher_processor"


class Reference(Uncast):
    """The trainable weights as training began. Frozen weights are never copied."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        # Frozen parameters, not buffers, which DDP would broadcast before every step.
        self.weights = nn.ParameterDict(
            {name.replace(".", "/"): nn.Parameter(p.detach().clone(), False) for name, p in policy.trainable().items()}
        )

    def _pairs(self, policy: Policy) -> Iterator[tuple[Tensor, Tensor]]:
        for name, parameter in policy.trainable().items():
            yield local(parameter.detach()), local(self.weights[name.replace(".", "/")].detach())

    def _exchange(self, policy: Policy) -> None:
        pairs = list(self._pairs(policy))
        # One allocation ahead of all copies: running out of memory cannot leave the weights half exchanged.
        spare = pairs[0][0].new_empty(max(live.numel() for live, _ in pairs))
        for live, kept in pairs:
            held = spare[: live.numel()].view_as(live).copy_(live)
            live.copy_(kept)
            kept.copy_(held)
        policy.network.vision.weights_changed()

    @contextmanager
    def in_place_of(self, policy: Policy) -> Iterator[None]:
        self._exchange(policy)
        try:
            yield
        finally:
            self._exchange(policy)

    def follow(self, policy: Policy, share: float) -> None:
        """Moves this share of the way to the policy."""
        for live, kept in self._pairs(policy):
            kept.lerp_(live, share)


def _tokenizer(teacher: ModelSource) -> Any:
    """The one that the user gave, or else that of the teacher's files. None for a model that has no files."""
    if teacher.processor is None:
        name = teacher.name or anatomy.transformer_of(teacher.model).name_or_path
        options = hub_options(teacher.options)
    elif isinstance(teacher.processor, str | PathLike):
        name = str(teacher.processor)
        options = elsewhere(hub_options(teacher.options))
    else:
        return anatomy.tokenizer_of(teacher.processor)
    try:
        return AutoTokenizer.from_pretrained(name, **{"trust_remote_code": False} | options) if name else None
    except (OSError, ValueError, ImportError) as error:
        raise SettingError(
            f"The teacher's token ids cannot be checked, as no tokenizer loads from {name}. Correct that name, or "
            f"{_GIVE_TOKENIZER}. The cause: {error}"
        ) from error


def check_same_ids(teacher: ModelSource, model: Any, processor: Any) -> None:
    """The teacher may know more tokens than the policy's `model`. A padding token that the user added is never read."""
    if (own := _tokenizer(teacher)) is None:
        # Two models that were both made in the user's code have no tokenizer but the one given for them.
        has_files = bool(anatomy.transformer_of(model).name_or_path)
        require(not has_files, f"The teacher does not say where it came from. To check its ids, {_GIVE_TOKENIZER}.")
        return
    tokenizer = anatomy.tokenizer_of(processor)
    theirs: Mapping[str, int] = own.get_vocab()
    # The user may have given a loaded teacher rows for the tokens that they added to the policy's tokenizer.
    rows = 0 if teacher.name is not None else anatomy.vocabulary_of(anatomy.transformer_of(teacher.model))
    spare = set(tokenizer.added_tokens_decoder).intersection(range(max(theirs.values(), default=-1) + 1, rows))
    for token, number in sorted(tokenizer.get_vocab().items(), key=lambda item: item[1]):
        added = token not in theirs and (token == tokenizer.pad_token or number in spare)
        require(
            theirs.get(token) == number or added,
            f"The teacher {own.name_or_path} has other token ids: {token!r} is {theirs.get(token, 'unknown')} there, "
            f"and {number} in the policy's tokenizer. Choose a teacher with the same tokenizer. If its files lack "
            f"their own, {_GIVE_TOKENIZER}.",
        )


def adopt_end_tokens(policy: Policy, teacher: Policy, source: ModelSource) -> None:
    """The policy learns to end as the teacher does, so its generation config must stop there too."""
    base = policy.network.base
    tokenizer = _tokenizer(source)
    theirs = [*anatomy.end_ids(teacher.network.base), None if tokenizer is None else tokenizer.eos_token_id]
    known = range(anatomy.vocabulary_of(base))
    base.generation_config = anatomy.generation_config_of(base, [token for token in theirs if token in known])


@dataclass
class Teacher:
    """No module holds it, so it is in no checkpoint, and DDP and the optimizer never see it."""

    frozen: Policy
    shrink: int = 1  # its passes have this many times fewer tokens than the policy's
    add_hint: Callable[[Prompt, int], Prompt] | None = None  # takes a prompt, and the tokens that are to follow it

    @property
    def own_model(self) -> Policy | None:
        """The model that it holds beside the policy, which needs checks, memory and a device of its own."""
        return self.frozen

    def in_place(self) -> AbstractContextManager[None]:
        """Around its passes."""
        return nullcontext()

    def as_shown(self, samples: list[Sample]) -> list[Sample]:
        """The same tokens, after the prompts that the teacher reads. Samples that shared a prompt still do."""
        longest: dict[Prompt, int] = {}
        for sample in samples:
            longest[sample.prompt] = max(len(sample.ids), longest.get(sample.prompt, 0))
        shown = {prompt: self.prompt_for(prompt, new_tokens) for prompt, new_tokens in longest.items()}
        return [Sample(shown[sample.prompt], sample.ids, sample.targets) for sample in samples]

    def prompt_for(self, prompt: Prompt, new_tokens: int) -> Prompt:
        return prompt if self.add_hint is None else self.add_hint(prompt, new_tokens)

    def unknown_ids(self, policy: Policy) -> range:
        """Where the policy's vocabulary is padded further than the teacher's. These are never sampled."""
        return range(anatomy.vocabulary_of(self.frozen.network.base), anatomy.vocabulary_of(policy.network.base))

    @property
    def context(self) -> int | None:
        return anatomy.context_length(self.frozen.network.base.config)

    def check_tokens(self, prompt: Prompt, after: list[int]) -> None:
        base = self.frozen.network.base
        where = prompt.row.where
        if prompt.images is not None and not anatomy.tower_of(base):
            raise DataError(f"{where} has images, and the teacher takes only text. Choose one of the policy's family.")
        if (largest := max(prompt.ids + after)) >= anatomy.vocabulary_of(base):
            raise DataError(
                f"On {where} the policy has the token {largest}, which the teacher lacks. Resize its embeddings."
            )

    def check_reads(self, prompt: Prompt, after: list[int], length: int) -> None:
        self.check_tokens(prompt, after)
        if length > (self.context or length):
            raise DataError(
                f"{prompt.row.where} may come to {length} tokens, past the teacher's context of {self.context}. "
                "Lower max_new_tokens."
            )

    def logprobs(self, samples: list[Sample], temperature: float, sizes: Sizes) -> dict[Sample, Tensor]:
        """Needs `frozen.inference()` around it. `sizes` are the policy's."""
        self.use_sizes(sizes)
        for sample in samples:
            self.check_reads(sample.prompt, sample.ids, len(sample.prompt.ids) + len(sample.ids))
        self.frozen.check_images([sample.prompt for sample in samples])
        return {sample: scores.logprobs for sample, scores in self.frozen.evaluate(samples, temperature).items()}

    def use_sizes(self, sizes: Sizes) -> None:
        tokens = max(1, sizes.micro_batch_tokens // self.shrink)
        self.frozen.network.sizes = replace(sizes, micro_batch_tokens=tokens)


class SelfTeacher(Teacher):
    """The policy as training began: for its passes, the first trainable weights take the place of the present ones."""

    def __init__(self, policy: Policy, first_weights: Reference) -> None:
        super().__init__(policy)
        self.first_weights = first_weights

    @property
    def own_model(self) -> None:
        return None

    def in_place(self) -> AbstractContextManager[None]:
        return self.first_weights.in_place_of(self.frozen)

    def use_sizes(self, sizes: Sizes) -> None:
        """It runs in the policy's own network, which has its sizes."""
