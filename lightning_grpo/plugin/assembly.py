"""Puts the parts of a run together, in the order in which Lightning allows it."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_grpo.collect.collector import Collector
from lightning_grpo.collect.lookahead import Lookahead
from lightning_grpo.collect.stages import Stage, Stages
from lightning_grpo.data.encoder import PromptEncoder
from lightning_grpo.data.feed import PromptBatch
from lightning_grpo.data.module import PromptDataModule
from lightning_grpo.data.rows import RowMaker
from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.episodes.runner import Runner
from lightning_grpo.errors import DataError, require
from lightning_grpo.log import log
from lightning_grpo.metrics import Metrics
from lightning_grpo.model import anatomy
from lightning_grpo.model.dtypes import Precision, default_float32, settle_dtypes
from lightning_grpo.model.loading import ModelSource, load_model
from lightning_grpo.plugin.boundary import exception_savers
from lightning_grpo.plugin.callback import Arguments, GRPOCallback
from lightning_grpo.plugin.last_checkpoint import recent_of
from lightning_grpo.plugin.progress import RolloutProgress, total_steps
from lightning_grpo.plugin.sizing import describe_model
from lightning_grpo.policy.policy import Policy
from lightning_grpo.policy.reference import Reference
from lightning_grpo.policy.sharded import ShardedPolicy
from lightning_grpo.policy.teacher import Teacher, adopt_end_tokens
from lightning_grpo.records import Prompt, Row
from lightning_grpo.recovery import Recovery
from lightning_grpo.rewards.scorer import TrainerState
from lightning_grpo.rollout.base import RolloutContext
from lightning_grpo.settings import Paths, Sizes
from lightning_grpo.step import Step
from lightning_grpo.update.updater import Updater


def preview(trainer: L.Trainer) -> dict[str, list[Row]]:
    """For "train" and "val": some rows, the longest among them."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    return {role: feed.preview() for role, feed in data.feeds.items()} if isinstance(data, PromptDataModule) else {}


def rows_of(batch: Any, trainer: L.Trainer, index: int, maker: RowMaker) -> list[Row]:
    """Also takes the batches of a user's own DataLoader."""
    if isinstance(batch, PromptBatch):
        return batch.rows
    if not (isinstance(batch, list) and all(isinstance(record, dict) for record in batch)):
        raise DataError("A batch must be a list of dicts. Use PromptDataModule, or a DataLoader with collate_fn=list.")
    number = trainer.fit_loop.total_batch_idx if trainer.training else index
    size = trainer.world_size
    row_ids = ((number, i * size + trainer.global_rank) for i in range(len(batch)))
    return [maker(r, f"batch {index}, row {i}", Path(), row_id=next(row_ids)) for i, r in enumerate(batch)]


def build_policy(
    source: ModelSource, policy: Policy | None, trainer: L.Trainer | None, sizes: Sizes, paths: Paths, router_loss: bool
) -> Policy:
    """Loads the model, or makes the one in hand fit a new Trainer's precision."""
    strategy = None if trainer is None else trainer.strategy
    precision = Precision() if trainer is None else Precision.named(trainer.precision)
    sharded = isinstance(strategy, ModelParallelStrategy)
    if policy is not None and (trainer is None or sharded == policy.sharded):
        if trainer is not None:
            policy.use_precision(precision)
            policy.paths = paths
            policy.network.router_loss = router_loss
        return policy
    require(policy is None or not policy.sharded, "This module is sharded. Load its checkpoint into a new one.")
    device = torch.device("cpu") if strategy is None else strategy.root_device
    with default_float32():
        on_meta = sharded and strategy is not None and not strategy.is_global_zero
        model = load_model(source, precision, device, on_meta) if policy is None else policy.model
        settle_dtypes(model, precision)
    policy = (ShardedPolicy if sharded else Policy)(model, sizes, paths, precision, router_loss)
    if isinstance(policy, ShardedPolicy) and isinstance(strategy, ModelParallelStrategy):
        policy.shard(strategy.device_mesh["data_parallel"], device)
    return policy


def build_teacher(source: ModelSource, teacher: Teacher | None, policy: Policy, trainer: L.Trainer) -> Teacher:
    if teacher is None and source.name is None:
        shared = set(source.model.parameters()) & set(policy.model.parameters())
        require(not shared, "The teacher shares weights with the policy. Load it by itself, or pass a copy.deepcopy.")
    paths = Paths(compile_head=policy.paths.compile_head)  # a layout that is forced on the policy may not suit it
    frozen = build_policy(source, teacher and teacher.frozen, trainer, policy.network.sizes, paths, False)  # type: ignore[arg-type]
    adopt_end_tokens(policy, frozen, source)
    return Teacher(frozen)


def _stop_ids(model: Any, tokenizer: Any) -> frozenset[int]:
    ids = [*anatomy.end_ids(model), tokenizer.eos_token_id]
    return frozenset(token for token in ids if token is not None)


def _state(trainer: L.Trainer) -> TrainerState:
    batches = trainer.num_training_batches
    share = trainer.fit_loop.epoch_loop.batch_progress.current.completed / batches if batches else 0.0
    steps = total_steps(trainer) if trainer.state.fn == "fit" and trainer.max_steps < 0 else trainer.max_steps
    zero = trainer.is_global_zero, trainer.local_rank == 0
    return TrainerState(trainer.global_step, steps, trainer.current_epoch + share, trainer.max_epochs or 0, *zero)


def _checked_prompts(
    args: Arguments,
    trainer: L.Trainer,
    encoder: PromptEncoder,
    runner: Runner | None,
    teacher: Teacher | None,
    before_checkpoint: bool,
) -> tuple[list[Prompt], int]:
    """The previewed prompts, and the longest sequence that they can lead to. An agent's cannot be known: that is 0."""
    prompts = []
    longest = 0
    episodes = args.episodes
    data = trainer.datamodule  # type: ignore[attr-defined]
    if isinstance(data, PromptDataModule) and not before_checkpoint:
        data.check(training=trainer.state.fn == "fit")
    encode = encoder.before_checkpoint if before_checkpoint else encoder
    for role, rows in preview(trainer).items():
        new_tokens = 1 if args.has_agent else (args.sampling if role == "train" else args.val_sampling).max_new_tokens
        if runner is not None:
            runner.check(rows[0])
        with_images = [row for row in rows if row.images][:4]  # processing these is slow
        for row in [*with_images, *(row for row in rows if not row.images)]:
            if (prompt := encode(episodes.as_chat(row) if episodes else row, new_tokens)) is not None:
                prompts.append(prompt)
                longest = max(longest, len(prompt.ids) + new_tokens)
                if teacher is not None:
                    teacher.check_reads(prompt, [], len(prompt.ids) + new_tokens)
    if not before_checkpoint:
        encoder.announce(prompt.row for prompt in prompts)
    return prompts, 0 if args.has_agent else longest


def recheck_prompts(args: Arguments, trainer: L.Trainer, step: Step) -> None:
    """Under FSDP2 the first check comes before the checkpoint, which decides how prompts are made."""
    if trainer.strategy.restore_checkpoint_after_setup:
        _checked_prompts(args, trainer, step.collector.encoder, None, None, before_checkpoint=False)


def _announce(args: Arguments, trainer: L.Trainer, policy: Policy, teacher: Teacher | None) -> None:
    log.info("GRPO model: %s.", describe_model(policy, trainer))
    paths = *policy.chosen.values(), args.rollout.describe()
    slower = any("(not " in path or "(captured only" in path for path in paths)
    (log.warning if slower else log.info)("GRPO paths: head %s; layout %s; generation %s.", *paths)
    if teacher is not None:
        described = describe_model(teacher.frozen, trainer)
        log.info("GRPO teacher: %s. Head %s; layout %s.", described, *teacher.frozen.chosen.values())


def build_step(
    args: Arguments,
    trainer: L.Trainer,
    policy: Policy,
    reference: Reference | None,
    teacher: Teacher | None,
    model_kwargs: dict[str, Any],
    progress: RolloutProgress,
) -> Step:
    """Checks the prompts, then the model's paths, then starts the engine."""
    base = policy.network.base
    episodes = args.episodes
    ranks = Ranks(trainer.global_rank, trainer.world_size)
    args.check_vocabulary(anatomy.vocabulary_of(base))
    args.scorer.place(policy.network.device)  # before the engine and the tuner see what is free
    stop_ids = _stop_ids(base, anatomy.tokenizer_of(args.processor))
    schemas = episodes.schemas if episodes else ()
    encoder = PromptEncoder(args.processor, base, stop_ids, schemas)
    runner = Runner(episodes, args.scorer.caller.loop, encoder, teacher) if episodes else None
    before_checkpoint = trainer.strategy.restore_checkpoint_after_setup and trainer.state.fn == "fit"
    prompts, longest = _checked_prompts(args, trainer, encoder, runner, teacher, before_checkpoint)

    callbacks = [callback for callback in trainer.callbacks if isinstance(callback, GRPOCallback)]  # type: ignore[attr-defined]
    for callback in callbacks:
        callback.before_checks(policy)
    recovery = Recovery(callbacks, policy.network.autocast == torch.float16, policy.sharded)
    with torch.inference_mode(False):
        recovery.attempt("start-up", partial(policy.choose_paths, ranks, any(c.float32_head for c in callbacks)))
        if teacher is not None:
            teacher.frozen.to(policy.network.device)
            recovery.attempt("start-up", partial(teacher.frozen.choose_paths, ranks, False))

    image_ids = encoder.tokenizer.encode(encoder.image_token, add_special_tokens=False) if encoder.sees else ()
    unknown_ids = teacher.unknown_ids(policy) if teacher else ()
    banned = frozenset(anatomy.media_token_ids(base.config).union(image_ids, unknown_ids) - stop_ids)
    lags = args.max_staleness > 0 and trainer.state.fn == "fit"
    overlapped = lags and args.rollout.concurrent
    # Neither a tokenizer nor a progress bar can be shared with another thread.
    processor, shown = (copy.deepcopy(args.processor), lambda _: None) if overlapped else (args.processor, progress)
    folder = Path() if "://" in trainer.default_root_dir else Path(trainer.default_root_dir)
    args.rollout.setup(
        RolloutContext(policy, processor, stop_ids, banned, ranks, model_kwargs, longest, shown, overlapped, folder)
    )
    if trainer.is_global_zero:
        _announce(args, trainer, policy, teacher)
    saves = bool(exception_savers(trainer) or recent_of(trainer))
    device = policy.network.device
    stages = Stages(Stage("generation", device, overlapped), Stage("reward", device, lags), ranks, fail_together=saves)
    encoders = encoder, PromptEncoder(processor, base, stop_ids, schemas) if overlapped else encoder
    collector = Collector(args, policy, ranks, *encoders, recovery, partial(_state, trainer), stages, runner)
    updater = Updater(args, policy, reference, teacher, ranks, recovery, Metrics())
    return Step(collector, Lookahead(collector, trainer) if lags else None, updater, prompts)
