"""Puts the parts of a run together, in the order in which Lightning allows it."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_grpo.data import PromptDataModule
from lightning_grpo.data.encoder import PromptEncoder
from lightning_grpo.data.feed import PromptBatch
from lightning_grpo.data.rows import RowMaker
from lightning_grpo.errors import DataError, require
from lightning_grpo.log import log
from lightning_grpo.model import anatomy
from lightning_grpo.model.dtypes import Precision, default_float32, settle_dtypes
from lightning_grpo.model.loading import load_model
from lightning_grpo.policy.policy import Policy
from lightning_grpo.policy.sharded import ShardedPolicy
from lightning_grpo.records import Prompt, Row
from lightning_grpo.rewards.scorer import TrainerState
from lightning_grpo.rollout import RolloutContext
from lightning_grpo.training.collector import Collector
from lightning_grpo.training.progress import RolloutProgress

if TYPE_CHECKING:
    from lightning_grpo.module import GRPOModule


def preview(trainer: L.Trainer) -> dict[str, list[Row]]:
    """For "train" and "val": some rows, the longest among them."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    return {role: feed.preview() for role, feed in data.feeds.items()} if isinstance(data, PromptDataModule) else {}


def rows_of(batch: Any, trainer: L.Trainer, index: int) -> list[Row]:
    """Also takes the batches of a user's own DataLoader."""
    if isinstance(batch, PromptBatch):
        return batch.rows
    if not (isinstance(batch, list) and all(isinstance(record, dict) for record in batch)):
        raise DataError("A batch must be a list of dicts. Use PromptDataModule, or a DataLoader with collate_fn=list.")
    return [
        RowMaker()(
            record,
            f"batch {index}, row {i}",
            Path(),
            serial=(
                trainer.fit_loop.total_batch_idx if trainer.training else index,
                i * trainer.world_size + trainer.global_rank,
            ),
        )
        for i, record in enumerate(batch)
    ]


def build_policy(module: "GRPOModule", trainer: L.Trainer | None) -> Policy:
    """Loads the model, or makes the one in hand fit a new Trainer's precision."""
    strategy = None if trainer is None else trainer.strategy
    precision = Precision() if trainer is None else Precision.named(trainer.precision)
    sharded = isinstance(strategy, ModelParallelStrategy)
    if (policy := module.policy) is not None:
        if trainer is None:
            return policy
        require(sharded or not policy.sharded, "This module is sharded. Load its checkpoint into a new one.")
        if sharded == policy.sharded:
            if not sharded:
                settle_dtypes(policy.model, precision)
            if policy.network.gathered_dtype in (None, precision.autocast):
                policy.network.autocast = precision.autocast
            else:
                log.warning("This module was sharded to compute in %s, and keeps to that.", policy.network.autocast)
            return policy
    device = torch.device("cpu") if strategy is None else strategy.root_device
    with default_float32():
        skeleton = sharded and strategy is not None and not strategy.is_global_zero
        options = module.model_kwargs, module.lora, module.train_vision, precision, device, skeleton
        model = load_model(module.source, *options) if policy is None else policy.model
        settle_dtypes(model, precision)
    policy = (ShardedPolicy if sharded else Policy)(model, module.sizes, module.paths, precision)
    policy.network.router_loss = module.loss.router_aux_loss_coef > 0
    if isinstance(policy, ShardedPolicy) and isinstance(strategy, ModelParallelStrategy):
        policy.shard(strategy.device_mesh["data_parallel"], device)
    return policy


def _stop_ids(model: Any, tokenizer: Any) -> frozenset[int]:
    own = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    if own is None:
        own = getattr(model.config.get_text_config(decoder=True), "eos_token_id", None)
    return frozenset(
        token for token in [*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id] if token is not None
    )


def _state(trainer: L.Trainer) -> TrainerState:
    batches = trainer.num_training_batches
    share = trainer.fit_loop.epoch_loop.batch_progress.current.completed / batches if batches else 0.0
    steps = trainer.max_steps
    if steps < 0 and trainer.state.fn == "fit" and batches != float("inf") and (trainer.max_epochs or 0) > 0:
        steps = -(-int(batches) // trainer.accumulate_grad_batches) * (trainer.max_epochs or 0)
    zero = trainer.is_global_zero, trainer.local_rank == 0
    return TrainerState(trainer.global_step, steps, trainer.current_epoch + share, trainer.max_epochs or 0, *zero)


def build_collector(module: "GRPOModule", policy: Policy, progress: RolloutProgress) -> tuple[Collector, list[Prompt]]:
    """Checks the prompts, then the model's paths, then starts the engine. Also returns the prompts that it checked."""
    base, trainer, episodes = policy.network.base, module.trainer, module.episodes
    sees = bool(anatomy.tower_of(base))
    encoder = PromptEncoder(
        module.processor, base.config, sees, anatomy.context_length(base.config), episodes.schemas if episodes else ()
    )
    prompts, max_length = [], 0
    for role, rows in module.preview.items():
        new_tokens = (module.sampling if role == "train" else module.val_sampling).max_new_tokens
        if episodes is not None:
            episodes.check(encoder, rows[0])
        with_images = [row for row in rows if row.images][:4]  # processing these is slow
        for row in [*with_images, *(row for row in rows if not row.images)]:
            if (prompt := encoder(episodes.as_chat(row) if episodes else row, new_tokens)) is not None:
                prompts.append(prompt)
                max_length = max(max_length, len(prompt.ids) + new_tokens)

    for adjust in module.before_checks:
        adjust(policy)
    module.recovery.fp16, module.recovery.sharded = policy.network.autocast == torch.float16, policy.sharded
    with torch.inference_mode(False):
        module.recovery.attempt("start-up", partial(policy.choose_paths, module.ranks))
    banned = anatomy.media_token_ids(base.config) | (
        set(encoder.tokenizer.encode(encoder.image_token, add_special_tokens=False)) if sees else set()
    )
    stop_ids = _stop_ids(base, encoder.tokenizer)
    context = RolloutContext(
        policy,
        module.processor,
        stop_ids,
        frozenset(banned - stop_ids),
        module.ranks,
        module.model_kwargs,
        max_length,
        progress,
    )
    module.rollout.setup(context)
    if trainer.is_global_zero:
        paths = *policy.chosen.values(), module.rollout.describe()
        slower = any("(not " in path or "(captured only" in path for path in paths)
        (log.warning if slower else log.info)("GRPO paths: head %s; layout %s; generation %s.", *paths)
    collector = Collector(
        module.rollout, encoder, module.scorer, module.loss, episodes, module.recovery, partial(_state, trainer)
    )
    return collector, prompts
