"""Counts the tokens that the update routes to other experts than the sampler did."""

from contextlib import ExitStack
from dataclasses import replace

import lightning as L
import torch


class Watch(L.Callback):
    """Before each update it runs the same packs, and reads what the experts are given."""

    tokens = 0  # of all completions, each with its prompt
    differently = 0  # in any layer
    without_replay = 0

    def on_train_start(self, trainer, module):
        policy = module.policy

        def accumulate(batches, loss_of, plain=policy.accumulate):
            with torch.no_grad(), policy.network.running(policy.layout.attention, fuse=True):
                for batch in batches:
                    self.tokens += sum(len(s.prompt.ids) + len(s.ids) - 1 for run in batch for s in run)
                    self.differently += _mismatches(policy, batch, batch)
                    free = [[replace(sample, routes=None) for sample in run] for run in batch]
                    self.without_replay += _mismatches(policy, batch, free)
            plain(batches, loss_of)

        policy.accumulate = accumulate


def _mismatches(policy, recorded, batch):
    """For the shared layout."""
    chosen = []
    with ExitStack() as stack:
        for name, module in policy.network.base.named_modules():
            if name.endswith(".experts"):
                stack.enter_context(module.register_forward_pre_hook(lambda _, args: chosen.append(args[1].cpu())))
        policy.layout.run(policy.network, batch)
    used = torch.stack(chosen, 1).sort().values
    tree = policy.layout._tree(batch)
    count = 0
    for run, path, nodes in zip(recorded, tree.prompts, tree.completions, strict=True):
        for sample, own in zip(run, nodes, strict=True):
            places = [place for node in (*path, own) for place in range(node.start, node.start + node.length)]
            count += int((used[places] != sample.routes.experts.sort().values)[:-1].flatten(1).any(1).sum())
    return count
