"""Finds the parts of a model by its structure, and whether they are as their library made them."""

import copy
from collections.abc import Iterable
from typing import Any

from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

_SAME_INPUT = (  # a wrong guess costs only time
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)


def uncompiled(model: Any) -> Any:
    return dict(model.named_children()).get("_orig_mod", model)


def transformer_of(model: Any) -> Any:
    """The transformers model inside peft's and torch.compile's wrappers. Adapters live in its own layers."""
    model = uncompiled(model)
    return uncompiled(model.get_base_model()) if isinstance(model, PeftModel) else model


def architectures_of(model: Any) -> list[str]:
    """What a saved config is to name. A server goes by this, and expects that family's names for the weights.

    EXAONE and others run as another family's class, but are saved in their own form.
    """
    borrows_class = model.config_class is not None and not isinstance(model.config, model.config_class)
    return list(model.config.architectures) if borrows_class and model.config.architectures else [type(model).__name__]


def vocabulary_of(model: Any) -> int:
    return len(model.get_input_embeddings().weight)


def tokenizer_of(processor: Any) -> Any:
    """A text model's processor is its tokenizer."""
    return getattr(processor, "tokenizer", processor)


def tower_of(model: Any) -> dict[str, nn.Module]:
    """By name, the vision tower and its projector: all that stands beside the language model and the head."""
    if getattr(model.config, "vision_config", None) is None or model.get_decoder() is model:
        return {}
    text = [model.get_decoder(), model.get_output_embeddings()]
    found: dict[str, nn.Module] = {}

    def visit(parent: nn.Module, prefix: str) -> None:
        for name, child in parent.named_children():
            if not any(module in text for module in child.modules()):
                found[prefix + name] = child
            elif child not in text:
                visit(child, f"{prefix}{name}.")

    visit(model, "")
    return found


def tower_parameters(model: Any) -> list[nn.Parameter]:
    tower = tower_of(model)
    loose = model.base_model.parameters(recurse=False) if tower else ()  # such as a learned separator between tiles
    return [*(parameter for part in tower.values() for parameter in part.parameters()), *loose]


def text_modules(model: Any) -> list[nn.Module]:
    in_tower = {module for part in tower_of(model).values() for module in part.modules()}
    return [module for module in model.modules() if module not in in_tower]


def layers_of(model: Any) -> list[nn.Module]:
    """The language model's repeated blocks, outermost only."""
    modules = text_modules(model)
    marked = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
    if not marked:
        stacks = [module for module in modules if isinstance(module, nn.ModuleList)]
        largest = max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=())
        return [layer for layer in largest if not isinstance(layer, nn.ModuleList)]
    nested = {inner for layer in marked for inner in layer.modules() if inner is not layer}
    return [layer for layer in marked if layer not in nested]


def mlps_of(layers: list[nn.Module]) -> list[nn.Module]:
    names = ("mlp", "feed_forward", "ffn", "shared_mlp")
    return [child for layer in layers for name, child in layer.named_children() if name in names]


def same_input(owner: nn.Module) -> dict[nn.Module, object]:
    """A key that is the same for the modules inside that read one input."""
    return {
        child: (parent, index)
        for parent in owner.modules()
        for name, child in parent.named_children()
        for index, names in enumerate(_SAME_INPUT)
        if name in names
    }


def expert_parameters(model: Any) -> list[nn.Parameter]:
    """The weights of a mixture's routed experts, with those of any adapter on them."""
    return [parameter for name, parameter in model.named_parameters() if ".experts." in name]


def attention_layers(model: Any) -> int:
    """How many layers have softmax attention. A hybrid's others are recurrent."""
    kinds = getattr(model.config.get_text_config(decoder=True), "layer_types", None)
    return sum("attention" in kind and "linear" not in kind for kind in kinds) if kinds else len(layers_of(model))


def text_configs(model: Any) -> list[Any]:
    """Every config object from which the language model reads its attention implementation."""
    configs = [vars(module).get("config") for module in text_modules(model)]
    return list({id(config): config for config in configs if isinstance(config, PreTrainedConfig)}.values())


def end_ids(model: Any) -> list[int]:
    """The tokens at which its own config stops generation."""
    ids = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    if ids is None:
        ids = getattr(model.config.get_text_config(decoder=True), "eos_token_id", None)
    return [token for token in (ids if isinstance(ids, list) else [ids]) if token is not None]


def generation_config_of(model: Any, more_end_ids: Iterable[int | None]) -> GenerationConfig | None:
    """A copy of the model's generation config that also stops at these tokens. None if the model cannot generate."""
    if not model.can_generate():
        return None
    config = copy.deepcopy(model.generation_config)
    more = sorted(int(token) for token in more_end_ids if token is not None)
    ends = list(dict.fromkeys([*end_ids(model), *more]))  # its own stay first, since the first may serve as padding
    if ends and ends != [config.eos_token_id]:
        config.eos_token_id = ends
    return config


def context_length(config: Any) -> int | None:
    text = config.get_text_config(decoder=True)
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")  # the others are MPT's and Whisper's
    length = next((getattr(text, name) for name in names if hasattr(text, name)), None)
    if not isinstance(length, int) or length <= 0:
        return None
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("yarn", "dynamic", "linear"):  # these may stretch a length that the config keeps
        return max(length, int(rope.get("original_max_position_embeddings", length) * (rope.get("factor") or 1)))
    return length


def media_token_ids(config: Any) -> set[int]:
    """Tokens that stand for or frame an image, a video or a sound."""
    kinds = ("image", "video", "audio", "boi", "eoi", "vision_start", "vision_end")
    ids = (getattr(config, f"{kind}_token_{suffix}", None) for kind in kinds for suffix in ("id", "index"))
    return {token for token in ids if isinstance(token, int) and token >= 0}


def is_untouched(module: nn.Module) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return not hooks and "forward" not in vars(module)


def has_one_adapter(layer: LoraLayer) -> bool:
    active = layer.active_adapters
    return not (layer.merged or layer.disable_adapters) and len(active) == 1 and active[0] in layer.lora_A
