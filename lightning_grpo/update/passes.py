"""Forward passes without gradients, of the policy and of the teacher. Each is repeated if a remedy allows it."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from lightning_grpo.ops.tiles import TokenScores
from lightning_grpo.policy.policy import Policy
from lightning_grpo.policy.teacher import Teacher
from lightning_grpo.records import Sample
from lightning_grpo.recovery import Recovery


@dataclass(frozen=True)
class Passes:
    """Scores samples' tokens. All ranks must call each method."""

    policy: Policy
    recovery: Recovery

    def check_packs(self, samples: list[Sample]) -> None:
        self.recovery.attempt("log-probs", partial(self.policy.check_packs, samples))

    def of_policy(self, samples: list[Sample], temperature: float, entropy: bool = False) -> dict[Sample, TokenScores]:
        work = partial(self.policy.evaluate, samples, temperature, entropy)
        return self.policy.inference(partial(self.recovery.attempt, "log-probs", work))

    def of_teacher(self, teacher: Teacher, samples: list[Sample], temperature: float) -> dict[Sample, Tensor]:
        shown = teacher.as_shown(samples)
        teacher.use_sizes(self.policy.network.sizes)
        self.recovery.attempt("log-probs", partial(teacher.frozen.check_packs, shown))

        def work() -> dict[Sample, Tensor]:
            return teacher.logprobs(shown, temperature, self.policy.network.sizes)  # which a retry may have shrunk

        with teacher.in_place():
            logprobs = teacher.frozen.inference(partial(self.recovery.attempt, "log-probs", work))
        return {sample: logprobs[seen] for sample, seen in zip(samples, shown, strict=True)}
