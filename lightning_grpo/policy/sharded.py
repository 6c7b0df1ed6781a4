"""The policy under FSDP2. Every layer's forward is a collective, so the ranks must run equally many."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.model.dtypes import is_quantised
from lightning_grpo.ops.shadow import shadow
from lightning_grpo.policy import checks
from lightning_grpo.policy.fallbacks import together
from lightning_grpo.policy.policy import Policy

T = TypeVar("T")


def local(tensor: Tensor) -> Tensor:
    """This rank's part."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """The full tensor. For a sharded one, all ranks must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shaped_like(value: Tensor, like: Tensor) -> Tensor:
    """This rank's part of a full tensor, if `like` is sharded and of its shape."""
    if not isinstance(like, DTensor) or value.shape != like.shape:
        return value
    return distribute_tensor(value.to(like.device), like.device_mesh, like.placements, src_data_rank=None)


def _receive(tensor: Tensor, device: torch.device) -> None:
    """Brings rank 0's values to this rank's device, in the same tensor object, so that tied weights stay tied."""
    value = torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.detach().to(device).contiguous()
    dist.broadcast(value, src=0)
    if tensor.is_meta:
        value = value.detach()  # a new handle: the broadcast may still hold the first, which a swap refuses
        is_weight = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(tensor, nn.Parameter(value, tensor.requires_grad) if is_weight else value)
    else:
        tensor.data = value


class ShardedPolicy(Policy):
    """Each layer is a unit. The embeddings, the head and the tower form the root, which is gathered once a phase."""

    sharded = True
    is_whole = False

    def shard(self, mesh: Any, device: torch.device) -> None:
        """Only rank 0 needs real weights, in host memory. A device holds one whole layer at a time."""
        quantised = {parameter for parameter in self.parameters() if is_quantised(parameter)}  # these stay whole
        self._ranks, network = Ranks(dist.get_rank(), dist.get_world_size()), self.network
        # Autocast would narrow the weights anyway. But a CPU's LayerNorm refuses narrow weights beside a wide input.
        layer_norms = any(isinstance(module, nn.LayerNorm) for layer in network.layers for module in layer.modules())
        network.gathered_dtype = None if device.type == "cpu" and layer_norms else network.autocast
        for unit in (*network.layers, self):
            for tensor in (*unit.parameters(), *unit.buffers()):
                if not isinstance(tensor, DTensor) and tensor not in quantised:
                    _receive(tensor, device)
            dtype = None if unit is self else network.gathered_dtype
            policy = MixedPrecisionPolicy(dtype, dtype and torch.float32, cast_forward_inputs=False)
            fully_shard(
                unit, mesh=mesh, ignored_params=quantised, reshard_after_forward=unit is not self, mp_policy=policy
            )

    def gathered_bytes(self) -> int:
        """What all layers take once they are gathered."""
        dtype, weights = self.network.gathered_dtype, (p for layer in self.network.layers for p in layer.parameters())
        return sum(p.numel() * (dtype or p.dtype).itemsize for p in weights if isinstance(p, DTensor))

    def _hold_root(self, hold: bool) -> None:
        """Keeps the root gathered, and its gradients unreduced, from one backward pass to the next."""
        assert isinstance(self, FSDPModule)
        self.set_requires_gradient_sync(not hold, recurse=False)
        self.set_reshard_after_backward(not hold, recurse=False)

    def reshard(self) -> None:
        for unit in (*self.network.layers, self):
            FSDPModule.reshard(unit)  # type: ignore[arg-type]

    def probe(self, work: Callable[[], T]) -> T:
        results: list[T] = []  # FSDP2 would copy a returned value in its search for tensors
        self._hold_root(True)  # the work may go on after a backward pass
        self(lambda: results.append(work()))
        self._hold_root(False)
        self.reshard()
        return results[0]

    def check_for(self, row_length: int) -> None:
        with together(self._ranks):
            super().check_for(self._ranks.most(row_length))

    def generation(self, work: Callable[[], T]) -> T:
        """Where the layers fit, they are gathered once, and each rank then generates at its own pace."""
        return (
            Policy.inference(self, partial(self.gathered, work))
            if self.network.sizes.gather_weights
            else self.inference(work)
        )

    def gathered(self, work: Callable[[], T]) -> T:
        def whole() -> T:
            layers: list[Any] = self.network.layers
            for layer in layers:
                layer.set_reshard_after_forward(False)
                layer.unshard()
            try:
                with shadow(self, is_whole=True):
                    return work()
            finally:
                for layer in layers:
                    layer.set_reshard_after_forward(True)
                self.network.version += 1  # the gathered weights are about to be freed

        return self.probe(whole)

    def inference(self, work: Callable[[], T]) -> T:
        """A rank announces each forward pass. One that has finished answers with empty passes until all have."""
        network = self.network

        def announce(*_: Any) -> None:
            self._ranks.most(1)

        def in_step() -> T:
            with network.base.register_forward_pre_hook(announce):
                result = work()
            with network.running():
                while self._ranks.most(0):
                    network.states(torch.tensor([checks.probe_run(network, 2, 1)[0].prompt.ids], device=network.device))
            return result

        return super().inference(lambda: self.probe(in_step))

    @contextmanager
    def _in_step(self, passes: int) -> Iterator[None]:
        # The root's gradients wait for the anchor: ranks without images have none for the tower until then.
        self._hold_root(True)
        missing = self._ranks.most(passes) - passes
        yield
        filler = [checks.probe_run(self.network, 2, 2)]
        for _ in range(missing):
            self._backward(lambda: self.network.score(filler, 1.0)[0].logprobs.sum() * 0)

    def anchor(self) -> Tensor:
        def empty_sum() -> Tensor:
            own = [p for p in self.trainable().values() if not isinstance(p, DTensor)]  # the root's are gathered here
            return sum(
                (p.flatten()[:0].sum() for p in own), torch.zeros((), device=self.network.device).requires_grad_()
            )

        self._hold_root(False)
        return self(empty_sum)
