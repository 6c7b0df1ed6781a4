"""The model in training, with the paths chosen for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.errors import UnsupportedModelError, require
from lightning_grpo.log import log
from lightning_grpo.model import anatomy
from lightning_grpo.model.dtypes import Precision
from lightning_grpo.model.head import FusedHead, Head
from lightning_grpo.model.network import Network
from lightning_grpo.policy import checks
from lightning_grpo.policy.fallbacks import Ladder, first_that_holds, together
from lightning_grpo.policy.kernel_checks import check_compiled_head
from lightning_grpo.policy.layouts import PaddedLayout, SharedLayout, fill
from lightning_grpo.records import MicroBatch, Prompt, Sample
from lightning_grpo.settings import Paths, Sizes

T = TypeVar("T")


class Policy(nn.Module):
    """One whole copy of the model, as on a single device or under DDP. `ShardedPolicy` is the FSDP2 form."""

    sharded = False
    is_whole = True  # a forward pass needs no other rank

    def __init__(self, model: Any, sizes: Sizes, paths: Paths, precision: Precision) -> None:
        super().__init__()
        self.model = anatomy.uncompiled(model)
        self.network = Network(model, sizes, precision.autocast)
        self.paths = paths
        self.float32_head = False
        self.chosen: dict[str, str] = {}  # for each ladder, the rung and why not a higher one
        self._checked_length = 128
        self._checked_pictures = False
        self._checked_slices = False

    def forward(self, work: Callable[[], T]) -> T:
        """All work on the weights goes through here, where FSDP2 gathers those that no layer owns."""
        return work()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows moves between devices but no casts: bf16-true would round adapters and rotary frequencies."""
        probe = fn(torch.zeros(0, dtype=torch.float32, device=self.network.device))
        return super()._apply(fn if probe.dtype == torch.float32 else lambda x: x.to(probe.device), recurse)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def choose_paths(self, ranks: Ranks | None = None) -> None:
        network, paths = self.network, self.paths
        with together(ranks or Ranks()):
            self.chosen = self.probe(partial(self._choose, network, paths))
        if paths.compile_layers:
            network.compiled = {layer: torch.compile(layer.forward, dynamic=True) for layer in network.layers}

    def _choose(self, network: Network, paths: Paths) -> dict[str, str]:
        network.head = Head()
        checks.check_attention(network)
        checks.check_finite(network)
        checks.check_causal(network)
        hooked = partial(checks.hooked_head, network, compile=paths.compile_head)
        heads: Ladder = [("fused", partial(hooked, True)), ("module", partial(hooked, False)), ("logits", Head)]
        network.head, head = first_that_holds("paths.head", paths.head, heads)
        if self.float32_head and isinstance(network.head, FusedHead):
            network.head.dtype = torch.float32
        if isinstance(network.head, FusedHead) and (
            network.device.type == "cuda" if paths.compile_head is None else paths.compile_head
        ):
            tiles: Ladder = [
                ("compiled", partial(check_compiled_head, network, network.head)),
                ("plain", lambda: False),
            ]
            network.head.compile, tile = first_that_holds("paths.compile_head", "auto", tiles)
            head += "" if network.head.compile else f", with its tile {tile}"
        if network.router_loss:
            with torch.enable_grad(), network.running():
                found = network.score([checks.probe_run(network, 4, 2)], 1.0, layout=PaddedLayout())[1]
            require(isinstance(found, Tensor), "This model returns no router loss. Set router_aux_loss_coef=0.")
        network.layout, layout = first_that_holds("paths.layout", paths.layout, self._layouts())
        return {"head": head, "layout": layout}

    def _layouts(self) -> Ladder:
        cached = partial(checks.cached_layout, self.network, in_step=self.sharded)
        return [("shared", partial(checks.shared_layout, self.network)), ("cached", cached), ("padded", PaddedLayout)]

    def check_for(self, row_length: int) -> None:
        """Checks that wait for their need. Some models read a token's index in the row only in long rows."""
        network = self.network
        if isinstance(network.layout, SharedLayout) and row_length > self._checked_length:
            try:
                self.probe(partial(checks.check_row_length, network, row_length * 5 // 4))
                self._checked_length = row_length * 5 // 4
            except UnsupportedModelError as error:
                choose = partial(first_that_holds, "paths.layout", "auto", self._layouts()[1:])
                network.layout, self.chosen["layout"] = self.probe(choose)
                log.warning("In rows of %d tokens %s, so the layout is now %s.", row_length, error, network.layout.name)
        if network.sizes.mlp_slice_tokens and not self._checked_slices:
            ladder: Ladder = [("sliced", partial(checks.check_mlp_slices, network)), ("whole", lambda: False)]
            holds, why = self.probe(partial(first_that_holds, "memory.mlp_slice_tokens", "auto", ladder))
            self._checked_slices = True
            if not holds:
                network.mlps = []
                log.warning("MLPs run %s.", why)

    def check_pictures(self, prompts: list[Prompt]) -> None:
        """Needs `inference()` around it."""
        shown = [prompt for prompt in prompts if prompt.pictures is not None]
        if shown and not self._checked_pictures:
            checks.check_pictures(self.network, min(shown, key=lambda prompt: len(prompt.ids)))
            self._checked_pictures = True

    def micro_batches(self, samples: list[Sample]) -> list[MicroBatch]:
        network = self.network
        return fill(samples, network.layout, network.sizes.micro_batch_tokens, anatomy.rope_switch(network.base.config))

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

    def evaluate(self, samples: list[Sample], temperature: float, entropy: bool = False) -> dict[Sample, Tensor]:
        """Each sample's log-probs, or its entropies. Needs `inference()` around it."""
        results: dict[Sample, Tensor] = {}
        with self.network.running(self.network.layout.attention):
            for batch in self.micro_batches(samples):
                scores, _ = self.network.score(batch, temperature, entropy)
                members = [sample for run in batch for sample in run]
                values = scores.logprobs if scores.entropy is None else scores.entropy
                results.update(zip(members, values.split([len(sample.scored) for sample in members]), strict=True))
        return results

    def accumulate(self, batches: list[MicroBatch], loss_of: Callable[[MicroBatch], Tensor]) -> None:
        """Adds the gradient of each micro-batch's loss to the weights'. All ranks must call it."""
        network = self.network
        network.vision.drop_gradients()
        last_use = {batch[0][0].prompt: batch for batch in batches}
        with torch.enable_grad(), network.running(network.layout.attention), self._in_step(len(batches)):
            for batch in batches:
                self._backward(partial(loss_of, batch))
                if last_use[batch[0][0].prompt] is batch:
                    network.vision.backward(batch[0][0].prompt)

    @contextmanager
    def _in_step(self, passes: int) -> Iterator[None]:
        yield

    def _backward(self, work: Callable[[], Tensor]) -> None:
        loss = self(work)
        if loss.requires_grad:  # not so for a text prompt when only the tower is trained
            with torch.autocast(loss.device.type, enabled=False):
                loss.backward()

    def anchor(self) -> Tensor:
        """A zero whose backward pass makes DDP reduce, once, and gives zeros to any weight that went unused."""
        return torch.stack([parameter.flatten()[:0].sum() for parameter in self.trainable().values()]).sum()
