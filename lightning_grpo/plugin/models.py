"""Loads the policy and the teacher as a Trainer's strategy and precision need them."""

from typing import Any
from weakref import WeakSet

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from peft import LoraConfig, PeftModel

from lightning_grpo.distributed import Ranks
from lightning_grpo.errors import require
from lightning_grpo.model.dtypes import Precision, default_float32, settle_dtypes
from lightning_grpo.model.export import merged_or_refused, require_writable_weights
from lightning_grpo.model.loading import ModelSource, load_model
from lightning_grpo.model.weights import host_state
from lightning_grpo.plugin.ownership import on_first_rank
from lightning_grpo.policy.policy import Policy
from lightning_grpo.policy.sharded import ShardedPolicy
from lightning_grpo.policy.teacher import Teacher, adopt_end_tokens
from lightning_grpo.settings import Paths, Sizes

# FSDP2 shards a model once, with its policy as the root. A module that is given that model goes on with that policy.
_sharded_policies: WeakSet[ShardedPolicy] = WeakSet()


def build_policy(
    source: ModelSource, policy: Policy | None, trainer: L.Trainer | None, sizes: Sizes, paths: Paths, router_loss: bool
) -> Policy:
    """Loads the model, or makes the one in hand fit a new Trainer."""
    if policy is None:
        policy = next((one for one in _sharded_policies if one.model is source.model), None)
        if policy is not None:
            require(source.lora is None, "This model is sharded, so it takes no new adapter. Give an export of it.")
            policy.network.sizes = sizes
    if policy is not None and trainer is None:
        return policy
    strategy = None if trainer is None else trainer.strategy
    precision = Precision() if trainer is None else Precision.named(trainer.precision)
    if policy is not None and policy.sharded == isinstance(strategy, ModelParallelStrategy):
        policy.use_precision(precision)
        policy.paths = paths
        policy.network.router_loss = router_loss
        return policy
    require(policy is None or not policy.sharded, "This module is sharded. Load its checkpoint into a new one.")
    device = torch.device("cpu") if strategy is None else strategy.root_device
    on_meta = isinstance(strategy, ModelParallelStrategy) and not strategy.is_global_zero
    with default_float32():
        model = load_model(source, precision, device, on_meta) if policy is None else policy.model
        settle_dtypes(model, precision)
    if not isinstance(strategy, ModelParallelStrategy):
        return Policy(model, sizes, paths, precision, router_loss)
    sharded = ShardedPolicy(model, sizes, paths, precision, router_loss)
    sharded.shard(strategy.device_mesh["data_parallel"], device)
    _sharded_policies.add(sharded)
    return sharded


def build_teacher(source: ModelSource, teacher: Teacher | None, policy: Policy, trainer: L.Trainer) -> Teacher:
    if teacher is None and source.name is None:
        shared = set(source.model.parameters()) & set(policy.model.parameters())
        require(not shared, "The teacher shares weights with the policy. Load it by itself, or pass a copy.deepcopy.")
    # A layout that is forced on the policy may not suit the teacher.
    paths = Paths(compile_head=policy.paths.compile_head, compile_layers=policy.paths.compile_layers)
    in_hand = None if teacher is None else teacher.frozen
    frozen = build_policy(source, in_hand, trainer, policy.network.sizes, paths, router_loss=False)
    adopt_end_tokens(policy, frozen, source)
    return Teacher(frozen)


def check_merge(model: Any, ranks: Ranks) -> None:
    """Merges a copy and drops it, since peft has no other way to say what it can merge. All ranks must call it."""
    if not isinstance(model, PeftModel):
        return
    require_writable_weights(model)
    config = model.active_peft_config
    if type(config) is LoraConfig and not config.lora_bias:  # which always merges
        return
    state = host_state(model, ranks.rank == 0, dtype=torch.float32)

    on_first_rank(ranks, lambda: merged_or_refused(model, state) is None)  # the copy must not go to the other ranks
