"""The policy under FSDP2. Every layer's forward is a collective, so the ranks must run equally many."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from lightning_grpo.distributed import Ranks, first_names, receive, tie_like
from lightning_grpo.model.dtypes import is_quantised
from lightning_grpo.model.probes import probe_run
from lightning_grpo.policy.policy import Policy

T = TypeVar("T")


class ShardedPolicy(Policy):
    """Each layer is a unit. The embeddings, the head and the tower form the root, which is gathered once a phase."""

    sharded = True
    is_whole = False

    def shard(self, mesh: Any, device: torch.device) -> None:
        """Only rank 0 needs real weights, in host memory. A device holds one whole layer at a time."""
        self.shard_ranks = Ranks(dist.get_rank(), dist.get_world_size())
        network = self.network
        # Transformers ties a weight that is stored twice only if the values are equal, which rank 0 alone can see.
        tie_like(self.model, self.shard_ranks.gather(first_names(self.model))[0])
        quantised = {parameter for parameter in self.parameters() if is_quantised(parameter)}  # these stay whole
        # Autocast would narrow the weights anyway. But a CPU's LayerNorm refuses narrow weights beside a wide input.
        layer_norms = any(isinstance(module, nn.LayerNorm) for layer in network.layers for module in layer.modules())
        network.gathered_dtype = None if device.type == "cpu" and layer_norms else network.autocast
        for unit in (*network.layers, self):
            for tensor in (*unit.parameters(), *unit.buffers()):
                if not isinstance(tensor, DTensor) and tensor not in quantised:
                    receive(tensor, device)
            dtype = None if unit is self else network.gathered_dtype
            mp = MixedPrecisionPolicy(dtype, dtype and torch.float32, cast_forward_inputs=False)
            fully_shard(unit, mesh=mesh, ignored_params=quantised, reshard_after_forward=unit is not self, mp_policy=mp)

    def gathered_bytes(self) -> int:
        """What all layers take once they are gathered."""
        dtype = self.network.gathered_dtype
        weights = (p for layer in self.network.layers for p in layer.parameters())
        return sum(p.numel() * (dtype or p.dtype).itemsize for p in weights if isinstance(p, DTensor))

    def _hold_root(self, hold: bool) -> None:
        """Keeps the root gathered, and its gradients unreduced, from one backward pass to the next."""
        assert isinstance(self, FSDPModule)
        self.set_requires_gradient_sync(not hold, recurse=False)
        self.set_reshard_after_backward(not hold, recurse=False)

    def probe(self, work: Callable[[], T]) -> T:
        results: list[T] = []  # FSDP2 would copy a returned value in its search for tensors
        self._hold_root(True)  # the work may go on after a backward pass
        self(lambda: results.append(work()))
        self._hold_root(False)
        for unit in (*self.network.layers, self):
            FSDPModule.reshard(unit)  # type: ignore[arg-type]
        return results[0]

    def generation(self, work: Callable[[], T]) -> T:
        """Where the layers fit, they are gathered once, and each rank then generates at its own pace."""

        def whole() -> T:
            with self.gathered(self.network.layers):
                return work()

        if self.network.sizes.gather_weights:
            return Policy.inference(self, partial(self.probe, whole))
        return self.inference(work)

    @contextmanager
    def gathered(self, layers: Sequence[Any]) -> Iterator[None]:
        for layer in layers:
            layer.set_reshard_after_forward(False)
            layer.unshard()
        self.is_whole = True
        try:
            yield
        finally:
            self.is_whole = False
            for layer in layers:
                layer.set_reshard_after_forward(True)
                layer.reshard()

    def inference(self, work: Callable[[], T]) -> T:
        """A rank announces each forward pass. One that has finished answers with empty passes until all have."""
        network = self.network

        def announce(*_: Any) -> None:
            self.shard_ranks.most(1)

        def in_step() -> T:
            with network.base.register_forward_pre_hook(announce):
                result = work()
            with network.running():
                while self.shard_ranks.most(0):
                    network.states(torch.tensor([probe_run(network, 2, 1)[0].prompt.ids], device=network.device))
            return result

        return super().inference(lambda: self.probe(in_step))

    @contextmanager
    def _in_step(self, passes: int) -> Iterator[None]:
        # The root's gradients wait for `sync_loss`: ranks without images have none for the tower until then.
        self._hold_root(True)
        missing = self.shard_ranks.most(passes) - passes
        yield
        filler = [probe_run(self.network, 2, 2)]
        for _ in range(missing):
            self._backward(lambda: self.layout.logprobs(self.network, filler).sum() * 0)

    def sync_loss(self) -> Tensor:
        def empty_sum() -> Tensor:
            own = [p for p in self.trainable().values() if not isinstance(p, DTensor)]  # the root's are gathered here
            zero = torch.zeros((), device=self.network.device, requires_grad=True)
            return sum((p.flatten()[:0].sum() for p in own), zero)

        self._hold_root(False)
        return self(empty_sum)
