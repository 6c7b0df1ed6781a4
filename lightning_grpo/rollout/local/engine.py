"""Generation with the model in training itself."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.errors import require_choice, require_counts
from lightning_grpo.model.probes import probe_run
from lightning_grpo.ops.shadow import shadow
from lightning_grpo.policy.fallbacks import Fallbacks, first_that_holds, together
from lightning_grpo.policy.layouts import SharedLayout
from lightning_grpo.records import Completion, Request
from lightning_grpo.rollout.base import Rollout, RolloutContext
from lightning_grpo.rollout.local import experts, graphs, weights
from lightning_grpo.rollout.local.checks import check_decoder, forced, forced_sampler
from lightning_grpo.rollout.local.decoders import CachedDecoder, Decoder, GenerateDecoder, UncachedDecoder
from lightning_grpo.rollout.local.sampler import Sampler, Sequence
from lightning_grpo.rollout.local.shared import SharedDecoder
from lightning_grpo.rollout.sampling import Sampling


@dataclass(frozen=True)
class _Session:
    """What the calls of one rollout share, beside the decoder's cache and graphs."""

    version: int  # of the weights
    sampler: Sampler
    forwards: dict[nn.Module, Callable[..., Tensor]]


class TransformersRollout(Rollout):
    """Samples from the policy's own weights, so nothing can go stale.

    Args:
        max_batch_size: Completions decoded at once. By default the whole rollout, or as much of it as fits.
        decoder: "shared" (fixed shapes, and one copy of a prompt's keys for its group), "cached" (the model's own
            cache), "generate" or "uncached". "auto" takes the first that gives the log-probs of a plain forward pass.
    """

    decoder: Decoder = UncachedDecoder()
    _session: _Session | None = None

    def __init__(
        self,
        max_batch_size: int | None = None,
        decoder: Literal["auto", "shared", "cached", "generate", "uncached"] = "auto",
    ) -> None:
        require_counts(max_batch_size=max_batch_size)
        require_choice("decoder", decoder, ("auto", "shared", "cached", "generate", "uncached"))
        self.max_batch_size, self.wanted = max_batch_size, decoder

    def setup(self, context: RolloutContext) -> None:
        super().setup(context)
        context.policy.network.resize(context.policy.network.sizes.pinned(generation_batch=self.max_batch_size))
        self._choose(context.ranks)

    def _choose(self, ranks: Ranks) -> None:
        policy, check = self.context.policy, partial(check_decoder, self.context)
        fallbacks: Fallbacks = [
            ("shared", lambda: self._try_capture(check(SharedDecoder()))),
            ("cached", partial(check, CachedDecoder(mix=True))),
            ("cached", partial(check, CachedDecoder(mix=False))),
            ("generate", partial(check, GenerateDecoder())),
            ("uncached", UncachedDecoder),
        ]
        choose = partial(first_that_holds, "rollout.decoder", self.wanted, fallbacks)
        with torch.inference_mode(False), torch.no_grad(), together(ranks):
            self.decoder, self._chosen = policy.probe(choose)
        self._chosen_for = policy.layout

    def _try_capture(self, decoder: Decoder) -> Decoder:
        """Decodes a few tokens as a rollout will, so that the start-up line can say whether that is captured."""
        network = self.context.policy.network
        session = self._new_session(forced_sampler(self.context), new_tokens=0, may_copy=False)
        group = [forced(sample) for sample in probe_run(network, 4, 3, 3)]
        with self._decoding(decoder, session):
            decoder.run(network.sized(generation_batch=2), [group], session.sampler)
        decoder.drop()
        return decoder

    def _new_session(self, sampler: Sampler, new_tokens: int, may_copy: bool) -> _Session:
        policy, network = self.context.policy, self.context.policy.network
        forwards = weights.forwards(network, new_tokens, may_copy) if policy.is_whole else {}
        if policy.is_whole and network.device.type in graphs.RECORDERS:
            forwards |= experts.forwards(network.layers)
        return _Session(network.version, sampler, forwards)

    @contextmanager
    def _decoding(self, decoder: Decoder, session: _Session) -> Iterator[None]:
        policy = self.context.policy
        with ExitStack() as stack:
            for module, forward in session.forwards.items():
                if "forward" not in vars(module):
                    stack.enter_context(shadow(module, forward=forward))
            stack.enter_context(torch.no_grad())
            stack.enter_context(policy.network.running(decoder.attention))
            if isinstance(decoder, SharedDecoder):
                stack.enter_context(shadow(decoder.capture, allowed=policy.is_whole))
            yield

    def sync(self) -> None:
        self.rest()
        policy = self.context.policy
        if isinstance(self._chosen_for, SharedLayout) and policy.layout is not self._chosen_for:
            # A longer pack failed the layout's check. Only under FSDP2 does that happen on all ranks at once.
            self._choose(policy.shard_ranks)

    def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        network, groups = self.context.policy.network, [Sequence.group(request) for request in requests]
        session, self._session = self._session, None  # after a failure, the next try starts afresh
        if session is None or session.version != network.version or session.sampler.sampling != sampling:
            self.decoder.drop()
            del session  # before its copies are made again
            new_tokens = sampling.max_new_tokens if groups else 0
            with torch.no_grad():
                session = self._new_session(Sampler(sampling, self.context), new_tokens, network.sizes.copy_weights)
        with self._decoding(self.decoder, session):
            self.decoder.run(network, [group for group in groups if group], session.sampler)
        self._session = session
        return [[Completion(s.ids, s.logprobs, not s.stopped) for s in group] for group in groups]

    def rest(self) -> bool:
        self._session = None
        self.decoder.drop()
        return False

    def teardown(self) -> None:
        self.rest()

    def describe(self) -> str:
        if not isinstance(self.decoder, SharedDecoder):
            return self._chosen
        policy, why_not = self.context.policy, self.decoder.capture.why_not
        if policy.network.device.type not in graphs.RECORDERS:
            return f"shared (a GPU could not capture it: {why_not})" if why_not else "shared"
        if why_not:
            return f"shared (not captured: {why_not})"
        if not all(experts.groups_on_device(found.down_proj) for found in experts.experts_of(policy.network.layers)):
            return "shared (captured only for a few completions: more need grouped_mm, in bf16 on Hopper or later)"
        return "shared, captured while the weights are gathered" if policy.sharded else "shared, captured"
