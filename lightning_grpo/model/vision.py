"""Encodes each prompt's images once, in chunks, and gives a trainable tower its exact gradient afterwards."""

from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_grpo.errors import UnsupportedModelError
from lightning_grpo.model.anatomy import tower_parameters
from lightning_grpo.records import Prompt

Features = dict[str, Any]  # the fields of the tower's output that the language model reads


def _join(parts: Sequence[Any]) -> Any:
    """Families return one tensor for all images, or a sequence with one for each."""
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else [item for part in parts for item in part]


class Vision:
    def __init__(self, model: Any) -> None:
        self.model = model
        parameters = tower_parameters(model)
        self.trainable = any(parameter.requires_grad for parameter in parameters)
        self._dtype = next((p.dtype for p in parameters if p.is_floating_point() and p.ndim > 1), torch.float32)
        self._encoded: WeakKeyDictionary[Prompt, list[tuple[list[int], Features]]] = WeakKeyDictionary()
        self._output_type: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Lightning pickles the module to spawn ranks. The encodings stay behind."""
        return Vision, (self.model,)

    def _chunks(self, prompt: Prompt, budget: int | None) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
        """Images that fit the budget together, with their pixels. One that exceeds it goes alone."""
        assert prompt.images is not None
        pixels = prompt.images.pixels
        count = len(prompt.row.images)
        if budget is None or count == 1:
            yield list(range(count)), pixels(range(count))
            return
        chunk: list[int] = []
        first: dict[str, Tensor] = {}
        used = 0
        for index in range(count):
            alone = pixels([index])
            cost = alone["pixel_values"].numel() // 3
            if chunk and used + cost > budget:
                yield chunk, first if len(chunk) == 1 else pixels(chunk)
                chunk = []
            if not chunk:
                used = 0
                first = alone
            chunk.append(index)
            used += cost
        yield chunk, first if len(chunk) == 1 else pixels(chunk)

    def encode(self, pixels: dict[str, Tensor]) -> Features:
        owner = self.model.base_model
        if not hasattr(owner, "get_image_features"):
            raise UnsupportedModelError(
                f"{type(owner).__name__} has no get_image_features, so its images cannot be encoded once for a group. "
                "Train it on text, or choose a family from docs/vision.md."
            )
        device = next(self.model.parameters()).device
        inputs = {k: v.to(device, self._dtype if v.is_floating_point() else v.dtype) for k, v in pixels.items()}
        output = owner.get_image_features(**inputs, return_dict=True)
        self._output_type = type(output)
        fields = {name: getattr(output, name, None) for name in ("pooler_output", "deepstack_features")}
        return {name: value for name, value in fields.items() if value is not None}

    def features(self, prompt: Prompt, max_pixels: int | None, copies: int = 1) -> Any:
        """The tower's output for `copies` of this prompt. With a trainable tower, its gradient is collected."""
        if prompt not in self._encoded:
            with torch.no_grad():
                chunks = [(indices, self.encode(pixels)) for indices, pixels in self._chunks(prompt, max_pixels)]
            self._encoded[prompt] = tree_map_only(Tensor, lambda t: t.detach().requires_grad_(self.trainable), chunks)
        parts = [features for _, features in self._encoded[prompt]] * copies
        joined = {"pooler_output": _join([part["pooler_output"] for part in parts])}
        if "deepstack_features" in parts[0]:
            levels = zip(*(part["deepstack_features"] for part in parts), strict=True)
            joined["deepstack_features"] = [_join(level) for level in levels]
        output = self._output_type()
        for name, value in joined.items():  # some releases add these to a class that has no such field
            output[name] = value
        return output

    def backward(self, prompt: Prompt) -> None:
        """Carries the gradient collected on a prompt's features through the tower, one chunk at a time."""
        if not self.trainable or prompt.images is None:
            return
        for indices, features in self._encoded.pop(prompt):
            again = tree_leaves(self.encode(prompt.images.pixels(indices)))
            pairs = [(new, old.grad) for new, old in zip(again, tree_leaves(features), strict=True)]
            live = [(new, gradient) for new, gradient in pairs if new.requires_grad and gradient is not None]
            if live:
                with torch.autocast(live[0][0].device.type, enabled=False):
                    torch.autograd.backward([new for new, _ in live], [gradient for _, gradient in live])

    def drop_gradients(self) -> None:
        for leaf in tree_leaves([features for chunks in self._encoded.values() for _, features in chunks]):
            leaf.grad = None

    def weights_changed(self) -> None:
        if self.trainable:
            self._encoded.clear()
