"""Start-up checks of the decoders."""

from dataclasses import replace
from itertools import chain, repeat

import torch

from lightning_grpo.errors import UnsupportedModelError
from lightning_grpo.model.network import Network
from lightning_grpo.ops.shadow import shadow
from lightning_grpo.policy import checks
from lightning_grpo.policy.fallbacks import require_close
from lightning_grpo.policy.kernel_checks import check_half_attention
from lightning_grpo.policy.layouts import PaddedLayout, SharedLayout
from lightning_grpo.records import Sample
from lightning_grpo.rollout.base import Request, RolloutContext
from lightning_grpo.rollout.local.decoders import CachedDecoder, Decoder
from lightning_grpo.rollout.local.recurrent import RecurrentState
from lightning_grpo.rollout.local.sampler import ForcedSampler, Sampler, Sequence
from lightning_grpo.rollout.local.shared import SharedDecoder
from lightning_grpo.rollout.sampling import Sampling


def forced_sampler(context: RolloutContext) -> Sampler:
    return ForcedSampler(Sampling(), replace(context, stop_ids=frozenset(), progress=lambda tokens: None))


def forced(sample: Sample, given: int = 0) -> Sequence:
    """A sequence that a `ForcedSampler` leads through this sample, after `given` tokens that are in its request."""
    request = Request(sample.prompt, [], len(sample.ids) - given, sample.ids[:given])
    return Sequence(request, chain(map(float, sample.ids[given:]), repeat(0.0)).__next__)


def _check_applies(network: Network, decoder: Decoder) -> None:
    if isinstance(decoder, CachedDecoder) and decoder.mix and network.reads_row_index:
        raise UnsupportedModelError("padding would shift its tokens")
    if isinstance(decoder, SharedDecoder) and not isinstance(network.layout, SharedLayout):
        # That layout's checks show that tokens meet only in attention. A hybrid's may also meet in its own state.
        if RecurrentState.if_needed(network.base.config) is None:
            raise UnsupportedModelError("it needs the shared layout")
        check_half_attention(network)


def check_decoder(context: RolloutContext, decoder: Decoder) -> Decoder:
    """Leads it through known tokens, with a sliced prefill, rows that leave and a second turn, in float32."""
    network, sampler = context.policy.network, forced_sampler(context)
    _check_applies(network, decoder)
    runs = [checks.probe_run(network, 21, 2, 4), checks.probe_run(network, 5, 9, seed=1)]
    groups = [[forced(sample) for sample in run] for run in runs]
    with shadow(network.sizes, prefill_tokens=12, generation_batch=3), checks.exactly(network, decoder.attention):
        decoder.run(network, groups, sampler)
        decoder.run(network, [[second_turn := forced(runs[1][0], given=7)]], sampler)
    decoder.drop()
    with checks.exactly(network):
        plain = network.score(runs, 1.0, layout=PaddedLayout())[0].logprobs.cpu()
    decoded = [value for sequence in (*chain(*groups), second_turn) for value in sequence.logprobs]
    complaint = "its log-probs differ from a plain forward pass"
    require_close(torch.tensor(decoded, dtype=torch.float32), torch.cat([plain, plain[-2:]]), complaint)
    return decoder
