"""Generation with the model in training itself."""

import random
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from lightning_grpo.errors import UnsupportedModelError, require_choice, require_counts
from lightning_grpo.policy import checks
from lightning_grpo.policy.layouts import PaddedLayout, SharedLayout
from lightning_grpo.policy.shadow import shadow
from lightning_grpo.records import Completion
from lightning_grpo.rollout.base import Request, Rollout, RolloutContext
from lightning_grpo.rollout.local.decoders import CachedDecoder, Decoder, GenerateDecoder, UncachedDecoder
from lightning_grpo.rollout.local.sampler import Draft, Sampler
from lightning_grpo.rollout.local.shared import SharedDecoder
from lightning_grpo.rollout.sampling import Sampling


class TransformersRollout(Rollout):
    """Samples from the policy's own weights, so nothing can go stale.

    Args:
        max_batch_size: Completions decoded at once. By default 64, or what `MemoryAutotune` finds.
        decoder: "shared" (one copy of a prompt's keys for its group), "cached" (the model's own cache), "generate"
            or "uncached". "auto" takes the first that gives the log-probs of a plain forward pass.
    """

    def __init__(
        self,
        max_batch_size: int | None = None,
        decoder: Literal["auto", "shared", "cached", "generate", "uncached"] = "auto",
    ) -> None:
        require_counts(max_batch_size=max_batch_size)
        require_choice("decoder", decoder, ("auto", "shared", "cached", "generate", "uncached"))
        self.max_batch_size, self.wanted = max_batch_size, decoder

    def setup(self, context: RolloutContext) -> None:
        super().setup(context)
        context.policy.network.sizes.pin(generation_batch=self.max_batch_size)
        context.policy.inference(self._choose)

    def _choose(self) -> None:
        ladder: checks.Ladder = [
            ("shared", partial(self._checked, SharedDecoder())),
            ("cached", partial(self._checked, CachedDecoder(mix=True))),
            ("cached", partial(self._checked, CachedDecoder(mix=False))),
            ("generate", partial(self._checked, GenerateDecoder())),
            ("uncached", UncachedDecoder),
        ]
        self.decoder, self._chosen = checks.first_that_holds("rollout.decoder", self.wanted, ladder)
        self._chosen_for = self.context.policy.network.layout

    def _checked(self, decoder: Decoder) -> Decoder:
        """Leads the decoder through known tokens, with a sliced prefill and rows that leave, and compares log-probs."""
        network = self.context.policy.network
        if isinstance(decoder, SharedDecoder) and not isinstance(network.layout, SharedLayout):
            raise UnsupportedModelError("it needs the shared layout")
        if isinstance(decoder, CachedDecoder) and decoder.mix and network.reads_row_index:
            raise UnsupportedModelError("padding would shift its tokens")
        runs = [checks.probe_run(network, 21, 2, 4), checks.probe_run(network, 5, 9, seed=1)]
        samples = [sample for run in runs for sample in run]
        requests = [Request(run[0].prompt, [], 9) for run in runs]
        groups = [[Draft(request, random.Random()) for _ in run] for request, run in zip(requests, runs, strict=True)]
        script = dict(zip((draft for group in groups for draft in group), samples, strict=True))

        def follow(drafts: list[Draft], logits: Tensor) -> None:
            for draft, row in zip(drafts, logits.log_softmax(-1), strict=True):
                draft.ids.append(script[draft].ids[len(draft.ids)])
                draft.logprobs.append(float(row[draft.ids[-1]]))
                draft.stopped = draft.ids == script[draft].ids

        with shadow(network.sizes, prefill_tokens=12, generation_batch=3), checks.exactly(network, decoder.attention):
            decoder.run(network, groups, follow)
        with checks.exactly(network):
            plain = network.score(runs, 1.0, layout=PaddedLayout())[0].logprobs.cpu()
        decoded = torch.tensor([value for draft in script for value in draft.logprobs], dtype=torch.float32)
        checks.require_close(decoded, plain, "its log-probs differ from a plain forward pass")
        return decoder

    def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        network = self.context.policy.network
        if isinstance(self._chosen_for, SharedLayout) and network.layout is not self._chosen_for:
            self._choose()  # a longer row failed the layout's check
        groups = [[Draft(request, random.Random(seed)) for seed in request.seeds] for request in requests]
        if groups:
            with network.running(self.decoder.attention, keep_casts=not self.context.policy.sharded):
                self.decoder.run(network, groups, Sampler(sampling, self.context))
        return [[Completion(draft.ids, draft.logprobs, not draft.stopped) for draft in group] for group in groups]

    def describe(self) -> str:
        return self._chosen
