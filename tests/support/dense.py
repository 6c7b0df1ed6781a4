"""GRPO from its formulas: one plain forward pass for each completion, with full logits. It imports no product code."""

import copy
import math
import statistics
from dataclasses import dataclass, field, replace

import torch


@dataclass
class Line:
    """One completion."""

    prompt: list
    ids: list
    advantage: float  # or a tensor, with one for each token with loss
    mask: list | None = None
    sampler: list | None = None
    inputs: dict = field(default_factory=dict)  # the processor's output for the prompt, besides its ids
    more: list = field(default_factory=list)  # further turns of the same episode, each a Line


def advantages(rewards):
    known = [reward for reward in rewards if reward is not None and math.isfinite(reward)]
    if len(known) < 2:
        return [0.0] * len(rewards)
    mean, spread = statistics.fmean(known), statistics.stdev(known)
    return [(reward - mean) / (spread + 1e-4) if reward in known else 0.0 for reward in rewards]


def with_weights(model, weights):
    twin = copy.deepcopy(model).eval()
    with torch.no_grad():
        for name, value in weights.items():
            twin.get_parameter(name).copy_(value)
    return twin


def scores(model, line, temperature=1.0, banned=()):
    """The log-prob and the entropy at each token with loss."""
    if line.more:
        parts = [scores(model, part, temperature, banned) for part in (replace(line, more=[]), *line.more)]
        return tuple(map(torch.cat, zip(*parts, strict=True)))
    ids = torch.tensor([line.prompt + line.ids])
    inputs = dict(line.inputs)
    for name, value in inputs.items():
        if name.endswith("type_ids"):
            inputs[name] = torch.nn.functional.pad(value, (0, len(line.ids)))
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **inputs).logits
    logits = logits.index_fill(-1, torch.tensor(banned, dtype=torch.long), -math.inf)
    table = (logits[0, len(line.prompt) - 1 : -1].float() / temperature).log_softmax(-1)
    keep = torch.tensor(line.mask or [True] * len(line.ids))
    entropy = -(table.exp() * table.clamp(min=-1e4)).sum(-1)
    return table[range(len(line.ids)), line.ids][keep], entropy[keep]


def _policy_term(kind, new, old, advantage, settings):
    shift = new - old
    if settings.get("importance_sampling_level") == "sequence":
        shift = shift.mean().expand_as(new)
    ratio, low = shift.exp(), settings.get("epsilon", 0.2)
    high = settings.get("epsilon_high", low)
    if kind == "cispo":
        return -ratio.detach().clamp(max=high) * advantage * new
    if kind == "sapo":
        tau = 1.0 if advantage > 0 else 1.05
        return -advantage * 4 / tau * torch.sigmoid(tau * (ratio - 1))
    if kind == "vespo":
        k, rate = (2, 3) if advantage >= 0 else (3, 2)
        weight = (new - old).sum().detach().exp()
        return -(weight**k) * torch.exp(rate * (1 - weight)) * advantage * new
    capped = ratio.clamp(max=settings.get("delta", math.inf))
    return torch.maximum(-advantage * capped, -advantage * ratio.clamp(1 - low, 1 + high))


def _dppo(new, sampler, advantage, settings):
    ratio, distance = (new - sampler).exp(), (new.exp() - sampler.exp()).abs()
    limit = settings.get("epsilon_high" if advantage > 0 else "epsilon", 0.2)
    outward = ratio > 1 if advantage > 0 else ratio < 1
    return torch.where(outward & (distance > limit), 0, -advantage * ratio.clamp(max=settings.get("delta", math.inf)))


def gradient(model, lines, old=None, reference=None, temperature=1.0, max_new_tokens=None, **settings):
    """By name, for the weights that require one. `old` and `reference` are models; `settings` have TRL's names."""
    kind, share = settings.get("loss_type", "dapo"), settings.get("top_entropy_quantile", 1.0)
    live = [line for line in lines if line.mask is None or any(line.mask)]
    computed = [scores(model, line, temperature) for line in live]
    tokens = sum(len(new) for new, _ in computed)
    threshold = torch.cat([entropy for _, entropy in computed]).detach().quantile(1 - share)
    chosen = sum(int((entropy >= threshold).sum()) for _, entropy in computed)
    total = 0
    for line, (new, entropy) in zip(live, computed, strict=True):
        with torch.no_grad():
            before = new.detach() if old is None else scores(old, line, temperature)[0]
        loss = _policy_term(kind, new, before, line.advantage, settings) * (entropy >= threshold)
        if (before - new).mean() > settings.get("off_policy_mask_threshold", math.inf) and line.advantage < 0:
            loss = loss * 0
        if kind == "dppo":
            loss = _dppo(new, before if line.sampler is None else torch.tensor(line.sampler), line.advantage, settings)
        elif line.sampler is not None:
            loss = loss * (before - torch.tensor(line.sampler)).exp().clamp(max=2.0)
        if settings.get("beta"):
            with torch.no_grad():
                anchor = scores(reference, line, temperature)[0]
            k3 = (anchor - new).exp() - (anchor - new) - 1
            correction = (new - before).exp() if settings.get("use_bias_correction_kl", True) else 1
            loss = loss + settings["beta"] * k3 * correction
        divisor = {
            "grpo": len(new) * len(lines),
            "sapo": len(new) * len(lines),
            "luspo": len(lines),
            "dr_grpo": len(lines) * (max_new_tokens or 0),
        }.get(kind, tokens)
        bonus = settings.get("entropy_coef", 0) * (entropy * (entropy >= threshold)).sum() / chosen
        total = total + loss.sum() / divisor - bonus
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    found = torch.autograd.grad(total, list(weights.values()), allow_unused=True, materialize_grads=True)
    return dict(zip(weights, found, strict=True))


def relative_error(actual, expected):
    assert actual.keys() == expected.keys()
    size = math.sqrt(sum(float(value.double().square().sum()) for value in expected.values()))
    assert size > 0, "a reference gradient of zero would prove nothing"
    return math.sqrt(sum(float((actual[k].double() - v.double()).square().sum()) for k, v in expected.items())) / size
