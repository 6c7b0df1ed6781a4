"""What a checkpoint says about itself, and which ones fit a module."""

import json
import os
from collections.abc import Mapping
from os import PathLike
from typing import Any

import torch
from peft import PeftModel, get_peft_config
from transformers import AddedToken

from lightning_grpo.checkpoint import old_formats, storage
from lightning_grpo.distributed import whole
from lightning_grpo.errors import require
from lightning_grpo.model.anatomy import tokenizer_of, transformer_of, vocabulary_of
from lightning_grpo.model.dtypes import is_quantised
from lightning_grpo.model.loading import ModelSource, is_adapter
from lightning_grpo.policy.policy import Policy
from lightning_grpo.redaction import without_secrets

KEY = "lightning_grpo"
FORMAT = 4
PREFIX = "policy.model."

# Adapter settings that change what the same weights compute.
ADAPTER_FIELDS = ("peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "alpha_pattern")


def plain(value: Any) -> Any:
    """The value in types that `weights_only=True` can load."""

    def simpler(item: Any) -> Any:
        if isinstance(item, set):
            return sorted(item)
        return item.to_dict() if hasattr(item, "to_dict") else str(item).removeprefix("torch.")

    return json.loads(json.dumps(value, default=simpler, skipkeys=True))


def fingerprint(model: Any, kept: list[str]) -> dict[str, list[float]]:
    """A few frozen values. Two models of one shape differ in them; one model in two dtypes hardly does.

    Under FSDP2 all ranks must call it.
    """
    frozen = [(name, p) for name, p in model.named_parameters() if not p.requires_grad and not is_quantised(p)]
    frozen = [(name, p) for name, p in frozen if name not in kept]
    picked = [*frozen[:1], *frozen[1 :: max(1, len(frozen) // 16)], *[x for x in frozen if x[1].ndim == 1][-4:]]
    return {name: whole(p.detach()).flatten()[-8:].float().tolist() for name, p in picked}


def identity(policy: Policy, resized: bool) -> dict[str, Any]:
    """Which model this is, and which of its weights a checkpoint must hold."""
    model = policy.model
    base = policy.network.base
    ends = [base.get_input_embeddings(), base.get_output_embeddings()] if resized else []
    changed = {id(p) for end in ends if end is not None for p in end.parameters() if not p.requires_grad}
    kept = [name for name, p in model.named_parameters(remove_duplicate=False) if id(p) in changed]
    return {
        "name": str(base.name_or_path),
        "architecture": type(base).__name__,
        "adapter": plain(model.active_peft_config.to_dict()) if isinstance(model, PeftModel) else None,
        "trainable": {name: list(parameter.shape) for name, parameter in policy.trainable().items()},
        "frozen": fingerprint(model, kept) if isinstance(model, PeftModel) else {},
        "vocabulary": vocabulary_of(base),
        "kept": kept,  # frozen, but not what the base model's files hold
    }


def header(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    require(KEY in checkpoint, "This checkpoint is not lightning_grpo's. To start from a model, pass it as model=.")
    found = checkpoint[KEY]["format"]
    newer = f"This checkpoint has format {found}, and this release reads up to {FORMAT}. Upgrade."
    require(found <= FORMAT, newer)
    if found < FORMAT:
        old_formats.upgrade(checkpoint, checkpoint[KEY])  # type: ignore[arg-type]
        checkpoint[KEY]["format"] = FORMAT
    return checkpoint[KEY]


def check_fits(checkpoint: Mapping[str, Any], ours: dict[str, Any]) -> None:
    theirs = header(checkpoint)["identity"]

    def title(who: dict[str, Any]) -> str:
        adapter = "no adapter" if who["adapter"] is None else f"an adapter of rank {who['adapter'].get('r')}"
        return f"{who['name'] or 'an unnamed model'} ({who['architecture']}) with {adapter}"

    def refuse_unless(holds: bool, difference: str) -> None:
        mismatch = f"The checkpoint is for {title(theirs)}, and this module has {title(ours)}: {difference}."
        require(holds, f"{mismatch} Use the model and the lora settings of the run that wrote it.")

    refuse_unless(theirs["architecture"] == ours["architecture"], "the architectures differ")
    saved = theirs["vocabulary"] or ours["vocabulary"]
    now = ours["vocabulary"]
    refuse_unless(saved == now, f"the embeddings were for {saved} tokens and are for {now}")
    for name in ADAPTER_FIELDS:
        saved, now = ((who["adapter"] or {}).get(name) for who in (theirs, ours))
        refuse_unless(saved == now, f"the adapter's {name} was {saved} and is {now}")
    for name in sorted(theirs["trainable"].keys() | ours["trainable"].keys()):
        saved = theirs["trainable"].get(name, "not trained")
        now = ours["trainable"].get(name, "not trained")
        refuse_unless(saved == now, f"{name} was {saved} and is {now}")
    for name in sorted(theirs["frozen"].keys() & ours["frozen"].keys()):
        saved, now = (torch.tensor(who["frozen"][name], dtype=torch.float32) for who in (theirs, ours))
        refuse_unless(torch.allclose(saved, now, rtol=2**-7, atol=1e-6), f"the frozen weight {name} differs")
    if "state_dict" in checkpoint:
        missing = [name for name in ours["trainable"] if PREFIX + name not in checkpoint["state_dict"]]
        require(not missing, f"The checkpoint lacks {len(missing)} trained weights, as {missing[:1]}. Use another.")


def drop_frozen(state: dict[str, Any], prefix: str, policy: Policy, also: list[str]) -> None:
    """With an adapter, the base model comes from its own files."""
    if isinstance(policy.model, PeftModel):
        weights = policy.model.named_parameters(remove_duplicate=False)
        kept = {prefix + PREFIX + name for name, weight in weights if weight.requires_grad or name in also}
        for key in [key for key in state if key.startswith(prefix + PREFIX) and key not in kept]:
            del state[key]


def check_keys(given: Mapping[str, Any], saved: Mapping[str, Any], every: Mapping[str, Any]) -> None:
    """A strict load needs what this module would save, and takes nothing that it lacks. The reference is optional."""
    missing, unexpected = (
        sorted(key for key in keys if not key.startswith("reference."))
        for keys in (saved.keys() - given.keys(), given.keys() - every.keys())
    )
    if missing or unexpected:
        lacks = f"This state dict does not fit the module. Missing keys: {missing[:3]} of {len(missing)}."
        raise RuntimeError(f"{lacks} Unexpected keys: {unexpected[:3]} of {len(unexpected)}.")


def recipe(source: ModelSource, processor: Any) -> dict[str, Any]:
    """How to build the model again. It holds no access token."""
    base = transformer_of(source.model) if source.name is None else None
    options = {name: value for name, value in source.options.items() if name != "device_map"}
    if base is not None and getattr(base.config, "quantization_config", None):
        options["quantization_config"] = base.config.quantization_config
    model = source.name if base is None else str(base.name_or_path)
    name = processor if isinstance(processor, str) else tokenizer_of(processor).name_or_path
    name = None if name == model else name or None
    arguments = {"model": model, "processor": name, "model_kwargs": options, "train_vision": source.train_vision}
    return without_secrets(plain(arguments))


def tokenizer_changes(processor: Any) -> dict[str, Any]:
    """What users change in a loaded tokenizer, and the files that it is named after would not bring back."""
    tokenizer = tokenizer_of(processor)
    added = [token.__getstate__() for _, token in sorted(tokenizer.added_tokens_decoder.items())]
    return plain({"added": added, "special": tokenizer.special_tokens_map, "template": processor.chat_template})


def restore_tokenizer(processor: Any, saved: dict[str, Any]) -> None:
    tokenizer = tokenizer_of(processor)
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([AddedToken(**token) for token in saved["added"] if token["content"] not in known])
    for role, token in saved["special"].items():
        setattr(tokenizer, role, token)
    processor.chat_template = saved["template"]


def arguments_for(checkpoint: Mapping[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """`GRPOModule`'s arguments for the model in a checkpoint."""
    saved = header(checkpoint)
    arguments = dict(saved["source"])
    if not os.path.isdir(arguments["model"]) and os.path.isdir(saved["job"].get("model", "")):
        arguments["model"] = saved["job"]["model"]  # the run gave a relative path, from another working directory
    if not isinstance(given.get("model", ""), str | PathLike):
        del arguments["model_kwargs"]
    elif arguments["model_kwargs"].get("trust_remote_code"):  # running a repository's code is for the user to allow
        arguments["model_kwargs"] = arguments["model_kwargs"] | {"trust_remote_code": None}
    arguments |= given
    model = arguments["model"]
    adapter = saved["identity"]["adapter"]
    require(model != "", "The checkpoint's model was passed in loaded and has no name. Give its folder as model.")
    has_adapter = isinstance(model, PeftModel) or (
        isinstance(model, str | PathLike) and is_adapter(str(model), arguments["model_kwargs"])
    )
    if adapter is not None and not has_adapter and "lora" not in arguments:
        arguments["lora"] = get_peft_config(adapter)
    return arguments


def read_header(path: Any) -> dict[str, Any]:
    return header(storage.read_checkpoint(path, weights=False))
