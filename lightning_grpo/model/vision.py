"""Encodes each prompt's images once, in chunks, and gives a trainable tower its exact gradient afterwards."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_grpo.errors import UnsupportedModelError
from lightning_grpo.model.anatomy import tower_parameters
from lightning_grpo.ops.agreement import is_close, tolerance_of
from lightning_grpo.records import Prompt

Features = dict[str, Any]  # the fields of the tower's output that the language model reads
BATCH_PIXELS = 1 << 22  # of several prompts in one call, where nothing else limits that


def _join(parts: Sequence[Any]) -> Any:
    """Families return one tensor for all images, or a sequence with one for each."""
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else [item for part in parts for item in part]


def _count(pixels: dict[str, Tensor]) -> int:
    return pixels["pixel_values"].numel() // 3


def _split(value: Any, images: list[int], tokens: list[int]) -> list[Any] | None:
    """Undoes `_join` for prompts with so many images and image tokens. None where it cannot be told how."""
    counts = tokens if isinstance(value, Tensor) else images
    if not sum(counts) or any(len(value) * count % sum(counts) for count in counts):
        return None
    ends = [len(value) * end // sum(counts) for end in accumulate(counts, initial=0)]
    return [value[start:stop] for start, stop in pairwise(ends)]


class Vision:
    def __init__(self, model: Any) -> None:
        self.model = model
        parameters = tower_parameters(model)
        self.trainable = any(parameter.requires_grad for parameter in parameters)
        self._dtype = next((p.dtype for p in parameters if p.is_floating_point() and p.ndim > 1), torch.float32)
        self._encoded: WeakKeyDictionary[Prompt, list[tuple[list[int], Features]]] = WeakKeyDictionary()
        self._output_type: Any = None
        self.can_batch: bool | None = None  # known once a batch has been compared with a call for one prompt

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
            cost = _count(alone)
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

    def _encode_together(self, batch: list[tuple[Prompt, dict[str, Tensor]]]) -> list[Features] | None:
        """One call for several prompts. None if this tower's output cannot be shared out among them."""
        whole = self.encode({name: torch.cat([pixels[name] for _, pixels in batch]) for name in batch[0][1]})
        images = [len(prompt.row.images) for prompt, _ in batch]
        tokens = [prompt.ids.count(getattr(self.model.config, "image_token_id", -1)) for prompt, _ in batch]
        parts = [_split(x, images, tokens) for x in (whole["pooler_output"], *whole.get("deepstack_features", ()))]
        if None in parts:
            return None
        found = [
            {"pooler_output": main} | ({"deepstack_features": levels} if levels else {})
            for main, *levels in zip(*parts, strict=True)  # type: ignore[misc, arg-type]
        ]
        if self.can_batch is None:
            both = found[-1], self.encode(batch[-1][1])
            ours, alone = (torch.cat([x.flatten() for x in tree_leaves(features)]) for features in both)
            self.can_batch = ours.shape == alone.shape and is_close(ours, alone, 3 * tolerance_of(alone.dtype))
        return found if self.can_batch else None

    def _keep(self, prompt: Prompt, chunks: list[tuple[list[int], Features]]) -> None:
        self._encoded[prompt] = tree_map_only(Tensor, lambda x: x.detach().requires_grad_(self.trainable), chunks)

    def _encode_batch(self, batch: list[tuple[Prompt, dict[str, Tensor]]]) -> None:
        """Empties `batch`."""
        together = self._encode_together(batch) if len(batch) > 1 and self.can_batch is not False else None
        for index, (prompt, pixels) in enumerate(batch):
            features = self.encode(pixels) if together is None else together[index]
            self._keep(prompt, [(list(range(len(prompt.row.images))), features)])
        batch.clear()

    @torch.no_grad()
    def _encode_new(self, prompts: list[Prompt], max_pixels: int | None) -> None:
        """Prompts whose pixels are of one shape share a call, as far as the budget goes."""
        waiting: dict[object, list[tuple[Prompt, dict[str, Tensor]]]] = {}
        for prompt in dict.fromkeys(prompt for prompt in prompts if prompt not in self._encoded):
            chunks = self._chunks(prompt, max_pixels)
            indices, pixels = next(chunks)
            if len(indices) < len(prompt.row.images):
                self._keep(prompt, [(own, self.encode(part)) for own, part in chain([(indices, pixels)], chunks)])
                continue
            held = sum(_count(own) for batch in waiting.values() for _, own in batch)
            if held + _count(pixels) > (max_pixels or BATCH_PIXELS):
                for batch in waiting.values():
                    self._encode_batch(batch)
            waiting.setdefault(tuple(value.shape[1:] for value in pixels.values()), []).append((prompt, pixels))
        for batch in waiting.values():
            self._encode_batch(batch)

    def features(self, prompts: list[Prompt], max_pixels: int | None) -> Any:
        """The tower's output for these prompts, in order. With a trainable tower, its gradient is collected."""
        self._encode_new(prompts, max_pixels)
        parts = [features for prompt in prompts for _, features in self._encoded[prompt]]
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
