"""The model in training, with the paths chosen for it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.errors import UnsupportedModelError
from lightning_grpo.log import log
from lightning_grpo.model import anatomy
from lightning_grpo.model.dtypes import Precision, Uncast, settle_dtypes
from lightning_grpo.model.head import FusedHead, Head
from lightning_grpo.model.network import Network
from lightning_grpo.ops import varlen_attention
from lightning_grpo.ops.compiling import fuses_layers
from lightning_grpo.ops.tiles import TokenScores
from lightning_grpo.policy import checks
from lightning_grpo.policy.fallbacks import Fallbacks, first_that_passes, require_everywhere, voting
from lightning_grpo.policy.fusion_check import checked_layers, checked_parts
from lightning_grpo.policy.kernel_checks import check_compiled_head, check_half_attention, check_varlen
from lightning_grpo.policy.layouts import Layout, PaddedLayout, SharedLayout, split_into_micro_batches
from lightning_grpo.policy.routing_check import checked_routing
from lightning_grpo.records import MicroBatch, Prompt, Sample
from lightning_grpo.settings import Paths, Sizes

T = TypeVar("T")


class Policy(Uncast):
    """One whole copy of the model, as on a single device or under DDP. `ShardedPolicy` is the FSDP2 form."""

    sharded = False
    is_whole = True  # a forward pass needs no other rank
    shard_ranks = Ranks()  # those that share these weights, and so run every pass together

    def __init__(self, model: Any, sizes: Sizes, paths: Paths, precision: Precision, router_loss: bool) -> None:
        super().__init__()
        self.model = anatomy.uncompiled(model)
        self.network = Network(model, sizes, precision.autocast, router_loss)
        self.paths = paths
        self.layout: Layout = PaddedLayout()
        self.chosen: dict[str, str] = {}  # the head, the layout and any fused layers, each with why not a faster one
        self.reads_token_index = False  # it counts a token's place from the pack's start, whatever its position id
        self._checked_length = 128
        self._checked_images = False
        self._checked_slices = False
        self._checked_parts = False
        self._checked_filter = False

    def forward(self, work: Callable[[], T]) -> T:
        """All work on the weights goes through here, where FSDP2 gathers those that no layer owns."""
        return work()

    def use_precision(self, precision: Precision) -> None:
        """For a later Trainer."""
        if not self.sharded:
            settle_dtypes(self.model, precision)
        if self.network.gathered_dtype in (None, precision.autocast):
            self.network.use_precision(precision.autocast, self.network.gathered_dtype)
        else:
            log.warning("This module was sharded to compute in %s, and keeps to that.", self.network.autocast)

    def use_paths(self, paths: Paths, router_loss: bool) -> None:
        """For a later Trainer."""
        self.paths = paths
        self.network.router_loss = router_loss

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def choose_paths(self, ranks: Ranks, float32_head: bool) -> None:
        self.network.use_routing(None)
        self._checked_filter = False
        with voting(ranks):
            self.probe(partial(self._choose, self.network, float32_head))
        self.network.use_fusion(None)
        self.chosen.pop("layers", None)

    def choose_routing(self, ranks: Ranks) -> None:
        """After `choose_paths` and before `choose_fusion`, for a run with `replay_routing`."""
        fallbacks: Fallbacks = [("replayable", partial(checked_routing, self.network)), ("refused", lambda: None)]

        def choose() -> str:
            routing, how = first_that_passes("replay_routing", "auto", fallbacks)
            self.network.use_routing(routing)
            return how

        with voting(ranks):
            how = self.probe(choose)
        if self.network.routing is None:
            raise UnsupportedModelError(f"With replay_routing, this model is {how}. Set replay_routing=False.")

    def run_beside_threads(self) -> None:
        """After `choose_paths`, for a run whose rewards compute during the update, and so share torch's switches."""
        if isinstance(self.network.head, FusedHead):
            self.network.use_head(replace(self.network.head, may_switch_precision=False))

    def choose_fusion(self, ranks: Ranks) -> None:
        """After `choose_paths`, for a run that trains."""
        network = self.network
        if not fuses_layers(network.device, self.paths.compile_layers):
            return
        if ranks.rank == 0:
            log.info("Compiling the layers, in a minute or two. To skip that, set paths.compile_layers=False.")
        fallbacks: Fallbacks[object] = [
            ("fused", lambda: network.use_fusion(checked_layers(network, self.layout))),
            ("partly fused", partial(self._fuse_parts, network)),
            ("plain", lambda: network.use_fusion(None)),
        ]
        with voting(ranks):
            _, self.chosen["layers"] = self.probe(partial(first_that_passes, "paths.compile_layers", "auto", fallbacks))
        self._checked_parts = False
        self._check_sizes()

    def _fuse_parts(self, network: Network) -> bool:
        network.use_fusion(network.fused_layers, checked_parts(network, self.layout))
        return True

    def _choose(self, network: Network, float32_head: bool) -> None:
        network.use_head(Head())
        checks.check_attention(network)
        checks.check_finite(network)
        checks.check_causal(network)
        head, self.chosen["head"] = checks.choose_head(network, self.paths, float32_head)
        network.use_head(head)
        checks.check_router_loss(network)
        self.layout, self.chosen["layout"] = first_that_passes("paths.layout", self.paths.layout, self._layouts())

    def _layouts(self) -> Fallbacks:
        def shared() -> Layout:
            checks.check_shared_layout(self.network)
            self._check_places(0)
            check_half_attention(self.network)
            prefixes = self._holds(checks.check_prefixes, "across prompts", "within groups", "Prefixes are shared")
            varlen = self.network.device.type in varlen_attention.VARLEN_DEVICES and self._holds(
                check_varlen, "in one call", "by completion", "The update attends"
            )
            return SharedLayout(prefixes=prefixes, varlen=varlen)

        cached = partial(checks.cached_layout, self.network, in_step=self.sharded)
        return [("shared", shared), ("cached", cached), ("padded", PaddedLayout)]

    def _holds(self, check: Callable[[Network], bool], fast: str, slow: str, subject: str) -> bool:
        fallbacks: Fallbacks[bool] = [(fast, partial(check, self.network)), (slow, lambda: False)]
        holds, how = first_that_passes(subject, "auto", fallbacks)
        if not holds:
            log.warning("%s %s.", subject, how)
        return holds

    def _check_places(self, length: int) -> None:
        self.reads_token_index = not checks.place_is_irrelevant(self.network, length)
        require_everywhere(not self.reads_token_index, "a token's log-prob depends on its place in the pack")

    def check_packs(self, samples: list[Sample]) -> None:
        """Some models read a token's index only in long packs. A lone sequence has no offset to go wrong."""
        packs = [batch for batch in self.micro_batches(samples) if sum(map(len, batch)) > 1]
        length = self.shard_ranks.most(max(map(self.layout.tokens, packs), default=0))
        if isinstance(self.layout, SharedLayout) and length > self._checked_length:
            with voting(self.shard_ranks):
                try:
                    self.probe(partial(self._check_places, length * 5 // 4))
                    self._checked_length = length * 5 // 4
                except UnsupportedModelError as error:
                    choose = partial(first_that_passes, "paths.layout", "auto", self._layouts()[1:])
                    self.layout, self.chosen["layout"] = self.probe(choose)
                    log.warning("In packs of %d tokens %s, so the layout is now %s.", length, error, self.layout.name)
                    self.network.use_fusion(None, self.network.fused_parts)
        self._check_sizes()

    def _check_sizes(self) -> None:
        """Checks the paths that the sizes in force need. It compiles nothing for sizes that are only measured."""
        network = self.network
        self.check_slices(network.sizes)
        if network.slices_mlps and network.fused_layers is not None and not self._checked_parts:
            subject = "With MLPs in slices, layers are"
            with voting(self.shard_ranks):
                self.probe(partial(self._holds, self._fuse_parts, "partly fused", "plain", subject))
            self._checked_parts = True

    def check_slices(self, sizes: Sizes) -> None:
        """Once, when sizes first ask for MLPs in slices."""
        if sizes.mlp_slice_tokens and not self._checked_slices:
            holds = partial(self._holds, checks.check_mlp_slices, "sliced", "whole", "MLPs run")
            with voting(self.shard_ranks):
                if not self.probe(holds):
                    self.network.keep_mlps_whole()
            self._checked_slices = True

    def check_filtered_head(self) -> None:
        """Once, before the first filtered log-probs, which take other compiled code. It needs no other rank."""
        head = self.network.head
        if isinstance(head, FusedHead) and head.compile and not self._checked_filter:
            check = partial(check_compiled_head, head=head, filtered=True)
            if not self._holds(check, "compiled", "plain", "Under a filter, the head's tile is"):
                self.network.use_head(replace(head, compile=False))
        self._checked_filter = True

    def must_check_images(self, prompts: list[Prompt]) -> bool:
        return not self._checked_images and any(prompt.images is not None for prompt in prompts)

    def check_images(self, prompts: list[Prompt]) -> None:
        """Needs `inference()` around it."""
        if self.must_check_images(prompts):
            shown = [prompt for prompt in prompts if prompt.images is not None]
            checks.check_images(self.network, self.layout, min(shown, key=lambda prompt: len(prompt.ids)))
            self._checked_images = True

    def micro_batches(self, samples: list[Sample]) -> list[MicroBatch]:
        network = self.network
        return split_into_micro_batches(samples, self.layout, network.sizes.micro_batch_tokens, network.rope.band)

    def inference(self, work: Callable[[], T]) -> T:
        """Runs any number of forward passes without gradients. All ranks must call it."""
        with torch.inference_mode(False), torch.no_grad():
            return work()

    def generation(self, work: Callable[[], T]) -> T:
        """As `inference`, for a rollout."""
        return self.inference(work)

    def probe(self, work: Callable[[], T]) -> T:
        """Runs made-up work that is the same on all ranks, which must all call it."""
        return self(work)

    def evaluate(self, samples: list[Sample], temperature: float, entropy: bool = False) -> dict[Sample, TokenScores]:
        """Needs `inference()` around it."""
        results: dict[Sample, TokenScores] = {}
        with self.network.running(self.layout.attention, fuse=True):
            for batch in self.micro_batches(samples):
                scores = self.layout.run(self.network, batch).logprobs(self.network, batch, temperature, entropy)
                members = [sample for run in batch for sample in run]
                counts = [len(sample.targets) for sample in members]
                results.update(zip(members, scores.split(counts), strict=True))
        return results

    def accumulate(self, batches: list[MicroBatch], loss_of: Callable[[MicroBatch], Tensor]) -> None:
        """Adds the gradient of each micro-batch's loss to the weights'. All ranks must call it."""
        network = self.network
        network.vision.drop_gradients()
        last_use = {batch[0][0].prompt: batch for batch in batches}
        with torch.enable_grad(), network.running(self.layout.attention, fuse=True), self._in_step(len(batches)):
            for batch in batches:
                self._backward(partial(loss_of, batch))
                if last_use[batch[0][0].prompt] is batch:
                    network.vision.backward(batch[0][0].prompt)

    def _in_step(self, passes: int) -> AbstractContextManager[None]:
        return nullcontext()

    def _backward(self, work: Callable[[], Tensor]) -> None:
        loss = self(work)
        if loss.requires_grad:  # not so for a text prompt when only the tower is trained
            with torch.autocast(loss.device.type, enabled=False):
                loss.backward()

    def sync_loss(self) -> Tensor:
        """A zero whose backward pass makes DDP reduce, once, and gives zeros to any weight that went unused."""
        return torch.stack([parameter.flatten()[:0].sum() for parameter in self.trainable().values()]).sum()
