"""The start-up check of `replay_routing`: the experts that a pass is given must be the ones that it uses."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lightning_grpo.model.network import Network
from lightning_grpo.model.probes import probe_run, running_in_float32
from lightning_grpo.model.routing import Routing, find_routers
from lightning_grpo.policy.fallbacks import holds_everywhere, require_close, require_everywhere
from lightning_grpo.policy.layouts import PaddedLayout
from lightning_grpo.records import Routes, Sample


def _traced(network: Network, routing: Routing, sample: Sample) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The log-probs, and for each router its choices and their weights, as the experts get them."""
    calls: list[tuple[Tensor, ...]] = []
    with running_in_float32(network), routing.replaying(), ExitStack() as stack:
        for router in routing.routers:
            stack.enter_context(router.experts.register_forward_pre_hook(lambda _, args: calls.append(args)))
        logprobs = PaddedLayout().logprobs(network.variant(routing=routing), [[sample]])
    return logprobs, [call[1].flatten(0, -2) for call in calls], [call[2] for call in calls]


@torch.no_grad()
def checked_routing(network: Network) -> Routing:
    """Replays a sample's own choices, which must change nothing, and then those of its neighbouring tokens."""
    network = network.sized(mlp_slice_tokens=None)
    (sample,) = probe_run(network, 9, 7)
    with running_in_float32(network):
        routing = Routing(find_routers(network.layers, partial(PaddedLayout().run, network, [[sample]])))
    holds_everywhere(True)  # it may have raised on one rank alone
    plain, own, _ = _traced(network, routing, sample)
    tokens = len(sample.prompt.ids) + len(sample.ids)
    require_everywhere(all(len(chosen) == tokens for chosen in own), "its routers do not see each token once")

    def replayed(chosen: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        return _traced(network, routing, replace(sample, routes=Routes.of(sample.prompt, chosen.cpu().short())))

    require_close(replayed(torch.stack(own, 1).flip(2))[0], plain, "replaying its own choices changes its log-probs")
    others = torch.stack(own, 1).roll(1, 0)
    _, used, weights = replayed(others)
    require_everywhere(torch.equal(torch.stack(used, 1), others), "its routers do not take the experts they are given")
    require_everywhere(all(share.all() for share in weights), "its routers give no weight to experts of other groups")
    return routing
