"""Adds an adapter to a model, on the layers that its config means."""

import copy
import re
import warnings
from typing import Any

from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import nn

from lightning_grpo.errors import SettingError, require
from lightning_grpo.log import log
from lightning_grpo.model import anatomy

# Peft refuses `out_proj` in these, since Mamba's fused kernel reads its weight and would skip an adapter.
_MAMBA_FAMILIES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_NAME_SETTINGS = ("target_modules", "target_parameters", "modules_to_save")


def _ends_with(paths: list[str], name: str) -> bool:
    return any(f".{path}".endswith(f".{name}") for path in paths)


def _listed(lora: Any, setting: str) -> list[str]:
    """The names in a setting, unless it is a pattern."""
    names = getattr(lora, setting, None)
    return [] if isinstance(names, str) else sorted(names or ())


def with_known_targets(model: Any, lora: PeftConfig) -> PeftConfig:
    """A copy of the config in which every target gets an adapter. Peft objects only if none of them does."""
    lora = copy.deepcopy(lora)
    modules = [name for name, _ in model.named_modules()]
    parameters = [name for name, _ in model.named_parameters()]
    matrices = [name for name, parameter in model.named_parameters() if parameter.ndim in (2, 3)]

    # A layer's experts are stacked in one parameter, which peft finds only among `target_parameters`.
    stacked = [name for name in _listed(lora, "target_modules") if _ends_with(matrices, name)]
    stacked = [name for name in stacked if not _ends_with(modules, name)]
    if stacked and isinstance(lora, LoraConfig):
        lora.target_modules = set(lora.target_modules) - set(stacked)
        lora.target_parameters = sorted({*stacked, *_listed(lora, "target_parameters")})

    converted = copy.deepcopy(lora)  # peft knows some experts' names from before they were stacked
    try:
        convert_peft_config_for_transformers(converted, model, None)
    except ValueError as error:
        raise SettingError(f"lora.target_modules does not fit this model's experts. {error}") from error
    if isinstance(converted, LoraConfig) and converted.target_parameters:
        reads_base = str(lora.init_lora_weights).startswith(("pissa", "olora", "loftq"))
        require(
            not (lora.use_dora or lora.lora_bias or reads_base),
            "Experts take plain LoRA only. Drop use_dora, lora_bias and init_lora_weights, or set target_modules to "
            "the attention's layers, such as [q_proj, k_proj, v_proj, o_proj].",
        )

    named = lora if isinstance(getattr(lora, "target_modules", None), str) else converted  # a pattern names nothing
    lacking = [name for name in _listed(named, "target_modules") if not _ends_with(modules, name)]
    lacking += [name for name in _listed(named, "target_parameters") if not _ends_with(parameters, name)]
    lacking += [name for name in _listed(lora, "modules_to_save") if not any(path.endswith(name) for path in modules)]
    if lacking:
        setting = next((name for name in _NAME_SETTINGS if lacking[0] in _listed(lora, name)), "target_modules")
        kinds = ", ".join(sorted({path.rpartition(".")[2] for path in modules + parameters if path[-1:].isalpha()}))
        raise SettingError(f"lora.{setting} has {lacking[0]!r}, which this model lacks. Remove it, or use: {kinds}.")
    return lora


def _takes_no_adapter(model: Any, name: str, module: nn.Module) -> bool:
    if not isinstance(module, nn.Linear):
        return False
    if model.config.model_type in _MAMBA_FAMILIES and name.endswith(".out_proj"):
        return True
    # These subclasses are no plain product: a router also returns its choices, and a grouped layer is block-diagonal.
    return type(module).__name__.endswith(("Router", "GroupedLinear"))


def _narrow_all_linear(model: Any, lora: Any, train_vision: bool | None) -> None:
    """Leaves out the vision tower, unless it is to train, and the layers on which an adapter cannot work."""
    names = [name for name, module in model.named_modules() if _takes_no_adapter(model, name, module)]
    if not train_vision:
        names += anatomy.tower_of(model)
    if not names:
        return
    patterns = [rf"{re.escape(name)}(\..*)?" for name in names]
    if isinstance(lora.exclude_modules, str):
        patterns.append(lora.exclude_modules)
    else:
        patterns += [rf"(.*\.)?{re.escape(name)}" for name in lora.exclude_modules or ()]
    lora.exclude_modules = "|".join(f"(?:{pattern})" for pattern in patterns)


def add_adapter(model: Any, lora: PeftConfig, train_vision: bool | None, revision: str | None = None) -> Any:
    """`revision` is that of the model's files, which an exported adapter names."""
    require(not isinstance(model, PeftModel), "The model already has an adapter. Leave lora unset to train that one.")
    lora = copy.deepcopy(lora)
    lora.revision = revision or lora.revision
    if getattr(lora, "target_modules", None) == "all-linear":
        _narrow_all_linear(model, lora, train_vision)
    if isinstance(lora, LoraConfig) and anatomy.expert_parameters(model):
        lora.lora_dropout = 0.0  # peft refuses dropout on experts, and it is off in every pass anyway
    if str(getattr(lora, "init_lora_weights", "")).startswith("pissa_niter"):
        log.warning('%s is random, so an export would not load back. Taking "pissa".', lora.init_lora_weights)
        lora.init_lora_weights = "pissa"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out is set to")  # peft sets it right for each layer
        return get_peft_model(model, lora)
