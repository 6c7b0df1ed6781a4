"""From a name or a loaded model to a model that is ready to train, and its processor."""

import copy
import re
from dataclasses import dataclass, fields
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils import find_adapter_config_file

from lightning_grpo.errors import require
from lightning_grpo.log import log
from lightning_grpo.model import anatomy, compat
from lightning_grpo.model.dtypes import Precision, is_quantised

PLAIN_INITS = (True, False, "gaussian")  # of a LoRA; the others read or change the base model's weights
OWN_BASE = "base_model"  # the folder in an exported adapter for a base model that was resized
_UNREPEATABLE_INITS = ("pissa_niter", "corda", "lora_ga")  # they change the base model by chance or by data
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


def _where(model_kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in hub_options(model_kwargs).items() if key != "trust_remote_code"}


def _elsewhere(options: dict[str, Any]) -> dict[str, Any]:
    """Another repository has other revisions and folders."""
    return {name: value for name, value in options.items() if name not in ("revision", "subfolder")}


def is_adapter(name: str, model_kwargs: dict[str, Any]) -> bool:
    return find_adapter_config_file(name, **_where(model_kwargs)) is not None


def _adapter_config(name: str, model_kwargs: dict[str, Any]) -> Any:
    config = PeftConfig.from_pretrained(name, **_where(model_kwargs))
    if Path(str(config.base_model_name_or_path)).name == OWN_BASE and Path(name, OWN_BASE).is_dir():
        config.base_model_name_or_path = str(Path(name, OWN_BASE))  # the export may have moved
    return config


def _has_tokenizer(name: str, model_kwargs: dict[str, Any]) -> bool:
    return bool(get_tokenizer_config(name, **_where(model_kwargs)))


def was_resized(model: Any, model_kwargs: dict[str, Any]) -> bool:
    """Whether the files that the model came from have another vocabulary."""
    base = anatomy.transformer_of(model)
    if not base.name_or_path:
        return False
    try:
        saved = type(base.config).from_pretrained(
            base.name_or_path, **_where(model_kwargs) | {"local_files_only": True}
        )
    except OSError:  # the files are gone, or in a cache that only the caller knows
        return False
    sizes = (getattr(config.get_text_config(decoder=True), "vocab_size", None) for config in (saved, base.config))
    return len(set(sizes)) > 1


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


def _from_adapter(name: str, options: dict[str, Any], dtype: Any, device: torch.device) -> Any:
    base = _from_name(_adapter_config(name, options).base_model_name_or_path, _elsewhere(options), dtype, device, False)
    if _has_tokenizer(name, options):
        tokens = len(AutoTokenizer.from_pretrained(name, **hub_options(options)))
        if tokens > anatomy.vocabulary_of(base):  # as peft's own loader does; the adapter then holds the embeddings
            base.resize_token_embeddings(tokens, mean_resizing=False)
    return PeftModel.from_pretrained(base, name, is_trainable=True, **_where(options))


def _from_name(name: str, options: dict[str, Any], dtype: Any, device: torch.device, on_meta: bool) -> Any:
    hub = hub_options(options)
    if is_adapter(name, options):
        return _from_adapter(name, options, dtype, device)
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


def _check_targets(model: Any, lora: Any) -> None:
    """Peft objects only if none of the names matches."""
    known = [f".{name}" for name, _ in (*model.named_modules(), *model.named_parameters())]
    for setting in ("target_modules", "target_parameters", "modules_to_save"):
        names = getattr(lora, setting, None)
        for name in () if isinstance(names, str) else sorted(names or ()):
            if not any(path.endswith(name if setting == "modules_to_save" else f".{name}") for path in known):
                kinds = ", ".join(sorted({path.rpartition(".")[2] for path in known if path[-1].isalpha()}))
                raise ValueError(f"lora.{setting} has {name!r}, which this model lacks. Remove it, or use: {kinds}.")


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
    if str(getattr(lora, "init_lora_weights", "")).startswith("pissa_niter"):
        log.warning('%s is random, so an export would not load back. Taking "pissa".', lora.init_lora_weights)
        lora.init_lora_weights = "pissa"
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
    vocabulary: int | None = None  # to resize the model to, as a checkpoint records it
    from_checkpoint: bool = False  # which must open, though its adapter may name a module that is not there
    frozen: bool = False  # a teacher

    @property
    def name(self) -> str | None:
        return str(self.model) if isinstance(self.model, str | PathLike) else None


def load_model(source: ModelSource, precision: Precision, device: torch.device, on_meta: bool) -> Any:
    """With `on_meta`, a named model gets no storage: its weights will come from another rank."""
    lora, train_vision = source.lora, source.train_vision
    if source.name is not None:
        frozen = source.frozen or lora is not None or is_adapter(source.name, source.options)
        dtype = "auto" if precision.autocast and frozen else torch.float32
        model = _from_name(source.name, source.options, dtype, device, on_meta)
    else:
        model = anatomy.uncompiled(source.model)
    base = anatomy.transformer_of(model)
    require(not base.config.is_encoder_decoder, f"{type(base).__name__} is an encoder-decoder. Use a causal model.")
    if source.vocabulary not in (None, anatomy.vocabulary_of(base)):
        base.resize_token_embeddings(source.vocabulary, mean_resizing=False)
    compat.drop_inference_kernels(base)
    _forbid_repacking(base)
    if not _runs_on(base.config.get_text_config(decoder=True)._attn_implementation, device):
        fall_back_to_sdpa(base)
    if source.frozen:
        return model.requires_grad_(False)
    if lora is not None:
        if not source.from_checkpoint:
            _check_targets(model, lora)
        model = _add_adapter(model, lora, train_vision)
    if isinstance(model, PeftModel):
        config = model.active_peft_config
        in_layers = not config.is_prompt_learning and not getattr(config, "alora_invocation_tokens", None)
        require(in_layers, "Prompt tuning and activated LoRA act outside the model's layers. Use plain LoRA.")
        start = str(getattr(config, "init_lora_weights", ""))
        unrepeatable = (
            f"init_lora_weights={start!r} changes the base model in a way that no checkpoint or export holds."
        )
        require(not start.startswith(_UNREPEATABLE_INITS), f'{unrepeatable} Use "pissa", "olora" or the default.')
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
        lora, hub = _adapter_config(name, source.options), _elsewhere(hub)
        name, lora.inference_mode = lora.base_model_name_or_path, False
    config = AutoConfig.from_pretrained(name, **hub)
    with torch.device("meta"):
        model = _auto_class(config)[0].from_config(config, trust_remote_code=hub.get("trust_remote_code"))
        needs_weights = getattr(lora, "init_lora_weights", True) not in PLAIN_INITS
        return model if lora is None or needs_weights else _add_adapter(model, lora, source.train_vision)


def load_processor(given: Any, model: Any, source: ModelSource) -> Any:
    if given is not None and not isinstance(given, str | PathLike):
        return given
    base, options = anatomy.transformer_of(model), hub_options(source.options)
    name = str(given or source.name or base.name_or_path)
    require(bool(name), "This model does not say where it came from. Pass its tokenizer as processor=...")
    if given is not None:
        options = _elsewhere(options)
    elif source.name is not None and is_adapter(name, options) and not _has_tokenizer(name, options):
        name, options = base.name_or_path, _elsewhere(options)
    return (AutoProcessor if anatomy.tower_of(base) else AutoTokenizer).from_pretrained(name, **options)
