"""The hidden-state hook: takes the last hidden states from a forward pass, before the head turns them into logits."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


class HiddenStateHook:
    """Records the head's input, and lets the head itself see next to nothing, so that no logits are computed.

    The model runs its own `forward`, and its output keeps its meaning. So no architecture needs code of its own.

    Args:
        head: The module that maps hidden states to logits.
        tokens_passed_on: How many tokens the head still gets in a recorded pass.
    """

    def __init__(self, head: nn.Module, tokens_passed_on: int) -> None:
        self.head = head
        self.tokens_passed_on = tokens_passed_on
        self._recorded: list[Tensor] | None = None

    def install(self) -> RemovableHandle:
        """Once for a phase. Outside `recording`, the hook does nothing."""
        return self.head.register_forward_pre_hook(self._intercept, prepend=True)

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Around one forward pass. The list then begins with its hidden states, [batch, tokens, size]."""
        self._recorded = []
        try:
            yield self._recorded
        finally:
            self._recorded = None

    def _intercept(self, head: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if self._recorded is None:
            return None
        hidden_states, *others = args
        self._recorded.append(hidden_states)
        return hidden_states.detach()[..., : self.tokens_passed_on, :], *others
