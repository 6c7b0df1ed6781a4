"""Generation with the model in training itself."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch

from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.errors import UnsupportedModelError, require_choice, require_counts
from lightning_grpo.log import log
from lightning_grpo.model.attention import ROUTED
from lightning_grpo.model.network import Network
from lightning_grpo.ops.compiling import fuses_layers
from lightning_grpo.ops.shadow import shadow
from lightning_grpo.policy.fallbacks import Fallbacks, first_that_passes, voting
from lightning_grpo.policy.layouts import SharedLayout
from lightning_grpo.records import Completion, Request
from lightning_grpo.rollout.base import Rollout, RolloutContext
from lightning_grpo.rollout.local import experts, fusion, graphs, kernel_check, weights
from lightning_grpo.rollout.local.cache import Attention
from lightning_grpo.rollout.local.checks import check_decoder
from lightning_grpo.rollout.local.decoders import CachedDecoder, Decoder, GenerateDecoder, UncachedDecoder
from lightning_grpo.rollout.local.sampler import Sampler
from lightning_grpo.rollout.local.sequence import Sequence
from lightning_grpo.rollout.local.shared import SharedDecoder
from lightning_grpo.rollout.local.speedups import EXPERTS, FUSED, KERNEL, WEIGHTS, Forwards, Speedups
from lightning_grpo.rollout.local.stream import PagedStream
from lightning_grpo.rollout.sampling import Sampling
from lightning_grpo.rollout.stream import BatchStream, Stream

SUSPICIOUS_GAP = 1e-3  # nats a token; float32 stays far below it


@dataclass(frozen=True)
class _Session:
    """What the calls of one rollout share, beside the decoder's cache and graphs."""

    version: int  # of the weights
    sampler: Sampler
    forwards: Forwards


class TransformersRollout(Rollout):
    """Samples from the policy's own weights, so nothing can go stale.

    Args:
        max_batch_size: Completions decoded at once. By default the whole rollout.
        decoder: "shared" (a paged cache, in which a group shares its prompt's keys), "cached" (the model's own cache),
            "generate" or "uncached". "auto" takes the first that gives the log-probs of a plain forward pass.
        cache_tokens: The size of the shared decoder's cache. By default what fits. When it is full, completions wait.
        attention: The shared decoder's: "triton" or "plain". "auto" takes the Triton kernel on CUDA.
        compile: Fuse the layers of the shared decoder with torch.compile. None means on CUDA only.
    """

    decoder: Decoder = UncachedDecoder()
    _session: _Session | None = None

    def __init__(
        self,
        max_batch_size: int | None = None,
        decoder: Literal["auto", "shared", "cached", "generate", "uncached"] = "auto",
        cache_tokens: int | None = None,
        attention: Literal["auto", "triton", "plain"] = "auto",
        compile: bool | None = None,
    ) -> None:
        require_counts(max_batch_size=max_batch_size, cache_tokens=cache_tokens)
        require_choice("decoder", decoder, ("auto", "shared", "cached", "generate", "uncached"))
        require_choice("attention", attention, ("auto", "triton", "plain"))
        self.max_batch_size = max_batch_size
        self.wanted = decoder
        self.cache_tokens = cache_tokens
        self.attention = attention
        self.compile = compile

    def pinned_sizes(self) -> dict[str, int]:
        sizes = {"generation_batch": self.max_batch_size, "cache_tokens": self.cache_tokens}
        return {name: size for name, size in sizes.items() if size is not None}

    @property
    def checks_gap(self) -> bool:
        return True

    @property
    def _has_own_generate(self) -> bool:
        """A subclass's must see every request."""
        return type(self).generate is not TransformersRollout.generate

    @property
    def can_pause(self) -> bool:
        return isinstance(self.decoder, SharedDecoder) and not self._has_own_generate

    @property
    def differs_from_trainer(self) -> bool:
        """Half precision rounds by the shape of a pass, and a row that outgrows RoPE's threshold keeps its old keys."""
        network = self.context.policy.network
        return super().differs_from_trainer or network.has_half_precision or bool(network.rope.scalings)

    def setup(self, context: RolloutContext) -> None:
        super().setup(context)
        self._explained_gap = SUSPICIOUS_GAP
        self._unexplained_gap: float | None = None
        self._choose_together(context.ranks)

    def _choose_together(self, ranks: Ranks) -> None:
        def choose() -> None:
            self._choose_decoder(ranks)
            with shadow(self.speedups, fused=None):  # compiling waits until it is known whether weights are copied
                self.speedups.checked_forwards(0, False, self.context.policy.shard_ranks)

        with torch.inference_mode(False), torch.no_grad():
            self.context.policy.probe(choose)
        self._checked = set() if FUSED in self.speedups.active else {(self.context.policy.is_whole, False)}

    def _choose_decoder(self, ranks: Ranks) -> None:
        check = partial(check_decoder, self.context)
        fallbacks: Fallbacks = [
            ("shared", partial(check, SharedDecoder())),
            ("cached", partial(check, CachedDecoder(mix=True))),
            ("cached", partial(check, CachedDecoder(mix=False))),
            ("generate", partial(check, GenerateDecoder())),
            ("uncached", UncachedDecoder),
        ]
        with voting(ranks):
            self.decoder, self._chosen = first_that_passes("rollout.decoder", self.wanted, fallbacks)
        self._chosen_for = self.context.policy.layout
        self.speedups = Speedups(self.context, self.decoder, [WEIGHTS])
        network = self.context.policy.network
        if network.routing is not None and not self.decoder.records_experts:
            raise UnsupportedModelError(
                f"replay_routing needs the shared or the cached decoder, and this run's is {self._chosen}. "
                "Set replay_routing=False."
            )
        if network.device.type in graphs.RECORDERS and any(experts.experts_of(network.layers)):
            self.speedups.active.insert(0, EXPERTS)
        if isinstance(self.decoder, SharedDecoder):
            self._add_kernel(self.decoder, ranks)
            self._add_fusion(self.decoder)

    def _add_kernel(self, decoder: SharedDecoder, ranks: Ranks) -> None:
        network = self.context.policy.network
        by_default = self.attention == "auto" and network.device.type in kernel_check.KERNEL_DEVICES
        if not (by_default or self.attention == "triton"):
            return
        with network.running(ROUTED):
            attention = Attention.of(network)  # in the dtypes that it will run in
        obstacles = ranks.gather(kernel_check.obstacle(attention, decoder.page_size, network.device))
        obstacle = next(filter(None, obstacles), None)
        if obstacle is None:
            self.speedups.active.insert(0, KERNEL)
        elif by_default:
            self.speedups.drop(KERNEL, obstacle)
        else:
            raise UnsupportedModelError(f'The attention kernel cannot run here: {obstacle}. Set attention="auto".')

    def _add_fusion(self, decoder: SharedDecoder) -> None:
        network = self.context.policy.network
        if fuses_layers(network.device, self.compile):
            # A recurrent layer finds its state by its own number, so each would need a graph of its own.
            modules = network.mlps if decoder.layers(network).traits.recurrent else network.layers
            self.speedups.fused = fusion.FusedLayers(modules)
            self.speedups.active.insert(0, FUSED)
            if self.context.ranks.rank == 0:
                log.info("The first rollout compiles the layers, in about a minute. To skip that, set compile=False.")

    def sync(self) -> None:
        self.rest()
        policy = self.context.policy
        if isinstance(self._chosen_for, SharedLayout) and policy.layout is not self._chosen_for:
            # A longer pack failed the layout's check. Only under FSDP2 does that happen on all ranks at once.
            self._choose_together(policy.shard_ranks)

    def observe_gap(self, gap: float) -> None:
        """Half precision, 4-bit weights and mixtures have honest gaps. So a large one only repeats the checks."""
        if math.isfinite(gap) and gap > self._explained_gap:
            self._unexplained_gap = gap

    def _recheck_decoder(self) -> None:
        """On the weights of now: an adapter that began as zero hid any fault in its own path."""
        self._checked = set()
        if isinstance(self.decoder, UncachedDecoder):
            return
        again: Fallbacks = [("again", partial(check_decoder, self.context, self.decoder)), ("none", lambda: None)]
        if first_that_passes("rollout.decoder", "auto", again)[0] is None:
            self._choose_decoder(Ranks())

    def _new_session(self, sampling: Sampling) -> _Session:
        """The first rollout that runs in another way than the start-up's, such as on copied weights, is checked too."""
        policy = self.context.policy
        decoder = self.decoder
        new_tokens = sampling.max_new_tokens
        may_copy = policy.network.sizes.copy_weights
        if (gap := self._unexplained_gap) is not None:
            self._recheck_decoder()
        way = policy.is_whole, may_copy and policy.is_whole and weights.copied_bytes(policy.network, new_tokens) > 0
        if way in self._checked:
            forwards = self.speedups.forwards(new_tokens, may_copy)
        else:
            dropped = len(self.speedups.dropped)
            described = self.describe()
            forwards = self.speedups.checked_forwards(new_tokens, may_copy, Ranks())
            self._checked.add(way)
            if len(self.speedups.dropped) > dropped or self.decoder is not decoder:
                log.warning("Generation failed a check, and is now: %s.", self.describe())
            elif gap is not None:
                self._explained_gap = 2 * gap
            elif self.describe() != described and self.context.ranks.rank == 0:
                log.info("Generation is now: %s.", self.describe())
        self._unexplained_gap = None
        return _Session(policy.network.weights_version, Sampler(sampling, self.context), forwards)

    @contextmanager
    def _decoding(self, sampling: Sampling) -> Iterator[tuple[Network, Sampler]]:
        """Patches the model once, for all the requests of a rollout."""
        policy = self.context.policy
        session = self._session
        self._session = None  # after a failure, the next try starts afresh
        if session is None or session.version != policy.network.weights_version or session.sampler.sampling != sampling:
            self.decoder.drop()
            del session  # before its copies are made again
            with torch.no_grad():
                session = self._new_session(sampling)
        with self.speedups.patched(session.forwards):
            # An engine inside a user's own one has had no chance to pin its sizes.
            yield policy.network.variant(sizes=policy.network.sizes.suggested(**self.pinned_sizes())), session.sampler
        if policy.sharded:  # the gathered weights, which its copies and graphs read, are about to be freed
            self.decoder.drop()
        else:
            self._session = session

    def _run(self, network: Network, sampler: Sampler, requests: list[Request]) -> list[list[Completion]]:
        groups = [Sequence.group(request) for request in requests]
        with torch.no_grad(), network.precision():
            self.decoder.run(network, [group for group in groups if group], sampler)
        return [[sequence.completion() for sequence in group] for group in groups]

    def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        with self._decoding(sampling) as (network, sampler):
            return self._run(network, sampler, requests)

    @contextmanager
    def open_stream(self, sampling: Sampling) -> Iterator[Stream]:
        with ExitStack() as stack:
            if self._has_own_generate:
                yield stack.enter_context(super().open_stream(sampling))
                return
            network, sampler = stack.enter_context(self._decoding(sampling))
            if isinstance(self.decoder, SharedDecoder):
                yield PagedStream(stack.enter_context(self.decoder.batch(network, sampler)))
            else:
                yield BatchStream(partial(self._run, network, sampler), type(self).__name__)

    def rest(self) -> bool:
        self._session = None
        self.decoder.drop()
        return False

    def teardown(self) -> None:
        self.rest()

    def describe(self) -> str:
        speedups = self.speedups
        parts = [self._describe_capture(self.decoder) if isinstance(self.decoder, SharedDecoder) else self._chosen]
        if KERNEL in speedups.active:
            parts.append(f"with {KERNEL}")
        if FUSED in speedups.active and speedups.fused is not None and speedups.fused.seconds:
            parts.append(f"with {FUSED}, compiled in {speedups.fused.seconds:.0f} s")
        return " ".join([", ".join(parts), *(f"(not with {name}: {why})" for name, why in speedups.dropped.items())])

    def _describe_capture(self, decoder: SharedDecoder) -> str:
        policy = self.context.policy
        why_not = decoder.capture.why_not
        if policy.network.device.type not in graphs.RECORDERS:
            return f"shared (a GPU could not capture it: {why_not})" if why_not else "shared"
        mixtures = experts.experts_of(policy.network.layers)
        is_grouped = all(experts.groups_on_device(found.down_proj) for found in mixtures)
        if not is_grouped and decoder.capture.failure is None and None in decoder.capture.obstacles.values():
            return "shared (captured only for a few completions: more need grouped_mm, in bf16 on Hopper or later)"
        if why_not:
            return f"shared (not captured: {why_not})"
        return "shared, captured while the weights are gathered" if policy.sharded else "shared, captured"
