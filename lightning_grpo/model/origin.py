"""Compares a model with the files that it is named after, which is all that peft or vLLM would load.

Nothing is downloaded. Where the files are gone, or in a cache that only the user knows, no difference is found.
"""

import copy
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import GenerationConfig
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from lightning_grpo.distributed import whole
from lightning_grpo.errors import require
from lightning_grpo.model import anatomy, quantisation
from lightning_grpo.model.anatomy import generation_config_of, transformer_of
from lightning_grpo.model.dtypes import HALF, is_quantised
from lightning_grpo.model.loading import PLAIN_INITS, ModelSource, file_options
from lightning_grpo.model.weights import in_checkpoint_form, name_without_adapter

# Fields of a config that leave the logits alone, and the vocabulary's size, which `was_resized` covers.
_INERT_FIELDS = re.compile(
    r"_.*|architectures|auto_map|(torch_)?dtype|transformers_version|quantization_config|use_cache|return_dict"
    r"|output_(attentions|hidden_states|router_logits)|(pad|bos|eos)_token_id|.*(dropout|pdrop)|id2label|label2id"
    r"|vocab_size"
)


def _local(options: dict[str, Any]) -> dict[str, Any]:
    return file_options(options) | {"local_files_only": True}


def stored_config(model: Any, options: dict[str, Any]) -> Any:
    """The config in the model's files, or None. `options` are those of `from_pretrained`."""
    base = anatomy.transformer_of(model)
    if _stored_file(base, "config.json", options) is None:
        return None
    return type(base.config).from_pretrained(base.name_or_path, **_local(options))


def _stored_file(base: Any, name: str, options: dict[str, Any]) -> str | None:
    if not base.name_or_path:
        return None
    try:
        return cached_file(base.name_or_path, name, **_local(options))
    except OSError:
        return None


def stored_weights(model: Any, options: dict[str, Any]) -> dict[str, Tensor]:
    """The tensors in the model's files, mapped into memory and not yet read."""
    base = anatomy.transformer_of(model)
    for name in ("model.safetensors", "pytorch_model.bin"):
        if path := _stored_file(base, name, options):
            return load_state_dict(path)
        if index := _stored_file(base, f"{name}.index.json", options):
            shards = set(json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"].values())
            paths = filter(None, (_stored_file(base, shard, options) for shard in sorted(shards)))
            return {key: value for path in paths for key, value in load_state_dict(path).items()}
    return {}


def was_resized(model: Any, options: dict[str, Any]) -> bool:
    """Whether the files have another vocabulary."""
    stored = stored_config(model, options)
    if stored is None:
        return False
    configs = stored, anatomy.transformer_of(model).config
    return len({getattr(config.get_text_config(decoder=True), "vocab_size", None) for config in configs}) > 1


def _changed_fields(config: Any, stored: Any) -> dict[str, Any]:
    ours = json.loads(config.to_json_string(use_diff=False))
    theirs = json.loads(stored.to_json_string(use_diff=False))
    changes = {}
    for name in sorted(ours.keys() & theirs.keys()):
        if name in config.sub_configs and ours[name] and theirs[name]:
            if inner := _changed_fields(getattr(config, name), getattr(stored, name)):
                changes[name] = inner
        elif ours[name] != theirs[name] and not _INERT_FIELDS.fullmatch(name):
            changes[name] = ours[name]
    return changes


def config_overrides(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The arguments that make `from_pretrained` turn the files' config into the model's, such as other RoPE scaling."""
    base = anatomy.transformer_of(model)
    stored = stored_config(base, options)
    if stored is None or not _changed_fields(base.config, stored):
        return {}
    with torch.device("meta"):  # some models change their config as they are built
        built = type(base)(copy.deepcopy(stored))
    return _changed_fields(base.config, built.config)


def _frozen_weights(model: Any, resized: bool) -> Iterator[tuple[str, Tensor]]:
    """Those that should be the files' own, by their names without the adapter."""
    base = anatomy.transformer_of(model)
    ends = [base.get_input_embeddings(), base.get_output_embeddings()] if resized else []
    skipped = {id(weight) for end in ends if end is not None for weight in end.parameters()}
    starts_plainly = getattr(model.active_peft_config, "init_lora_weights", True) in PLAIN_INITS
    for name, weight in (*base.named_parameters(), *base.named_buffers()):
        plain_name = name_without_adapter(name)
        changed_by_adapter = not starts_plainly and ".base_layer." in name
        incomparable = is_quantised(weight) or changed_by_adapter or id(weight) in skipped
        if plain_name and not weight.requires_grad and not incomparable:
            yield plain_name, whole(weight.detach())


def _same_but_for_dtype(ours: Tensor, stored: Tensor) -> bool:
    stored = stored.to(ours.device)
    return any(torch.equal(ours, stored.to(dtype).to(ours.dtype)) for dtype in (stored.dtype, *HALF))


def has_edited_weights(model: Any, options: dict[str, Any]) -> bool:
    """Whether the frozen weights under an adapter differ from the files', as after an earlier adapter was merged.

    It reads the files through. Under FSDP2 all ranks must call it.
    """
    if not isinstance(model, PeftModel):
        return False
    base = anatomy.transformer_of(model)
    config = stored_config(base, options)
    comparable = config is not None and not quantisation.settings_in(config)
    stored = stored_weights(base, options) if comparable else {}
    edited = False
    for part in in_checkpoint_form(base, _frozen_weights(model, was_resized(base, options))):
        for name, ours in part.items():
            theirs = stored.get(name, stored.get(name.removeprefix(f"{base.base_model_prefix}.")))
            edited = edited or (theirs is not None and not _same_but_for_dtype(ours, theirs))
    return edited


def record_changes(model: Any, options: dict[str, Any], edited: bool, stop_ids: Iterable[int] = ()) -> dict[str, Any]:
    """For a checkpoint. `edited` says that the frozen weights differ from the files'. `stop_ids` are the sampling's."""
    base = transformer_of(model)
    config = generation_config_of(base, stop_ids)
    generation = None if config is None else json.loads(config.to_json_string())
    return {"config": config_overrides(base, options), "generation_config": generation, "edited": edited}


def source_for(source: ModelSource, recorded: dict[str, Any], given_again: bool) -> ModelSource:
    """The source that builds the recorded model. `given_again` says that the user has chosen its base."""
    require(
        given_again or not recorded.get("edited"),
        f"This checkpoint's adapter was trained on frozen weights that differ from those of {source.name}. Give that "
        "changed model, or a folder with it, as model. An export of the run has one, named base_model.",
    )
    return replace(source, config_overrides=recorded.get("config", {}))


def restore_generation_config(model: Any, recorded: dict[str, Any]) -> None:
    if recorded.get("generation_config") is not None:
        transformer_of(model).generation_config = GenerationConfig.from_dict(recorded["generation_config"])
