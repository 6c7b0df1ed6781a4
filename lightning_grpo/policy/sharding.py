"""The policy under FSDP2. Every layer's forward is a collective, so the ranks must run equally many."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from lightning_grpo.policy import checks
from lightning_grpo.policy.dtypes import is_quantised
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

    def shard(self, mesh: Any, device: torch.device) -> None:
        """Only rank 0 needs real weights, in host memory. A device holds one whole layer at a time."""
        quantised = {parameter for parameter in self.parameters() if is_quantised(parameter)}  # these stay whole
        for unit in (*self.network.layers, self):
            for tensor in (*unit.parameters(), *unit.buffers()):
                if not isinstance(tensor, DTensor) and tensor not in quantised:
                    _receive(tensor, device)
            fully_shard(unit, mesh=mesh, ignored_params=quantised, reshard_after_forward=unit is not self)

    def _hold_root(self, hold: bool) -> None:
        """Keeps the root gathered, and its gradients unreduced, from one backward pass to the next."""
        assert isinstance(self, FSDPModule)
        self.set_requires_gradient_sync(not hold, recurse=False)
        self.set_reshard_after_backward(not hold, recurse=False)

    def reshard(self) -> None:
        for unit in (*self.network.layers, self):
            FSDPModule.reshard(unit)  # type: ignore[arg-type]

    def _most(self, count: int) -> int:
        value = torch.tensor(count, device=self.network.device)
        dist.all_reduce(value, dist.ReduceOp.MAX)
        return int(value)

    def probe(self, work: Callable[[], T]) -> T:
        results: list[T] = []  # FSDP2 would copy a returned value in its search for tensors
        self(lambda: results.append(work()))
        self.reshard()
        return results[0]

    def check_for(self, row_length: int) -> None:
        super().check_for(self._most(row_length))

    def inference(self, work: Callable[[], T]) -> T:
        """A rank announces each forward pass. One that has finished answers with empty passes until all have."""
        network = self.network

        def announce(*_: Any) -> None:
            self._most(1)

        def in_step() -> T:
            with network.base.register_forward_pre_hook(announce):
                result = work()
            with network.running():
                while self._most(0):
                    network.states(torch.tensor([checks.probe_run(network, 2, 1)[0].prompt.ids], device=network.device))
            return result

        return super().inference(lambda: self.probe(in_step))

    @contextmanager
    def _in_step(self, passes: int) -> Iterator[None]:
        # The root's gradients wait for the anchor: ranks without images have none for the tower until then.
        self._hold_root(True)
        missing = self._most(passes) - passes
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
