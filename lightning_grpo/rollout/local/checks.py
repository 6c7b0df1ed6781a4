"""Start-up checks of the decoders."""

from dataclasses import replace
from itertools import chain, repeat

import torch

from lightning_grpo.errors import UnsupportedModelError
from lightning_grpo.model.probes import probe_run, running_in_float32
from lightning_grpo.ops.shadow import shadow
from lightning_grpo.policy.checks import plain_logprobs
from lightning_grpo.policy.fallbacks import require_close
from lightning_grpo.policy.kernel_checks import check_half_attention
from lightning_grpo.policy.layouts import SharedLayout
from lightning_grpo.policy.policy import Policy
from lightning_grpo.records import Request, Sample
from lightning_grpo.rollout.base import RolloutContext
from lightning_grpo.rollout.local.decoders import CachedDecoder, Decoder
from lightning_grpo.rollout.local.recurrent import RecurrentState
from lightning_grpo.rollout.local.sampler import ForcedSampler, Sampler
from lightning_grpo.rollout.local.sequence import Sequence
from lightning_grpo.rollout.local.shared import SharedDecoder
from lightning_grpo.rollout.sampling import Sampling


def forced_sampler(context: RolloutContext) -> Sampler:
    return ForcedSampler(Sampling(), replace(context, stop_ids=frozenset(), progress=lambda tokens: None))


def forced(sample: Sample, given: int = 0, chats: int = 0) -> Sequence:
    """A sequence that a `ForcedSampler` leads through this sample, after `given` tokens that are in its request."""
    request = Request(sample.prompt, [], len(sample.ids) - given, sample.ids[:given], chats)
    return Sequence(request, chain(map(float, sample.ids[given:]), repeat(0.0)).__next__)


def _check_applies(policy: Policy, decoder: Decoder) -> None:
    if isinstance(decoder, CachedDecoder) and decoder.mix and policy.reads_token_index:
        raise UnsupportedModelError("padding would shift its tokens")
    if isinstance(decoder, SharedDecoder) and not isinstance(policy.layout, SharedLayout):
        # That layout's checks show that tokens meet only in attention. A hybrid's may also meet in its own state.
        if RecurrentState.if_needed(policy.network.base.config) is None:
            raise UnsupportedModelError("it needs the shared layout")
        check_half_attention(policy.network)


def check_decoder(context: RolloutContext, decoder: Decoder) -> Decoder:
    """Leads it through known tokens, with small pages, a sliced prefill and a second turn, in float32."""
    network = context.policy.network.sized(prefill_tokens=12, generation_batch=3, cache_tokens=None)
    sampler = forced_sampler(context)
    _check_applies(context.policy, decoder)
    runs = [probe_run(network, 21, 2, 4), probe_run(network, 5, 9, seed=1)]
    groups = [[forced(sample, chats=3) for sample in run] for run in runs]
    with running_in_float32(network, decoder.attention), shadow(decoder, page_size=4):
        decoder.run(network, groups, sampler)
        decoder.run(network, second_turns := [[forced(runs[0][1], given=3)], [forced(runs[1][0], given=7)]], sampler)
    decoder.drop()
    plain = plain_logprobs(network, runs).cpu()
    decoded = [value for sequence in chain(*groups, *second_turns) for value in sequence.logprobs]
    complaint = "its log-probs differ from a plain forward pass"
    require_close(torch.tensor(decoded, dtype=torch.float32), torch.cat([plain, plain[5:6], plain[-2:]]), complaint)
    return decoder
