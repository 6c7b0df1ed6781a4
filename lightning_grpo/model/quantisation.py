"""Chooses how a quantised checkpoint is loaded, and refuses the formats that cannot train."""

import inspect
from importlib.metadata import PackageNotFoundError
from typing import Any

import torch
from transformers import BitsAndBytesConfig
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AutoHfQuantizer, AutoQuantizationConfig

from lightning_grpo.errors import require
from lightning_grpo.log import log

BITSANDBYTES = "bitsandbytes"


def _as_dict(settings: Any) -> dict[str, Any]:
    return dict(settings or {}) if settings is None or isinstance(settings, dict) else settings.to_dict()


def settings_in(config: Any) -> dict[str, Any]:
    """The quantisation that a model's config declares. Empty if there is none."""
    text = config.get_text_config(decoder=True)
    return _as_dict(getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None))


def method_of(settings: dict[str, Any]) -> str:
    method = settings.get("quant_method", BITSANDBYTES)
    return getattr(method, "value", method)


def _can_dequantise(method: str) -> bool:
    kind = AUTO_QUANTIZATION_CONFIG_MAPPING.get(method)
    return kind is not None and "dequantize" in inspect.signature(kind).parameters


def loading_config(config: Any, given: Any) -> Any:
    """The `quantization_config` for `from_pretrained`, or None. `given` is the user's, which from a YAML is a dict.

    A format that transformers can dequantise, such as MXFP4 or FP8, is dequantised unless the user says otherwise.
    """
    if not (given is None or isinstance(given, dict)):
        return given
    given = dict(given or {})
    stored = settings_in(config)
    method = method_of(stored)
    if stored and _can_dequantise(method):
        other = given.get("load_in_4bit") or given.get("load_in_8bit") or method_of(stored | given) != method
        require(not other, f"This checkpoint is in {method} already. Drop quantization_config, or use its original.")
        if "dequantize" not in given:
            log.info("This checkpoint is in %s, and is dequantised as it loads.", method)
        return AutoQuantizationConfig.from_dict(stored | {"dequantize": True} | given)
    if given.pop("dequantize", False):
        require(not stored, f"Transformers cannot dequantise {method} as it loads. Use the unquantised checkpoint.")
    if not given:
        return None
    return BitsAndBytesConfig(**given) if method_of(given) == BITSANDBYTES else AutoQuantizationConfig.from_dict(given)


def stays_quantised(config: Any, loading: Any) -> bool:
    """Whether the weights are quantised once they have loaded with this `loading_config`."""
    return bool(settings_in(config)) if loading is None else not getattr(loading, "dequantize", False)


def finish_dequantising(model: Any) -> None:
    """Transformers 5.17 leaves MXFP4's experts in bf16, and would save the weights under their quantised names."""
    model._weight_conversions = None  # it then saves as for a model that was never quantised
    dtype = model.get_input_embeddings().weight.dtype
    for weight in model.parameters():
        if weight.dtype == torch.bfloat16:
            weight.data = weight.data.to(dtype)


def require_trainable(quantizer: Any) -> None:
    method = method_of(quantizer.quantization_config.to_dict())
    way_out = "Use the unquantised checkpoint, which bitsandbytes can load in 4 bits"
    if _can_dequantise(method):
        way_out = "Give the checkpoint by name with no quantization_config, or load it with dequantize=True"
    require(quantizer.is_trainable, f"No gradient passes through {method} weights, so they cannot train. {way_out}.")


def check_before_loading(config: Any, loading: Any) -> None:
    settings = settings_in(config) or _as_dict(loading)
    if method_of(settings) == BITSANDBYTES or not AutoHfQuantizer.supports_quant_method(settings):
        return
    try:
        require_trainable(AutoHfQuantizer.from_config(loading or settings, pre_quantized=bool(settings_in(config))))
    except PackageNotFoundError:  # `from_pretrained` says what to install
        return
