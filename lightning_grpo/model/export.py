"""Writes the model for plain transformers or peft, from a copy: the one in training is never changed."""

import copy
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from torch import Tensor
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from lightning_grpo import files
from lightning_grpo.errors import SettingError, require
from lightning_grpo.model import origin, quantisation
from lightning_grpo.model.anatomy import architectures_of, generation_config_of, tokenizer_of, transformer_of
from lightning_grpo.model.dtypes import default_float32, never_narrowed
from lightning_grpo.model.loading import OWN_BASE, chooses_files
from lightning_grpo.model.weights import host_state
from lightning_grpo.ops.shadow import shadow

# Of the layers for multi-token prediction: files hold them for speculative decoding, and training skips them.
_COUNTS = ("mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules", "num_nextn_predict_layers")
# What an earlier export may have left, and a library would load in place of the new one or on top of it.
MODEL_FILES = (
    r"(adapter_|pytorch_)?model(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?"
    r"|(adapter_|generation_)?config\.json|chat_template\.(jinja|json)"
)


def _declared(config: Any) -> list[tuple[Any, str]]:
    """The config objects and fields that count such layers."""
    parts = config, config.get_text_config(decoder=True)
    return [(part, name) for part in parts for name in _COUNTS if vars(part).get(name)]


def _is_draft(name: str, depth: int | None) -> bool:
    """They are named for their purpose, or numbered on from the model's last layer."""
    numbered = re.match(r"(?:model\.)?(?:language_model\.)?layers\.(\d+)\.", name)
    past_the_last = numbered is not None and depth is not None and int(numbered[1]) >= depth
    return past_the_last or re.search(r"(^|\.)mtp", name) is not None


def carry_over(base: Any, options: dict[str, Any], config: Any) -> dict[str, Tensor]:
    """The draft layers in the files of `base`. If they cannot go into an export, `config` stops declaring them."""
    if any(_is_draft(name, None) for name, _ in base.named_parameters()):
        return {}  # this model has loaded them, and saves them itself
    stored = origin.stored_config(base, options)
    weights = {}
    if stored is not None and not quantisation.settings_in(stored) and not origin.was_resized(base, options):
        texts = [part.get_text_config(decoder=True) for part in (stored, config)]
        depth = max(text.num_hidden_layers for text in texts) if _declared(stored) else None
        files = origin.stored_weights(base, options)
        weights = {name: value for name, value in files.items() if _is_draft(name, depth)}
    if not weights:
        for part, name in _declared(config):
            setattr(part, name, 0)
    return weights


def merged(model: Any, state: dict[str, Tensor], with_adapter: bool = True) -> Any:
    """A new plain model on the host, with the adapter in `state` folded into its weights, or left out."""
    base = transformer_of(model)
    adapter = copy.deepcopy(model.active_peft_config)
    config = copy.deepcopy(base.config)
    vars(config).pop("quantization_config", None)
    adapter.init_lora_weights = True  # the other ways to start would read weights that are not there yet
    with torch.device("meta"), default_float32():
        twin = get_peft_model(type(base)(config), adapter, model.active_adapter, low_cpu_mem_usage=True)
    # Clones, since merging works in place and a value may be the model's own tensor, or be tied.
    twin.load_state_dict({name: state.pop(name).clone() for name in twin.state_dict()}, assign=True)
    tied = getattr(config, "tie_word_embeddings", False)  # peft unsets it, since the clones share no memory
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Input and output embeddings are no longer tied")
        result = twin.merge_and_unload() if with_adapter else twin.unload()
    head = result.get_output_embeddings()
    embeddings = result.get_input_embeddings()
    if head is not None:
        tied = tied and torch.equal(head.weight, embeddings.weight)
        result.config.tie_word_embeddings = result.config.get_text_config().tie_word_embeddings = tied
        if tied:
            head.weight = embeddings.weight
        else:
            result.all_tied_weights_keys = {}
    if base.can_generate():
        result.generation_config = base.generation_config
    return result


def merged_or_refused(model: Any, state: dict[str, Tensor]) -> Any:
    try:
        return merged(model, state)
    except (ValueError, RuntimeError) as error:
        raise SettingError(f"This adapter cannot be merged. Export it without merge. The cause: {error!r}") from error


def require_writable_weights(model: Any) -> None:
    method = quantisation.method_of(quantisation.settings_in(transformer_of(model).config))
    way_out = "Export the adapter alone, or give the unquantised checkpoint as the model."
    require(method == quantisation.BITSANDBYTES, f"Weights in {method} cannot be written out. {way_out}")


def _save_whole(
    model: Any, state: dict[str, Tensor], path: Path, dtype: torch.dtype | None, options: dict[str, Any]
) -> None:
    uncast = never_narrowed(model, dtype)
    cast: dict[int, Tensor] = {}
    for name, value in state.items():
        narrow = value.to(dtype) if dtype and value.is_floating_point() and name not in uncast else value
        state[name] = cast.setdefault(value.data_ptr(), narrow)
    config = copy.deepcopy(model.config)
    state |= carry_over(model, options, config)
    with shadow(model, config=copy.deepcopy(config), generation_config=GenerationConfig()):
        model.save_pretrained(path, state_dict=state)
    # Transformers loads in the config's dtype, which would round the training away if it were the original's.
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype or torch.float32
    config.architectures = architectures_of(model)
    config.save_pretrained(path)


def _name_base(draft: Path, folder: Path, **settings: Any) -> None:
    """Peft looks for a relative path in the reader's working directory, so the adapter names an absolute one."""
    config = PeftConfig.from_pretrained(str(draft))
    vars(config).update(settings, base_model_name_or_path=str(folder.resolve()))
    config.save_pretrained(str(draft))


def _add_base(model: Any, state: dict[str, Tensor], draft: Path, path: Path, options: dict[str, Any]) -> None:
    """Gives the adapter in `draft` a base model of its own."""
    base = merged(model, state, with_adapter=False)
    _save_whole(base, base.state_dict(), draft / OWN_BASE, base.get_input_embeddings().weight.dtype, options)
    settings: dict[str, Any] = {"revision": None}
    if isinstance(getattr(model.active_peft_config, "init_lora_weights", None), str):
        settings["init_lora_weights"] = True  # what a start such as PiSSA takes from the base is gone from this one
    _name_base(draft, path / OWN_BASE, **settings)


def export(
    model: Any,
    processor: Any,
    path: Path,
    merge: bool,
    dtype: torch.dtype | None,
    resized: bool,
    write: bool,
    *,
    edited: bool = False,
    options: dict[str, Any] | None = None,
    card: str | None = None,
    stop_ids: Iterable[int] = (),
) -> None:
    """All ranks must call it; those with `write` do.

    An adapter gets a base model of its own unless the name of the model's files is enough to load the same again.
    `resized` and `edited` say that the vocabulary or the frozen weights differ. `options` are `from_pretrained`'s.
    `stop_ids` are those at which training stopped, besides the model's and the tokenizer's.
    """
    base = transformer_of(model)
    options = options or {}
    has_adapter = isinstance(model, PeftModel)
    adapter_only = has_adapter and not merge
    differs = resized or edited or chooses_files(options)
    own_base = adapter_only and (differs or bool(origin.config_overrides(base, options)))
    if has_adapter and (merge or own_base):
        require_writable_weights(model)
    if adapter_only:
        frozen = {name for name, value in model.state_dict(keep_vars=True).items() if not value.requires_grad}
        state = host_state(model, write, not own_base, dtype, uncast=frozen)
    elif has_adapter:
        state = host_state(model, write, dtype=torch.float32)
    else:
        state = host_state(model, write, dtype=dtype, uncast=never_narrowed(base, dtype))
    if not write:
        return
    generation = generation_config_of(base, [tokenizer_of(processor).eos_token_id, *stop_ids])
    with files.updating(path, MODEL_FILES) as draft:
        if adapter_only:
            model.save_pretrained(str(draft), state_dict=dict(state), save_embedding_layers=resized)
            files.remove(draft / "README.md")  # peft's
            if own_base:
                _add_base(model, state, draft, path, options)
            elif os.path.isdir(base.name_or_path):
                _name_base(draft, Path(base.name_or_path))
        else:
            if has_adapter:
                model = merged_or_refused(model, state)
                state = model.state_dict()
            _save_whole(model, state, draft, dtype, options)
        for folder in [draft, draft / OWN_BASE] if own_base else [draft]:
            processor.save_pretrained(folder)
            if generation is not None:  # its `save_pretrained` refuses settings that merely have no effect
                generation.to_json_file(folder / GENERATION_CONFIG_NAME)
        if card is not None:
            (draft / "README.md").write_text(card, encoding="utf-8")
