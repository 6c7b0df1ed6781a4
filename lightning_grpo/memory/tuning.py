"""Measures each phase, and sets those of its sizes that the user has not, to fit `room` bytes."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.errors import is_out_of_memory
from lightning_grpo.memory import costs, plan
from lightning_grpo.model.network import Network
from lightning_grpo.ops.shadow import shadow
from lightning_grpo.policy.policy import Policy
from lightning_grpo.policy.sharded import ShardedPolicy
from lightning_grpo.records import Prompt
from lightning_grpo.rollout import TransformersRollout
from lightning_grpo.rollout.local.shared import SharedDecoder
from lightning_grpo.rollout.local.weights import copied_bytes
from lightning_grpo.settings import Sizes

WIDTHS = ("generation_batch", "copy_weights", "gather_weights", "prefill_tokens", "micro_batch_tokens", "head_tile")
_NONE = {"gradient_checkpointing": False, "mlp_slice_tokens": None, "offload_activations": False}
_RECOMPUTED = _NONE | {"gradient_checkpointing": True}
_SLICED = _RECOMPUTED | {"mlp_slice_tokens": plan.MLP_SLICE}
_OFFLOADED = _SLICED | {"offload_activations": True}
# With about how much longer each makes a token take.
_SAVINGS = ((_NONE, 1.0), (_RECOMPUTED, 1.45), (_SLICED, 1.75), (_OFFLOADED, 2.0))


def tune_tower(policy: Policy, prompt: Prompt, room: float) -> None:
    policy.network.sizes.suggest(vision_pixels=max(1, int(room / 2 / costs.measure_pixel(policy, prompt))))


def tune_generation(
    policy: Policy, ranks: Ranks, rollout: TransformersRollout, rollouts: list[plan.Workload], room: float
) -> float:
    """For the largest of these rollouts. Returns the predicted peak."""
    network, sizes = policy.network, policy.network.sizes
    cost = ranks.gather(costs.measure_generation(rollout.context, rollout.decoder))[0]  # all must choose alike
    shared, most = isinstance(rollout.decoder, SharedDecoder), max(work.rows for work in rollouts)
    sizes.suggest(prefill_tokens=plan.largest(lambda tokens: tokens * cost.prefill_per_token <= room / 4, 64, 8192))

    def peak(rows: int) -> float:
        of = partial(plan.generation_peak, network, cost=cost, shared=shared, prefill=sizes.prefill_tokens)
        return max(of(work, rows=min(rows, work.rows)) for work in rollouts)

    weights = 0
    if isinstance(policy, ShardedPolicy):  # a gather for each token costs more than any width gains
        sizes.suggest(gather_weights=policy.gathered_bytes() + peak(min(most, 8)) <= room)
        weights = policy.gathered_bytes() * sizes.gather_weights
    copies = copied_bytes(network, max(work.completion for work in rollouts))
    sizes.suggest(copy_weights=copies <= max((room - weights) / 4, room - weights - peak(most), 0))
    weights += copies * sizes.copy_weights
    sizes.suggest(generation_batch=plan.largest(lambda rows: weights + peak(rows) <= room, 1, most))
    return weights + peak(sizes.generation_batch)


def widen_update(policy: Policy, ranks: Ranks, work: plan.Workload, room: float) -> tuple[float, float]:
    """Takes a larger tile and larger passes than the defaults where they fit. Returns as `tune_update` does."""
    network, sizes, least = policy.network, policy.network.sizes, Sizes()
    sizes.suggest(head_tile=max(least.head_tile, plan.choose_tile(network, room)))
    policy.check_for(0)
    cost = costs.measure_update(policy, ranks)
    update = plan.plan_update(network, work, cost, room)
    sizes.suggest(micro_batch_tokens=max(least.micro_batch_tokens, update.micro_batch_tokens))
    return update.peak, cost.per_token


@dataclass(frozen=True)
class _Option:
    savings: dict[str, Any]
    update: plan.UpdatePlan
    per_token: float
    time: float  # in tokens that are computed with no saving


def _open_savings(network: Network, host_fits: bool) -> list[tuple[dict[str, Any], float]]:
    """Those that differ and can help, given what the user has set. The fastest is first."""
    sizes = network.sizes
    pinned = {name: value for name, value in sizes.values().items() if name in sizes.chosen_by_user and name in _NONE}
    # Offloading frees nothing on a CPU, and would turn on checkpointing that the user has turned off.
    can_offload = network.device.type != "cpu" and host_fits and pinned.get("gradient_checkpointing", True)
    found: list[tuple[dict[str, Any], float]] = []
    for savings, slowdown in _SAVINGS if can_offload else _SAVINGS[:-1]:
        if all(savings | pinned != earlier for earlier, _ in found):
            found.append((savings | pinned, slowdown))
    return found


def tune_update(
    policy: Policy, ranks: Ranks, work: plan.Workload, room: float, host_room: float
) -> tuple[float, float]:
    """Takes the fastest savings that fit, or else the smallest. Returns the predicted peak, and a token's bytes."""
    network, sizes = policy.network, policy.network.sizes
    sizes.suggest(head_tile=plan.choose_tile(network, room))
    fewest_tokens = network.layout.tokens([work.samples()[: work.generations]]) * work.planned_prompts
    ladder = _open_savings(network, plan.offloaded_bytes(network, work.sequence) <= host_room)
    options = list[_Option]()
    for savings, slowdown in ladder:
        if any(option.update.peak <= room and option.time <= fewest_tokens * slowdown for option in options):
            break  # a slower saving wins only by computing fewer prompts again
        with shadow(sizes, **savings):
            try:
                policy.check_for(0)
                cost = costs.measure_update(policy, ranks)
            except (RuntimeError, MemoryError) as error:
                last_hope = savings is ladder[-1][0] and not options
                if policy.sharded or last_hope or not is_out_of_memory(error):
                    raise
                continue
            update = plan.plan_update(network, work, cost, room, host_room)
        options.append(_Option(savings, update, cost.per_token, update.tokens_computed * slowdown))
    fitting = [option for option in options if option.update.peak <= room]
    best = min(fitting, key=lambda o: o.time) if fitting else min(options, key=lambda o: o.update.peak)
    sizes.suggest(**best.savings, micro_batch_tokens=best.update.micro_batch_tokens)
    return best.update.peak, best.per_token
