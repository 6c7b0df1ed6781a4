"""Writes the model for plain transformers or peft, from a copy: the one in training is never changed."""

import copy
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from peft.utils.integrations import dequantize_bnb_weight
from torch import Tensor

from lightning_grpo import files
from lightning_grpo.distributed.sharding import whole
from lightning_grpo.model.anatomy import transformer_of
from lightning_grpo.model.dtypes import default_float32, is_quantised
from lightning_grpo.model.loading import OWN_BASE

# What an earlier export may have left, and a library would load in place of the new one or on top of it.
MODEL_FILES = (
    r"(adapter_|pytorch_)?model(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?"
    r"|(adapter_|generation_)?config\.json|chat_template\.(jinja|json)"
)


def full_weights(model: Any, trainable_only: bool = False) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Name, the model's own tensor, and its full value. Under FSDP2 all ranks must go through it."""
    buffers = {} if trainable_only else dict(model.named_buffers(remove_duplicate=False))
    persistent = model.state_dict().keys() & buffers.keys()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.requires_grad or not trainable_only:
            if is_quantised(parameter):
                owner = model.get_submodule(name.rpartition(".")[0])
                yield name, parameter, dequantize_bnb_weight(parameter, state=getattr(owner, "state", None))
            else:
                yield name, parameter, whole(parameter.detach())
    for name in sorted(persistent):
        yield name, buffers[name], buffers[name]


def host_state(
    model: Any, keep: bool, trainable_only: bool = False, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """The weights in host memory, on the ranks that `keep` them. Tied weights stay one tensor."""
    copies: dict[int, Tensor] = {}
    state = {}
    for name, own, value in full_weights(model, trainable_only):
        if keep:
            if id(own) not in copies:
                copies[id(own)] = value.to("cpu", dtype if dtype and value.is_floating_point() else value.dtype)
            state[name] = copies[id(own)]
    return state


def merged(model: Any, state: dict[str, Tensor], with_adapter: bool = True) -> Any:
    """A new plain model on the host, with the adapter in `state` folded into its weights, or left out."""
    base, adapter = transformer_of(model), copy.deepcopy(model.active_peft_config)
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
    head, embeddings = result.get_output_embeddings(), result.get_input_embeddings()
    if head is not None:
        tied = tied and torch.equal(head.weight, embeddings.weight)
        result.config.tie_word_embeddings = result.config.get_text_config().tie_word_embeddings = tied
        if tied:
            head.weight = embeddings.weight
        else:
            result.all_tied_weights_keys = {}
    result.generation_config = base.generation_config
    return result


def _save_whole(model: Any, state: dict[str, Tensor], path: Path, dtype: torch.dtype | None) -> None:
    cast: dict[int, Tensor] = {}
    for name, value in state.items():
        narrow = value.to(dtype) if dtype and value.is_floating_point() else value
        state[name] = cast.setdefault(value.data_ptr(), narrow)
    config, before = copy.deepcopy(model.config), vars(model.config).copy()
    try:
        model.save_pretrained(path, state_dict=state)
    finally:
        vars(model.config).update(before)
    # Transformers loads in the config's dtype, which would round the training away if it were the original's.
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype or torch.float32
    config.architectures = [type(model).__name__]
    config.save_pretrained(path)


def _add_base(model: Any, state: dict[str, Tensor], processor: Any, draft: Path, path: Path) -> None:
    """The files that the model came from have another vocabulary, so the adapter gets a base model of its own."""
    base = merged(model, state, with_adapter=False)
    _save_whole(base, base.state_dict(), draft / OWN_BASE, base.get_input_embeddings().weight.dtype)
    processor.save_pretrained(draft / OWN_BASE)
    config = PeftConfig.from_pretrained(str(draft))
    config.base_model_name_or_path = str(path.resolve() / OWN_BASE)
    config.save_pretrained(str(draft))


def export(
    model: Any, processor: Any, path: Path, merge: bool, dtype: torch.dtype | None, resized: bool, write: bool
) -> None:
    """All ranks must call it; those with `write` do."""
    adapter_only = isinstance(model, PeftModel) and not merge
    state = host_state(model, write, adapter_only and not resized, torch.float32 if merge else dtype)
    if not write:
        return
    source = transformer_of(model).name_or_path
    holds_the_base = adapter_only and bool(source) and Path(source).resolve() == path.resolve()
    with files.updating(path, None if holds_the_base else MODEL_FILES) as draft:
        if adapter_only:
            model.save_pretrained(str(draft), state_dict=dict(state), save_embedding_layers=resized)
            if (path / "README.md").exists():  # it may be the user's
                files.remove(draft / "README.md")
            if resized:
                _add_base(model, state, processor, draft, path)
        else:
            if isinstance(model, PeftModel):
                model = merged(model, state)
                state = model.state_dict()
            _save_whole(model, state, draft, dtype)
        processor.save_pretrained(draft)
