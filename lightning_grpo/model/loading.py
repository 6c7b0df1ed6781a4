"""From a name or a loaded model to a model that is ready to train, and its processor."""

from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import peft
import torch
import transformers
from peft import LoraConfig, PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils import GENERATION_CONFIG_NAME, cached_file, find_adapter_config_file

from lightning_grpo.errors import require
from lightning_grpo.log import log
from lightning_grpo.model import anatomy, compat, quantisation
from lightning_grpo.model.adapters import add_adapter, with_known_targets
from lightning_grpo.model.dtypes import Precision, is_quantised

PLAIN_INITS = (True, False, "gaussian")  # of a LoRA; the others read or change the base model's weights
OWN_BASE = "base_model"  # the folder in an exported adapter for a base model that differs from its files
_UNREPEATABLE_INITS = ("pissa_niter", "corda", "lora_ga")  # they change the base model by chance or by data
_HUB_OPTIONS = ("revision", "trust_remote_code", "token", "cache_dir", "local_files_only", "subfolder")


def lora_config(lora: PeftConfig | dict[str, Any] | None) -> PeftConfig | None:
    if not isinstance(lora, dict):
        return lora
    kind: Any = LoraConfig
    if "class_path" in lora:  # as a YAML names another kind of adapter
        kind = getattr(peft, str(lora["class_path"]).removeprefix("peft."), None) or resolve_name(lora["class_path"])
        lora = dict(lora.get("init_args") or {})
    known = [item.name for item in fields(kind)]
    unknown = ", ".join(sorted(lora.keys() - set(known)))
    require(not unknown, f"lora has no setting {unknown}. It takes those of {kind.__name__}: {', '.join(known)}.")
    return kind(**lora)


def hub_options(model_kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: model_kwargs[name] for name in _HUB_OPTIONS if name in model_kwargs}


def file_options(model_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those that say where a repository's files are found."""
    return {key: value for key, value in hub_options(model_kwargs).items() if key != "trust_remote_code"}


def chooses_files(options: dict[str, Any]) -> bool:
    """Among a repository's files, in a way that neither an adapter's config nor vLLM can express."""
    return any(options.get(name) for name in ("subfolder", "variant", "gguf_file"))


def elsewhere(options: dict[str, Any]) -> dict[str, Any]:
    """Another repository has other revisions and folders."""
    return {name: value for name, value in options.items() if name not in ("revision", "subfolder")}


def is_adapter(name: str, model_kwargs: dict[str, Any]) -> bool:
    return find_adapter_config_file(name, **file_options(model_kwargs)) is not None


def _adapter_config(name: str, model_kwargs: dict[str, Any]) -> Any:
    config = PeftConfig.from_pretrained(name, **file_options(model_kwargs))
    if Path(str(config.base_model_name_or_path)).name == OWN_BASE and Path(name, OWN_BASE).is_dir():
        config.base_model_name_or_path = str(Path(name, OWN_BASE))  # the export may have moved
    return config


def _has_tokenizer(name: str, model_kwargs: dict[str, Any]) -> bool:
    return bool(get_tokenizer_config(name, **file_options(model_kwargs)))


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


def _has_generation_config(name: str, options: dict[str, Any]) -> bool:
    try:
        return cached_file(name, GENERATION_CONFIG_NAME, **file_options(options)) is not None
    except OSError:
        return False


def _from_adapter(name: str, options: dict[str, Any], dtype: Any, device: torch.device, trains: bool) -> Any:
    config = _adapter_config(name, options)
    base_options = elsewhere(options) | ({"revision": config.revision} if config.revision else {})
    base = _from_name(config.base_model_name_or_path, base_options, dtype, device, False, trains)
    if "generation_config" not in options and _has_generation_config(name, options):
        base.generation_config = transformers.GenerationConfig.from_pretrained(name, **file_options(options))
    if _has_tokenizer(name, options):
        tokens = len(AutoTokenizer.from_pretrained(name, **hub_options(options)))
        if tokens > anatomy.vocabulary_of(base):  # as peft's own loader does; the adapter then holds the embeddings
            base.resize_token_embeddings(tokens, mean_resizing=False)
    return PeftModel.from_pretrained(base, name, is_trainable=True, **file_options(options))


def _from_name(
    name: str, options: dict[str, Any], dtype: Any, device: torch.device, on_meta: bool, trains: bool
) -> Any:
    hub = hub_options(options)
    if is_adapter(name, options):
        return _from_adapter(name, options, dtype, device, trains)
    config = AutoConfig.from_pretrained(name, **hub)
    options = {"use_kernels": False} | ({} if "torch_dtype" in options else {"dtype": dtype}) | options
    auto, model_class = _auto_class(config)
    if not _runs_on(options.get("attn_implementation"), device, model_class):
        del options["attn_implementation"]
    if isinstance(options.get("config"), dict):  # from a YAML or a checkpoint
        options["config"] = type(config).from_dict(options["config"])
    if isinstance(options.get("generation_config"), dict):
        options["generation_config"] = transformers.GenerationConfig.from_dict(options["generation_config"])
    quantization = quantisation.loading_config(config, options.pop("quantization_config", None))
    if quantization is not None:
        options["quantization_config"] = quantization
    if quantisation.stays_quantised(config, quantization):
        if trains:
            quantisation.check_before_loading(config, quantization)
        options.setdefault("device_map", {"": device})
    elif on_meta:
        options["device_map"] = "meta"
    model = auto.from_pretrained(name, **options)
    if quantisation.settings_in(config) and not quantisation.stays_quantised(config, quantization):
        quantisation.finish_dequantising(model)
    return model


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
    config_overrides: dict[str, Any] = field(default_factory=dict)  # as a checkpoint records them
    processor: Any = None  # a teacher's, or its name, where the user gave one

    @property
    def name(self) -> str | None:
        return str(self.model) if isinstance(self.model, str | PathLike) else None


def load_model(source: ModelSource, precision: Precision, device: torch.device, on_meta: bool) -> Any:
    """With `on_meta`, a named model gets no storage: its weights will come from another rank."""
    lora = source.lora
    train_vision = source.train_vision
    if source.name is not None:
        frozen = source.frozen or lora is not None or is_adapter(source.name, source.options)
        dtype = "auto" if precision.autocast and frozen else torch.float32
        options = source.options if "config" in source.options else source.config_overrides | source.options
        model = _from_name(source.name, options, dtype, device, on_meta, trains=not source.frozen)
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
    require(
        isinstance(model, PeftModel) or not any(isinstance(module, BaseTunerLayer) for module in model.modules()),
        "The model already has an adapter, but is no PeftModel. To train that adapter, leave lora unset, and give its "
        "folder or its PeftModel as the model. To train a new one, load the model without it.",
    )
    quantizer = getattr(base, "hf_quantizer", None)
    if quantizer is not None:
        quantisation.require_trainable(quantizer)
    if lora is not None:
        lora = lora if source.from_checkpoint else with_known_targets(model, lora)
        model = add_adapter(model, lora, train_vision, source.options.get("revision"))
    if isinstance(model, PeftModel):
        config = model.active_peft_config
        in_layers = not config.is_prompt_learning and not getattr(config, "alora_invocation_tokens", None)
        require(in_layers, "Prompt tuning and activated LoRA act outside the model's layers. Use plain LoRA.")
        start = str(getattr(config, "init_lora_weights", ""))
        unrepeatable = f"init_lora_weights={start!r} changes the base model in a way that no checkpoint or export holds"
        require(not start.startswith(_UNREPEATABLE_INITS), f'{unrepeatable}. Use "pissa", "olora" or the default.')
    else:
        quantised = quantizer is not None or any(is_quantised(parameter) for parameter in model.parameters())
        require(not quantised, "Quantised weights cannot be trained. Add an adapter with lora=... (QLoRA).")
    if train_vision is False:
        for parameter in anatomy.tower_parameters(base):
            parameter.requires_grad_(False)
    trains = any(parameter.requires_grad for parameter in model.parameters())
    require(trains, "The model has no trainable weight. Set lora=..., or load its adapter with is_trainable=True.")
    return model


def meta_model(source: ModelSource) -> Any:
    """The modules of a named model and its adapter, from the configs alone. No weight is read or allocated."""
    name = str(source.name)
    lora = source.lora
    hub = hub_options(source.options)
    if is_adapter(name, source.options):
        lora = _adapter_config(name, source.options)
        hub = elsewhere(hub)
        name = lora.base_model_name_or_path
        lora.inference_mode = False
    config = AutoConfig.from_pretrained(name, **hub)
    with torch.device("meta"):
        model = _auto_class(config)[0].from_config(config, trust_remote_code=hub.get("trust_remote_code"))
        needs_weights = getattr(lora, "init_lora_weights", True) not in PLAIN_INITS
        if lora is None or needs_weights:
            return model
        is_new = source.lora is not None and not source.from_checkpoint
        return add_adapter(model, with_known_targets(model, lora) if is_new else lora, source.train_vision)


def load_processor(given: Any, model: Any, source: ModelSource) -> Any:
    if given is not None and not isinstance(given, str | PathLike):
        return given
    base = anatomy.transformer_of(model)
    options = hub_options(source.options)
    name = str(given or source.name or base.name_or_path)
    require(bool(name), "This model does not say where it came from. Pass its tokenizer as processor=...")
    if given is not None:
        options = elsewhere(options)
    elif source.name is not None and is_adapter(name, options) and not _has_tokenizer(name, options):
        name = base.name_or_path
        options = elsewhere(options)
    return (AutoProcessor if anatomy.tower_of(base) else AutoTokenizer).from_pretrained(name, **options)
