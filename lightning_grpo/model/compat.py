"""What differs with the release of transformers, and with the kernels that are installed beside it."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn

from lightning_grpo.ops.shadow import entered, shadow


def cache_argument(model: Any) -> str:
    """The name under which `forward` takes its cache: `cache` from 5.27."""
    names = inspect.signature(type(model).forward).parameters
    return next((name for name in ("cache", "past_key_values", "cache_params") if name in names), "past_key_values")


def drop_inference_kernels(model: Any) -> None:
    """From 5.27 a model loads with hub kernels by default, and those chosen for inference may have no backward pass."""
    if "INFERENCE" in str(getattr(model, "kernels_mode", None)):
        model.reset_kernels()


@contextmanager
def given_image_features(model: Any, features: Any, geometry: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Arguments for `forward` that make it use `features` and leave the tower alone."""
    if "mm_encoder_outputs" in inspect.signature(model.base_model.forward).parameters:
        yield {"mm_encoder_outputs": {"image": features}}
        return
    # Before 5.19 the model asks for the features itself whenever it is given pixels.
    with shadow(model.base_model, get_image_features=lambda *args, **kwargs: features):
        yield {"pixel_values": torch.zeros(1, 1, 1, 1, 1), **geometry}


def _plain_form(value: Any) -> Callable[..., Any] | None:
    """With `kernels` installed, a module stands around transformers' wrapper."""
    function = type(value).forward if isinstance(value, nn.Module) else value
    known = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    if isinstance(value, nn.Module):
        return _plain_form(known.get("func"))
    is_fla = str(getattr(known.get("implementation"), "__module__", "")).partition(".")[0] == "fla"
    return known["torch_function"] if is_fla else None


@cache
def own_code(source: str) -> dict[str, Callable[..., Any]]:
    """By name, the plain forms of the functions in this Python module that lead to `fla`."""
    plain = {name: _plain_form(value) for name, value in vars(sys.modules[source]).items()}
    return {name: function for name, function in plain.items() if function is not None}


def without_fla(sources: list[str]) -> AbstractContextManager[None]:
    """Transformers takes the kernels of `fla` wherever it can. They are tuned for minutes, for each dtype."""
    return entered(shadow(sys.modules[source], **own_code(source)) for source in sources)
