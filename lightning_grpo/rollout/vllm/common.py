"""What an engine in this process and a server share: versions, sampling settings and the checks on what comes back."""

from dataclasses import dataclass
from typing import Any

from packaging.version import Version
from peft import PeftModel

from lightning_grpo.errors import DataError, EngineError, require
from lightning_grpo.log import log
from lightning_grpo.records import Completion, Filter, Request
from lightning_grpo.rollout.base import Rollout, RolloutContext, Sampling
from lightning_grpo.rollout.vllm.weights import adapter_travels_alone

OLDEST = (0, 32)
FIRST_UNSUPPORTED = (0, 37)
INSTALL = "pip install 'vllm>=0.32,<0.37'"
_SET_BY_US = ("n", "seed", "max_tokens", "temperature", "top_p", "top_k", "min_p", "stop", "stop_token_ids", "logprobs")
_MAX_STOP_STRINGS = 4  # that a server takes by default
# The likeliest ids that are asked for under top-p or min-p, to count the kept ones. A server gives no more by default.
MAX_LISTED = 20
_LEFT_OUT = -9999.0  # a server's log-prob for an id that its filter has left out
FLOAT32_HEAD = {"head_dtype": "float32"}  # among the overrides of the model's config
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def check_version(version: str, whose: str) -> None:
    if not OLDEST <= Version(version).release[:2] < FIRST_UNSUPPORTED:
        raise EngineError(f"{whose} is version {version}, which is not supported. Run: {INSTALL}")


def lora_room(model: Any) -> int:
    """The smallest `max_lora_rank` that vLLM takes and this adapter fits."""
    config = model.active_peft_config
    rank = max([config.r, *config.rank_pattern.values()])
    return next((room for room in _LORA_RANKS if room >= rank), rank)


@dataclass(frozen=True)
class Output:
    """One completion as vLLM gives it."""

    ids: list[int]
    logprobs: list[float]
    likeliest: list[list[float]]  # for each token, the log-probs of the ids that were listed with it
    finish_reason: str


def listed(rule: Filter) -> int:
    """How many of the likeliest ids vLLM is to list with each token. Top-k alone has a count that is known."""
    if rule.top_p == 1 and not rule.min_p:
        return 0
    return min(rule.top_k or MAX_LISTED, MAX_LISTED)


def kept_counts(output: Output, rule: Filter) -> list[int]:
    """How many ids each token was drawn from. It is 0 where the list ends before the kept ids do."""
    if not rule.is_active:
        return []
    if not (length := listed(rule)):
        return [rule.top_k] * len(output.ids)
    counts = [sum(logprob > _LEFT_OUT for logprob in step) for step in output.likeliest]
    return [count if count < length or length == rule.top_k else 0 for count in counts]


class VLLMBase(Rollout):
    separate_weights = True
    min_p_first = True

    def __init__(self, sampling_kwargs: dict[str, Any] | None, max_gap: float | None) -> None:
        require(max_gap is None or max_gap > 0, f"max_gap={max_gap} must be above 0.")
        self.sampling_kwargs = dict(sampling_kwargs or {})
        self.max_gap = max_gap
        clashes = [name for name in _SET_BY_US if name in self.sampling_kwargs]
        require(not clashes, f"sampling_kwargs must not set {', '.join(clashes)}. Use the module's sampling.")

    def check(self, sampling: Sampling, corrected: bool) -> None:
        require(sampling.temperature <= 2, f"vLLM takes no temperature over 2, and this is {sampling.temperature}.")

    def setup(self, context: RolloutContext) -> None:
        super().setup(context)
        self._adapter_only = adapter_travels_alone(context.policy.model)
        if isinstance(context.policy.model, PeftModel) and not self._adapter_only:
            log.warning("vLLM cannot apply this adapter, so a merged copy of the model travels, which is slower.")

    def check_known(self, setting: str, given: dict[str, Any], known: Any) -> None:
        unknown = sorted(given.keys() - set(known))
        require(not unknown, f"{setting} has {', '.join(unknown)}, which this vLLM does not know. Mend or remove it.")

    def parameters(self, request: Request, sampling: Sampling, max_length: int) -> dict[str, Any]:
        """Arguments of `SamplingParams`. Every one that a checkpoint's generation config could set is given."""
        if len(request.ids) + request.max_new_tokens > max_length:
            raise DataError(
                f"{request.prompt.row.where} needs {len(request.ids) + request.max_new_tokens} tokens, and vLLM's "
                f"max_model_len is {max_length}. Raise that, or set max_prompt_length."
            )
        bias = dict.fromkeys(sorted(self.context.banned_ids), -100.0) | self.sampling_kwargs.get("logit_bias", {})
        room = max(0, _MAX_STOP_STRINGS - len(sampling.stop_strings))
        return {
            "n": len(request.seeds) if sampling.temperature else 1,  # vLLM refuses several greedy ones
            "seed": request.seeds[0] % 2**48,  # sample i uses seed + i
            "max_tokens": request.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p or 1.0,
            "top_k": sampling.top_k or 0,
            "min_p": sampling.min_p or 0.0,
            "repetition_penalty": 1.0,
            "stop": [*sampling.stop_strings, *request.stop[:room]],
            "stop_token_ids": sorted(self.context.stop_ids | set(sampling.stop_token_ids or ())),
            "skip_special_tokens": False,  # or a stop string among them is never seen
            "logprobs": listed(sampling.filter),
            **self.sampling_kwargs,
            "logit_bias": bias or None,
        }

    @staticmethod
    def prompt_ids(request: Request) -> list[int]:
        """vLLM expands each image's placeholder itself."""
        images = request.prompt.images
        return request.ids if images is None else images.unexpanded_ids + request.prefix

    def completions(
        self, request: Request, sampling: Sampling, seen: list[int] | None, outputs: list[Output]
    ) -> list[Completion]:
        """`seen` is the prompt as the engine saw it."""
        if seen is not None and list(seen) != request.ids:
            raise EngineError(
                f"vLLM turned {request.prompt.row.where} into other tokens ({len(seen)}) than the processor did "
                f"({len(request.ids)}). Give it the same image settings, as mm_processor_kwargs."
            )
        completions = []
        for output in outputs * (len(request.seeds) // len(outputs)):
            truncated = output.finish_reason == "length"
            kept = kept_counts(output, sampling.filter)
            completions.append(Completion(list(output.ids), list(output.logprobs), truncated, kept=kept))
        return completions
