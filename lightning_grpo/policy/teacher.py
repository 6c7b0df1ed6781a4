"""A frozen model that scores the policy's tokens, through the same layouts and head as the policy."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from transformers import AutoTokenizer

from lightning_grpo.errors import DataError, require
from lightning_grpo.model import anatomy
from lightning_grpo.model.loading import ModelSource, hub_options
from lightning_grpo.policy.policy import Policy
from lightning_grpo.records import Prompt, Sample
from lightning_grpo.settings import Sizes


def check_same_ids(teacher: ModelSource, processor: Any) -> None:
    """The teacher may know more tokens. A padding token that the user has added is never read."""
    tokenizer = anatomy.tokenizer_of(processor)
    theirs: Mapping[str, int] = AutoTokenizer.from_pretrained(teacher.name, **hub_options(teacher.options)).get_vocab()
    for token, number in sorted(tokenizer.get_vocab().items(), key=lambda item: item[1]):
        require(
            theirs.get(token) == number or (token == tokenizer.pad_token and token not in theirs),
            f"The teacher {teacher.name} has other token ids: {token!r} is {theirs.get(token, 'unknown')} there, and "
            f"{number} in the policy's tokenizer. Choose a teacher with the same tokenizer.",
        )


@dataclass
class Teacher:
    """No module holds it, so it is in no checkpoint, and DDP and the optimizer never see it."""

    frozen: Policy
    shrink: int = 1  # its passes have this many times fewer tokens than the policy's

    def unknown_ids(self, policy: Policy) -> range:
        """Where the policy's vocabulary is padded further than the teacher's. These are never sampled."""
        return range(anatomy.vocabulary_of(self.frozen.network.base), anatomy.vocabulary_of(policy.network.base))

    def check_reads(self, prompt: Prompt, after: list[int], length: int) -> None:
        base, where = self.frozen.network.base, prompt.row.where
        if prompt.images is not None and not anatomy.tower_of(base):
            raise DataError(f"{where} has images, and the teacher takes only text. Choose one of the policy's family.")
        if (largest := max(prompt.ids + after)) >= anatomy.vocabulary_of(base):
            raise DataError(
                f"On {where} the policy has the token {largest}, which the teacher lacks. Resize its embeddings."
            )
        if length > (context := anatomy.context_length(base.config) or length):
            raise DataError(
                f"{where} may come to {length} tokens, past the teacher's context of {context}. Lower max_new_tokens."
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
        self.frozen.network.resize(replace(sizes, micro_batch_tokens=tokens))
