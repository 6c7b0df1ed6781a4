"""From a name or a loaded model to a model that is ready to train, and its processor."""

import copy
import re
from dataclasses import dataclass, fields
from os import PathLike
from typing import Any

import torch
import transformers
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from transformers.utils import find_adapter_config_file

from lightning_grpo.errors import require
from lightning_grpo.log import log
from lightning_grpo.model import anatomy, compat
from lightning_grpo.model.dtypes import Precision, is_quantised

PLAIN_INITS = (True, False, "gaussian")  # of a LoRA; the others read or change the base model's weights
_HUB_OPTIONS = ("revision", "trust_remote_code", "token", "cache_dir", "local_files_only", "subfolder")


def lora_config(lora: PeftConfig | dict[str, Any] | None) -> PeftConfig | None:
    if not isinstance(lora, dict):
        return lora
    known = [item.name for item in fields(LoraConfig)]
    unknown = sorted(lora.keys() - set(known))
    require(not unknown, f"lora has no setting {', '.join(unknown)}. It takes those of LoraConfig: {', '.join(known)}.")
    return LoraConfig(**lora)


def hub_options(model_kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: model_kwargs[name] for name in _HUB_OPTIONS if name in model_kwargs}


def is_adapter(name: str, model_kwargs: dict[str, Any]) -> bool:
    where = {key: value for key, value in hub_options(model_kwargs).items() if key != "trust_remote_code"}
    return find_adapter_config_file(name, **where) is not None


def _runs_on(implementation: Any, device: torch.device, model_class: Any = None) -> bool:
    """Whether an attention implementation can train here. Flex has no backward pass on a CPU."""
    name = str(implementation)
    if "flash" not in name and "flex" not in name:
        return True
    installed = getattr(transformers.utils, f"is_flash_attn_{name[-1]}_available", None)
    supported = getattr(model_class, "_supports_flash_attn" if "flash" in name else "_supports_flex_attn", True)
    if supported and device.type != "cpu" and (installed is None or "/" in name or installed()):
        return True
    log.warning("%s cannot train this model on this %s, so attention falls back to SDPA.", name, device.type)
    return False


def fall_back_to_sdpa(model: Any) -> None:
    name = "sdpa" if model._supports_sdpa else "eager"
    for module in model.modules():
        if isinstance(vars(module).get("config"), transformers.PreTrainedConfig):
            module.config._attn_implementation = name


def _auto_class(config: Any) -> tuple[Any, Any]:
    """With the class that it will choose, where transformers has the code."""
    remote = "AutoModelForImageTextToText" in (getattr(config, "auto_map", None) or {})
    if remote or type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    return AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)


def _from_name(name: str, options: dict[str, Any], dtype: Any, device: torch.device, on_meta: bool) -> Any:
    hub = hub_options(options)
    if is_adapter(name, options):
        where = {key: hub[key] for key in ("revision", "subfolder") if key in hub}
        source = PeftConfig.from_pretrained(name, **where).base_model_name_or_path
        base = _from_name(source, {k: v for k, v in options.items() if k not in where}, dtype, device, False)
        return PeftModel.from_pretrained(base, name, is_trainable=True, **where)
    config = AutoConfig.from_pretrained(name, **hub)
    options = {"use_kernels": False} | ({} if "torch_dtype" in options else {"dtype": dtype}) | options
    auto, model_class = _auto_class(config)
    if not _runs_on(options.get("attn_implementation"), device, model_class):
        del options["attn_implementation"]
    if isinstance(options.get("quantization_config"), dict):  # from a YAML
        options["quantization_config"] = transformers.BitsAndBytesConfig(**options["quantization_config"])
    if options.get("quantization_config") or getattr(config, "quantization_config", None):
        options.setdefault("device_map", {"": device})
    elif on_meta:
        options["device_map"] = "meta"
    return auto.from_pretrained(name, **options)


def _add_adapter(model: Any, lora: PeftConfig, train_vision: bool | None) -> Any:
    require(not isinstance(model, PeftModel), "The model already has an adapter. Leave lora unset to train that one.")
    lora, tower = copy.deepcopy(lora), anatomy.tower_of(model)
    if tower and getattr(lora, "target_modules", None) == "all-linear" and not train_vision:
        patterns = [rf"{re.escape(name)}(\..*)?" for name in tower]
        if isinstance(lora.exclude_modules, str):
            patterns.append(lora.exclude_modules)
        else:
            patterns += [rf"(.*\.)?{re.escape(name)}" for name in lora.exclude_modules or ()]
        lora.exclude_modules = "|".join(f"(?:{pattern})" for pattern in patterns)
    return get_peft_model(model, lora)


def _forbid_repacking(model: Any) -> None:
    """On a CPU with AVX512-BF16, bitsandbytes repacks 4-bit weights in eval mode, for a kernel with no gradient."""
    for module in model.modules():
        if "support_avx512bf16_for_cpu" in vars(module):
            repacked = getattr(module.weight.quant_state, "packing_format_for_cpu", False)
            require(not repacked, "This 4-bit model has run, and was repacked for inference. Load it again.")
            module.support_avx512bf16_for_cpu = False


@dataclass(frozen=True)
class ModelSource:
    """`GRPOModule`'s arguments that say which model to train."""

    model: Any
    options: dict[str, Any]  # for `from_pretrained`
    lora: PeftConfig | None
    train_vision: bool | None

    @property
    def name(self) -> str | None:
        return str(self.model) if isinstance(self.model, str | PathLike) else None


def load_model(source: ModelSource, precision: Precision, device: torch.device, on_meta: bool) -> Any:
    """With `on_meta`, a named model gets no storage: its weights will come from another rank."""
    lora, train_vision = source.lora, source.train_vision
    if source.name is not None:
        dtype = "auto" if precision.autocast and lora is not None else torch.float32
        model = _from_name(source.name, source.options, dtype, device, on_meta)
    else:
        model = anatomy.uncompiled(source.model)
    base = anatomy.transformer_of(model)
    require(not base.config.is_encoder_decoder, f"{type(base).__name__} is an encoder-decoder. Use a causal model.")
    compat.drop_inference_kernels(base)
    _forbid_repacking(base)
    if not _runs_on(base.config.get_text_config(decoder=True)._attn_implementation, device):
        fall_back_to_sdpa(base)
    if lora is not None:
        model = _add_adapter(model, lora, train_vision)
    if isinstance(model, PeftModel):
        config = model.active_peft_config
        in_layers = not config.is_prompt_learning and not getattr(config, "alora_invocation_tokens", None)
        require(in_layers, "Prompt tuning and activated LoRA act outside the model's layers. Use plain LoRA.")
    else:
        quantised = any(is_quantised(parameter) for parameter in model.parameters())
        require(not quantised, "Quantised weights cannot be trained. Add an adapter with lora=... (QLoRA).")
    if train_vision is False:
        for parameter in anatomy.tower_parameters(base):
            parameter.requires_grad_(False)
    trains = any(parameter.requires_grad for parameter in model.parameters())
    require(trains, "The model has no trainable weight. Set lora=..., or load its adapter with is_trainable=True.")
    return model


def meta_model(source: ModelSource) -> Any:
    """The modules of a named model and its adapter, from the configs alone. No weight is read or allocated."""
    name, lora, hub = str(source.name), source.lora, hub_options(source.options)
    if is_adapter(name, source.options):
        where = {key: hub.pop(key) for key in ("revision", "subfolder") if key in hub}
        lora = PeftConfig.from_pretrained(name, **where)
        name, lora.inference_mode = lora.base_model_name_or_path, False
    config = AutoConfig.from_pretrained(name, **hub)
    with torch.device("meta"):
        model = _auto_class(config)[0].from_config(config, trust_remote_code=hub.get("trust_remote_code"))
        needs_weights = getattr(lora, "init_lora_weights", True) not in PLAIN_INITS
        return model if lora is None or needs_weights else _add_adapter(model, lora, source.train_vision)


def load_processor(given: Any, model: Any, model_kwargs: dict[str, Any]) -> Any:
    if given is not None and not isinstance(given, str | PathLike):
        return given
    base = anatomy.transformer_of(model)
    source = str(given or base.name_or_path)
    require(bool(source), "This model does not say where it came from. Pass its tokenizer as processor=...")
    options = hub_options(model_kwargs)
    if given is not None:  # another repository has other revisions and folders
        options = {name: value for name, value in options.items() if name not in ("revision", "subfolder")}
    return (AutoProcessor if anatomy.tower_of(base) else AutoTokenizer).from_pretrained(source, **options)
