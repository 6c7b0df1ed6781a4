"""The reference policy: the trainable weights as training began. Frozen weights are never copied."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from lightning_grpo.distributed.sharding import local
from lightning_grpo.model.dtypes import Uncast
from lightning_grpo.policy.policy import Policy


class Reference(Uncast):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        # Frozen parameters, not buffers, which DDP would broadcast before every step.
        self.weights = nn.ParameterDict(
            {name.replace(".", "/"): nn.Parameter(p.detach().clone(), False) for name, p in policy.trainable().items()}
        )

    def _pairs(self, policy: Policy) -> Iterator[tuple[Tensor, Tensor]]:
        for name, parameter in policy.trainable().items():
            yield local(parameter.detach()), local(self.weights[name.replace(".", "/")].detach())

    def _exchange(self, policy: Policy) -> None:
        pairs = list(self._pairs(policy))
        # One allocation ahead of all copies: running out of memory cannot leave the weights half exchanged.
        spare = pairs[0][0].new_empty(max(live.numel() for live, _ in pairs))
        for live, kept in pairs:
            held = spare[: live.numel()].view_as(live).copy_(live)
            live.copy_(kept)
            kept.copy_(held)
        policy.network.vision.weights_changed()

    @contextmanager
    def in_place_of(self, policy: Policy) -> Iterator[None]:
        self._exchange(policy)
        try:
            yield
        finally:
            self._exchange(policy)

    def follow(self, policy: Policy, share: float) -> None:
        """Moves this share of the way to the policy."""
        for live, kept in self._pairs(policy):
            kept.lerp_(live, share)
