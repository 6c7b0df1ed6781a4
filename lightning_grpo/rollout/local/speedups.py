"""What makes decoding faster than the model's own layers, and the check that keeps each part or drops it."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.errors import REFUSALS
from lightning_grpo.model.dtypes import HALF, is_quantised
from lightning_grpo.model.probes import probe_run
from lightning_grpo.ops.shadow import shadow
from lightning_grpo.policy.checks import plain_logprobs
from lightning_grpo.policy.fallbacks import ROUNDING_MARGIN, TOLERANCE, reason_to_step_aside
from lightning_grpo.policy.layouts import PaddedLayout
from lightning_grpo.rollout.base import RolloutContext
from lightning_grpo.rollout.local import experts, weights
from lightning_grpo.rollout.local.checks import forced, forced_sampler
from lightning_grpo.rollout.local.decoders import Decoder
from lightning_grpo.rollout.local.fusion import FusedLayers
from lightning_grpo.rollout.local.shared import SharedDecoder

FUSED = "fused layers"
KERNEL = "the attention kernel"
EXPERTS = "the experts' kernels"
WEIGHTS = "prepared weights"

Forwards = dict[nn.Module, Callable[..., Tensor]]


@dataclass
class Speedups:
    context: RolloutContext
    decoder: Decoder
    active: list[str]  # the likeliest to be at fault first
    fused: FusedLayers | None = None
    dropped: dict[str, str] = field(default_factory=dict)  # each with why

    def drop(self, name: str, reason: str) -> None:
        self.active = [other for other in self.active if other != name]
        self.dropped[name] = reason

    def forwards(self, new_tokens: int, may_copy: bool, names: list[str] | None = None) -> Forwards:
        """In place of the modules' own, for one rollout. They hold the weights as they are now."""
        names = self.active if names is None else names
        policy = self.context.policy
        found = Forwards()
        if policy.is_whole and WEIGHTS in names:
            found |= weights.forwards(policy.network, new_tokens, may_copy, onednn=FUSED not in names)
        if policy.is_whole and EXPERTS in names:
            found |= experts.forwards(policy.network.layers)
        return found

    @contextmanager
    def patched(self, forwards: Forwards, names: list[str] | None = None) -> Iterator[None]:
        """The changes to the model and the decoder for one rollout."""
        names = self.active if names is None else names
        policy = self.context.policy
        decoder = self.decoder
        with ExitStack() as stack:
            for module, forward in forwards.items():
                if "forward" not in vars(module):
                    stack.enter_context(shadow(module, forward=forward))
            stack.enter_context(policy.network.patched(decoder.attention, training=False))
            if isinstance(decoder, SharedDecoder):
                fused = self.fused if FUSED in names else None
                stack.enter_context(shadow(decoder, kernel=KERNEL in names, fused=fused))
                stack.enter_context(shadow(decoder.capture, allowed=policy.is_whole))
            yield

    def checked_forwards(self, new_tokens: int, may_copy: bool, ranks: Ranks) -> Forwards:
        """Decodes known tokens as a rollout will, and drops what makes their log-probs wrong.

        `ranks` are those that must run the same passes.
        """
        probe = _Probe(self, ranks)
        forwards = self.forwards(new_tokens, may_copy)
        error, fault = probe.error(forwards, self.active)
        if error > probe.limit:  # a model that rounds this much with no speed-up at all is not at fault
            probe.limit = max(probe.limit, ROUNDING_MARGIN * probe.error({}, [])[0])
        if not error <= probe.limit or math.isinf(error):
            del forwards
            for name in self._culprits(probe, new_tokens, may_copy):
                self.drop(name, fault)
            forwards = self.forwards(new_tokens, may_copy)
        if FUSED in self.active and self.fused is not None and self.fused.failure is not None:
            self.drop(FUSED, self.fused.failure)
        return forwards

    def _culprits(self, probe: "_Probe", new_tokens: int, may_copy: bool) -> list[str]:
        """One, if the others are right without it, or else all."""
        for suspect in self.active:
            others = [name for name in self.active if name != suspect]
            error, _ = probe.error(self.forwards(new_tokens, may_copy, others), others)
            if math.isfinite(error) and error <= probe.limit:
                return [suspect]
        return list(self.active)


class _Probe:
    """Several short prompts, since in half precision a mixture may honestly route one of them to other experts."""

    def __init__(self, speedups: Speedups, ranks: Ranks) -> None:
        self.speedups = speedups
        self.ranks = ranks
        self.network = network = speedups.context.policy.network
        self.widths = (16, 2) if EXPERTS in speedups.active else (16,)  # a few rows take another kernel
        self.runs = [probe_run(network, 3 + seed, 4, *[3] * (seed == 0), seed=seed) for seed in range(5)]
        self.exact = plain_logprobs(network, self.runs).cpu()
        narrow_weights = any(weight.dtype in HALF or is_quantised(weight) for weight in network.base.parameters())
        self.is_narrow = network.autocast is not None or narrow_weights
        limit = TOLERANCE * float(self.exact.abs().mean())
        if self.is_narrow:
            with torch.no_grad(), network.running():
                limit += ROUNDING_MARGIN * self._distance(PaddedLayout().logprobs(network, self.runs).cpu())
        self.limit = max(ranks.gather(limit))

    def _distance(self, logprobs: Tensor) -> float:
        """A prompt's first token comes from its prefill, so the median is of the others."""
        errors = (logprobs - self.exact).abs()
        if not self.is_narrow:
            return float(errors.mean())
        by_sample = errors.split([len(sample.ids) for run in self.runs for sample in run])
        return float(torch.cat([own[1:] for own in by_sample]).median())

    def error(self, forwards: Forwards, names: list[str]) -> tuple[float, str]:
        """The distance from exact log-probs, and the words for it."""
        try:
            distance = max(self._distance(self._decoded(forwards, names, rows)) for rows in self.widths)
        except (*REFUSALS, FloatingPointError) as failure:
            if not names:
                raise
            outcome = math.inf, reason_to_step_aside(failure, "decoding")
        else:
            outcome = distance, f"the log-probs were {distance:.2g} from those of a plain forward pass"
        return max(self.ranks.gather(outcome))

    def _decoded(self, forwards: Forwards, names: list[str], rows: int) -> Tensor:
        speedups = self.speedups
        groups = [[forced(sample) for sample in run] for run in self.runs]
        network = self.network.sized(generation_batch=rows, cache_tokens=None)
        try:
            with speedups.patched(forwards, names), torch.no_grad(), network.precision():
                speedups.decoder.run(network, groups, forced_sampler(speedups.context))
        finally:
            speedups.decoder.drop()
        return torch.tensor([value for group in groups for one in group for value in one.logprobs]).float()
