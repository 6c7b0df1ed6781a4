"""What a tool or an environment returns, as a message's content; and a prompt that goes on with its images."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image

from lightning_grpo.data.encoder import PromptEncoder
from lightning_grpo.data.images import ImageSource
from lightning_grpo.data.rows import RowMaker
from lightning_grpo.errors import DataError
from lightning_grpo.records import Prompt

Content = str | list[dict[str, Any]]  # parts only where there is an image: {"type": "image", "image": ImageSource}
_MAX_DEPTH = 4  # of lists and dicts, in which an image is looked for


def _images_in(value: Any, depth: int = _MAX_DEPTH) -> Iterator[Image]:
    if isinstance(value, Image):
        yield value
    elif depth and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _images_in(item, depth - 1)


def _unwrapped(item: Any) -> Any:
    """TRL's tools return parts of a message."""
    return item.get(item["type"], item) if isinstance(item, dict) and item.get("type") in ("text", "image") else item


def _part(item: str | Image, where: str) -> dict[str, Any]:
    if isinstance(item, str):
        return {"type": "text", "text": item.encode(errors="replace").decode()}
    source = ImageSource(item, where, Path(), RowMaker.max_image_pixels)
    return {"type": "image", "image": replace(source, value=source())}  # a copy: its owner may go on drawing on it


def content_of(result: Any, write: Callable[[Any], str], where: str) -> Content:
    """`write` makes the text of a result that is no string and holds no image."""
    images = list(_images_in(result))
    if not images:
        return _part(result if isinstance(result, str) else write(result), where)["text"]
    items = list(map(_unwrapped, result)) if isinstance(result, list | tuple) else [_unwrapped(result)]
    if not all(isinstance(item, str | Image) for item in items):
        text = json.dumps(result, default=lambda v: "[image]" if isinstance(v, Image) else str(v), ensure_ascii=False)
        items = [text, *images]
    return [_part(item, where) for item in items]


def images_of(content: Content) -> list[ImageSource]:
    return [] if isinstance(content, str) else [part["image"] for part in content if part["type"] == "image"]


def check_sees(encoder: PromptEncoder, content: Content, giver: str) -> None:
    if images_of(content) and not (encoder.sees and encoder.image_token):
        raise DataError(
            f"{giver} returned an image, but this model takes only text. Use a vision-language model with its "
            "processor, or return text."
        )


def map_text(content: Content, change: Callable[[str], str]) -> Content:
    if isinstance(content, str):
        return change(content)
    return [part | {"text": change(part["text"])} if part["type"] == "text" else part for part in content]


def without_pixels(message: dict[str, Any]) -> dict[str, Any]:
    """As plain data, for rewards, reports and checkpoints."""
    if isinstance(message["content"], str):
        return message
    return message | {"content": [{k: v for k, v in part.items() if k != "image"} for part in message["content"]]}


def continued(encoder: PromptEncoder, prompt: Prompt, ids: list[int], text: str, images: list[ImageSource]) -> Prompt:
    """A prompt of the old one, then `ids`, and then a text with a placeholder for each of these images."""
    plain = Prompt(replace(prompt.row, images=images), encoder.ids_of(text, prompt.row))
    added = encoder.with_images(plain, text, special=False)
    row = replace(prompt.row, images=[*prompt.row.images, *images])
    every = encoder.with_images(Prompt(row, []), encoder.placeholder * len(row.images), special=False).images
    assert added.images is not None and every is not None
    token_inputs = {}
    for name, values in added.images.token_inputs.items():
        earlier = prompt.images.token_inputs[name] if prompt.images else values.new_zeros(len(prompt.ids))
        token_inputs[name] = torch.cat([earlier, values.new_zeros(len(ids)), values])
    unexpanded = [*(prompt.images.unexpanded_ids if prompt.images else prompt.ids), *ids, *added.images.unexpanded_ids]
    inputs = replace(every, token_inputs=token_inputs, unexpanded_ids=unexpanded)
    return Prompt(row, [*prompt.ids, *ids, *added.ids], inputs)
