"""The start of a run: it decides what to compile, has the fast paths checked, and says which of them it takes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import lightning as L
import torch

from lightning_grpo.data.encoder import PromptEncoder, stop_ids_of
from lightning_grpo.distributed import local
from lightning_grpo.errors import visible
from lightning_grpo.log import log
from lightning_grpo.memory.meter import free_bytes
from lightning_grpo.model.anatomy import expert_parameters
from lightning_grpo.model.dtypes import is_quantised
from lightning_grpo.model.network import Network
from lightning_grpo.ops import compiling
from lightning_grpo.plugin.callback import GRPOCallback
from lightning_grpo.plugin.loops import callbacks_of, is_fitting, prompt_data, ranks_of
from lightning_grpo.policy.policy import Policy
from lightning_grpo.policy.teacher import Teacher
from lightning_grpo.recovery import Recovery
from lightning_grpo.rollout import Rollout

# Compiling is decided by these counts, never by the clock, so that a run repeats.
# Measured on an H100, in seconds. The rest are what one fused layer saves.
COMPILING = {"decoding": 12.0, "update": 12.0, "fla": 240.0}
AN_UPDATE_BY_FLA = 60e-3
A_DECODED_TOKEN = 93e-6
AN_UPDATE = 5e-3  # at least, in launches
AN_ACTIVATION = 0.3e-9  # for each token and unit of the hidden size
GIB = 2**30


def _planned_steps(trainer: L.Trainer) -> float:
    """Of training, or else a validation's batches. Data of unknown length counts as endless in training."""
    data = prompt_data(trainer)
    if not is_fitting(trainer):
        rows = None if data is None else data.feeds["val"].size
        return 1 if data is None or rows is None else rows / (data.val_batch_size or data.batch_size)
    steps = trainer.max_steps if trainer.max_steps >= 0 else math.inf
    rows = None if data is None else data.feeds["train"].size
    if data is None or rows is None or trainer.max_epochs in (None, -1):
        return steps
    rows_a_step = data.batch_size * trainer.world_size * trainer.accumulate_grad_batches
    return min(steps, (trainer.max_epochs or 0) * math.ceil(rows / rows_a_step))


def worth_compiling(trainer: L.Trainer, network: Network, new_tokens: int, step_tokens: float) -> set[str]:
    """Among those of `COMPILING`. `new_tokens` is the longest completion, and `step_tokens` are those of an update."""
    if network.device.type not in compiling.FUSED_DEVICES:
        return set()
    activations = step_tokens * network.base.get_input_embeddings().weight.shape[1]
    saved = {"decoding": new_tokens * A_DECODED_TOKEN}
    if is_fitting(trainer):
        saved["update"] = max(AN_UPDATE, activations * AN_ACTIVATION)
        saved["fla"] = AN_UPDATE_BY_FLA * bool(network.fla_sources)
    layer_steps = _planned_steps(trainer) * len(network.layers)
    return {part for part, seconds in saved.items() if seconds and seconds * layer_steps > COMPILING[part]}


def in_words(size: float) -> str:
    """A number of bytes."""
    for unit, name in ((GIB, "GiB"), (2**20, "MiB")):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size / 2**10:.1f} KiB"


def _describe_model(policy: Policy, trainer: L.Trainer) -> str:
    """The memory is this rank's."""
    base = policy.network.base
    device = policy.network.device
    weights = list(policy.model.parameters())
    count = sum(weight.numel() * (2 * weight.element_size() if is_quantised(weight) else 1) for weight in weights)
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    size = sum(local(weight).nbytes for weight in weights)
    where = f"{trainer.world_size} × {device.type}" if trainer.world_size > 1 else device.type
    trainable = f" of which {trained / 1e6:,.1f}M are trainable" if trained else ""
    if trained and (experts := expert_parameters(base)):
        trainable += " (the experts train)" if any(w.requires_grad for w in experts) else " (the experts are frozen)"
    return (
        f"{visible(str(base.name_or_path or type(base).__name__))}, {count / 1e6:,.1f}M weights{trainable}, "
        f"in {trainer.precision} on {where}. They take {in_words(size)}, and "
        f"{in_words(free_bytes(device, trainer.num_devices))} are free"
    )


def _describe_paths(policy: Policy) -> str:
    """How MLPs may be sliced matters only where they are to be."""
    hidden = () if policy.network.sizes.mlp_slice_tokens else ("MLPs",)
    return "; ".join(f"{part} {path}" for part, path in policy.chosen.items() if part not in hidden)


def announce(trainer: L.Trainer, policy: Policy, teacher: Teacher | None, rollout: Rollout | None) -> None:
    """A later stage of the same command repeats no line."""
    if not trainer.is_global_zero:
        return
    stage = "SFT" if rollout is None else "GRPO"
    paths = _describe_paths(policy) + ("" if rollout is None else f"; generation {rollout.describe()}")
    is_slowed = any(choice.rejected for part, choice in policy.plan.choices.items() if part != "MLPs")
    is_slowed |= rollout is not None and rollout.is_slowed
    if not policy.announced:
        log.info("%s model: %s.", stage, _describe_model(policy, trainer))
    if not policy.announced.startswith(paths):
        (log.warning if is_slowed else log.info)("%s paths: %s.", stage, paths)
        policy.announced = paths
    if teacher is not None and teacher.own_model is None:
        log.info("GRPO teacher: the model as training began.")
    elif teacher is not None:
        model = _describe_model(teacher.frozen, trainer)
        log.info("GRPO teacher: %s. Paths: %s.", model, _describe_paths(teacher.frozen))


def make_plans(trainer: L.Trainer, policy: Policy, teacher: Policy | None, replay_routing: bool = False) -> Recovery:
    """Checks the fast paths of the policy, and of a teacher that is a model of its own."""
    callbacks = callbacks_of(trainer, GRPOCallback)
    ranks = ranks_of(trainer)
    for callback in callbacks:
        callback.before_checks(policy)
    recovery = Recovery(callbacks, policy.network.autocast == torch.float16, policy.sharded)
    float32_head = any(callback.float32_head for callback in callbacks)
    recovery.attempt("start-up", partial(policy.make_plan, ranks, float32_head, replay_routing and is_fitting(trainer)))
    if teacher is not None:
        with torch.inference_mode(False):
            teacher.to(policy.network.device)
        recovery.attempt("start-up", partial(teacher.make_plan, ranks))
    wanted = policy.paths.compile_layers
    if is_fitting(trainer) and ("update" in policy.compiled if wanted is None else wanted):
        for model in (policy,) if teacher is None else (policy, teacher):
            recovery.attempt("start-up", partial(model.fuse, ranks))
    if is_fitting(trainer) and "fla" in policy.compiled:
        recovery.attempt("start-up", partial(policy.try_fla, ranks))
    return recovery


def encoder_for(policy: Policy, processor: Any, tools: Sequence[dict[str, Any]]) -> PromptEncoder:
    encoder = PromptEncoder(processor, policy.network.base, stop_ids_of(policy.network.base, processor), tools)
    encoder.announced = bool(policy.announced)
    return encoder
