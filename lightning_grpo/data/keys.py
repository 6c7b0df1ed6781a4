"""A row's key: a hash of its content. Rows with equal keys are on the same side of the split."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from PIL import Image
from torch import Tensor

from lightning_grpo.data.messages import MAX_DEPTH, as_chat, text_of
from lightning_grpo.data.rows import IMAGE_COLUMNS, Entry, Record, RowMaker, fold, with_system_column
from lightning_grpo.records import Messages, Row

KEY_TYPE = np.dtype(">u8")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def _canonical(value: object, depth: int = 0) -> object:
    """A cell as JSON that is the same in every process, and from every kind of file."""
    if value is None or isinstance(value, str | int | float):
        return str(value)
    if depth > MAX_DEPTH:
        return "..."
    if isinstance(value, np.ndarray | np.generic | Tensor):
        return _canonical(value.tolist(), depth + 1)
    if isinstance(value, Mapping):
        return {str(name): _canonical(item, depth + 1) for name, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_canonical(item, depth + 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(_canonical(item, depth + 1), sort_keys=True) for item in value)
    if isinstance(value, Image.Image):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if type(value).__repr__ is object.__repr__:  # which shows nothing of its content
        attributes = getattr(value, "__dict__", {})
        plain = {name: item for name, item in attributes.items() if isinstance(item, str | int | float | list | tuple)}
        return _canonical(plain, depth + 8)
    return _ADDRESS.sub("", repr(value))


def prompt_key(messages: Messages, image_digests: Sequence[str], cells: Record | None = None) -> int:
    """The key by which a prompt is known. Checkpoints hold these, so it must never change."""
    content: list[object] = [
        [message["role"], text_of(message).strip(), _canonical(message.get("tool_calls") or [])] for message in messages
    ]
    content += image_digests
    if cells is not None:
        content.append(_canonical(cells))
    text = json.dumps(content, sort_keys=True)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=KEY_TYPE.itemsize).digest())


def template_text(maker: RowMaker, entry: Entry) -> str:
    """What `prompt_template` takes from a record, without the template's own words."""
    cells = maker.template_cells(entry.record, entry.where)
    return "\0".join(str(cells[name]).strip() for name in sorted(cells, key=fold))


def other_cells(maker: RowMaker, record: Record) -> dict[str, object]:
    """The cells that are neither the prompt nor its images."""
    covered = {*IMAGE_COLUMNS, *map(fold, maker.needed_columns)}
    return {fold(name): cell for name, cell in record.items() if fold(name) not in covered}


def row_key(maker: RowMaker, whole_rows: bool, entry: Entry) -> int:
    """A change to `system_prompt` or to the wording of `prompt_template` changes no key.

    `whole_rows` is for episodes, where any column may set the task.
    """
    prompt, images, _ = maker.parts(entry)
    prompt = with_system_column(maker.without_reply(prompt)[0], entry.record)
    if maker.prompt_template is not None:
        prompt = template_text(maker, entry)
    cells = other_cells(maker, entry.record) if whole_rows else None
    return prompt_key(as_chat(prompt), [image.digest() for image in images], cells)


def key_of(row: Row, whole_rows: bool) -> int:
    maker, entry = row.origin
    return row_key(maker, whole_rows, entry)


def encode_keys(keys: Iterable[int]) -> str:
    """A set of keys as one string, which a checkpoint can hold and copy at no cost."""
    return np.array(sorted(set(keys)), KEY_TYPE).tobytes().hex()


def decode_keys(text: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(text), KEY_TYPE).astype(np.uint64)
