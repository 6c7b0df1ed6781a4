"""Measures each phase, and finds those of its sizes that the user has not set, to fit `room` bytes."""

from dataclasses import dataclass, replace

from lightning_grpo.errors import is_out_of_memory
from lightning_grpo.memory import costs, plan
from lightning_grpo.policy.policy import Policy
from lightning_grpo.policy.sharded import ShardedPolicy
from lightning_grpo.policy.teacher import Teacher
from lightning_grpo.records import Prompt
from lightning_grpo.rollout import TransformersRollout
from lightning_grpo.rollout.local.weights import Way
from lightning_grpo.settings import Sizes

_OF_GENERATION = ("generation_batch", "cache_tokens", "copy_weights", "keep_graphs", "gather_weights", "prefill_tokens")
WIDTHS = (*_OF_GENERATION, "micro_batch_tokens", "head_tile")
_NONE = {"gradient_checkpointing": False, "mlp_slice_tokens": None, "offload_activations": False}
_RECOMPUTED = _NONE | {"gradient_checkpointing": True}
_SLICED = _RECOMPUTED | {"mlp_slice_tokens": plan.MLP_SLICE}
_OFFLOADED = _SLICED | {"offload_activations": True}
# With about how much longer each makes a token take.
_SAVINGS = ((_NONE, 1.0), (_RECOMPUTED, 1.45), (_SLICED, 1.75), (_OFFLOADED, 2.0))


def tune_tower(policy: Policy, sizes: Sizes, prompt: Prompt, room: float) -> Sizes:
    return sizes.suggested(vision_pixels=max(1, int(room / 2 / costs.measure_pixel(policy, prompt))))


def tune_generation(
    rollout: TransformersRollout, sizes: Sizes, rollouts: list[plan.Workload], room: float
) -> tuple[Sizes, float]:
    """For the largest of these rollouts. Also returns the predicted peak."""
    policy = rollout.context.policy
    network = rollout.context.policy.network
    ranks = rollout.context.ranks
    cost = ranks.gather(costs.measure_generation(rollout.context, rollout.plan))[0]  # all must choose alike
    most = max(work.completions for work in rollouts)
    sizes = sizes.suggested(prefill_tokens=plan.largest(lambda n: n * cost.prefill_per_token <= room / 4, 64, 8192))

    def peak(rows: int, cache_tokens: int | None = None) -> float:
        tried = sizes.suggested(generation_batch=rows, cache_tokens=cache_tokens)
        return max(plan.generation_peak(network, work, cost, tried) for work in rollouts)

    weights = 0
    if isinstance(policy, ShardedPolicy):  # a gather for each token costs more than any width gains
        sizes = sizes.suggested(gather_weights=policy.gathered_bytes() + peak(min(most, 8)) <= room)
        weights = policy.gathered_bytes() * sizes.gather_weights
    decoding_weights = rollout.plan.weights(network)
    layers = max(1, len(network.layers))

    def copies(share: float) -> int:
        return decoding_weights.nbytes(Way.of(share, max(work.completion for work in rollouts), rollout.plan.folds))

    spare = max((room - weights) / 4, room - weights - peak(most), 0)
    copied_layers = plan.largest(lambda count: copies(count / layers) <= spare, 0, layers)
    sizes = sizes.suggested(copy_weights=copied_layers / layers)
    weights += copies(sizes.copy_weights)
    room -= weights
    rows = plan.largest(lambda rows: peak(rows) <= room, 1, most)  # each of these may reach max_new_tokens
    cache_tokens = None
    if cost.pools:  # rows wait for pages, so only their logits and recurrent states limit them
        rows = max(rows, plan.largest(lambda rows: peak(rows, 0) <= room / 2, 1, most))
        # Prompts and chats may be longer than those seen. A pool that nothing fills is never made.
        ample = max(int(room / 2 / max(1.0, cost.cache_per_token)), *(plan.paged_tokens(w, rows) for w in rollouts))
        cache_tokens = plan.largest(lambda tokens: peak(rows, tokens) <= room, 1, ample)
    return sizes.suggested(generation_batch=rows, cache_tokens=cache_tokens), weights + peak(rows, cache_tokens)


def tune_teacher(teacher: Teacher, sizes: Sizes, work: plan.Workload, room: float) -> float:
    """Halves its passes until they fit, and returns the predicted peak. Its weights are on the device already."""
    network = teacher.frozen.network
    per_token = costs.measure_inference(teacher.frozen)

    def peak() -> float:
        tokens = max(work.sequence, min(sizes.micro_batch_tokens // teacher.shrink, work.completions * work.sequence))
        return gathered_at_once(teacher.frozen) + tokens * per_token + plan.tile_bytes(network, sizes.head_tile, tokens)

    teacher.shrink = 1
    while peak() > room and sizes.micro_batch_tokens // teacher.shrink > work.sequence:
        teacher.shrink *= 2
    return peak()


def gathered_at_once(policy: Policy) -> int:
    """Under FSDP2, the root and two layers, with their gradients."""
    units = [[p.nbytes * (1 + p.requires_grad) for p in u.parameters()] for u in (policy, *policy.network.layers)]
    everything, *layers = map(sum, units)
    return everything - sum(layers) + 2 * max(layers, default=0) if policy.sharded else 0


@dataclass(frozen=True)
class TunedUpdate:
    sizes: Sizes
    peak: float = 0.0
    time: float = 0.0  # in tokens that are computed with no saving


def _measured(policy: Policy, sizes: Sizes, work: plan.Workload, *rooms: float, slowdown: float = 1.0) -> TunedUpdate:
    cost = costs.measure_update(policy, sizes)
    update = plan.plan_update(policy.network.variant(sizes=sizes), policy.layout, work, cost, *rooms)
    sizes = sizes.suggested(micro_batch_tokens=update.micro_batch_tokens)
    return TunedUpdate(sizes, update.peak, update.tokens_computed * slowdown)


def widen_update(policy: Policy, sizes: Sizes, work: plan.Workload, room: float) -> TunedUpdate:
    """Takes a larger tile and larger passes than the defaults where they fit."""
    sizes = sizes.suggested(head_tile=max(Sizes.head_tile, plan.choose_tile(policy.network, room)))
    tuned = _measured(policy, sizes, work, room)
    tokens = max(Sizes.micro_batch_tokens, tuned.sizes.micro_batch_tokens)
    return replace(tuned, sizes=sizes.suggested(micro_batch_tokens=tokens))


def tune_update(policy: Policy, sizes: Sizes, work: plan.Workload, room: float, host_room: float) -> TunedUpdate:
    """Takes the fastest savings that fit, or else the smallest."""
    network = policy.network
    sizes = sizes.suggested(head_tile=plan.choose_tile(policy.network, room))
    fewest_tokens = policy.layout.tokens([work.samples()[: work.generations]]) * work.planned_prompts
    can_offload = plan.offloading_helps(network, work.sequence, host_room)
    can_offload &= sizes.suggested(**_RECOMPUTED).gradient_checkpointing  # it would turn on what the user turned off
    candidates: list[tuple[Sizes, float]] = []
    for savings, slowdown in _SAVINGS if can_offload else _SAVINGS[:-1]:
        if all(sizes.suggested(**savings) != earlier for earlier, _ in candidates):
            candidates.append((sizes.suggested(**savings), slowdown))
    options = list[TunedUpdate]()
    for candidate, slowdown in candidates:
        if any(option.peak <= room and option.time <= fewest_tokens * slowdown for option in options):
            break  # a slower saving wins only by computing fewer prompts again
        try:
            options.append(_measured(policy, candidate, work, room, host_room, slowdown=slowdown))
        except (RuntimeError, MemoryError) as error:
            last_hope = candidate is candidates[-1][0] and not options
            if policy.sharded or last_hope or not is_out_of_memory(error):
                raise
    fitting = [option for option in options if option.peak <= room]
    return min(fitting, key=lambda option: option.time) if fitting else min(options, key=lambda option: option.peak)
