"""A dense reference for filtered sampling. It masks with transformers' own filters, and imports no product code."""

import math

import dense
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

FILTERS = {
    "top_k": {"top_k": 7},
    "top_p": {"top_p": 0.6},
    "min_p": {"min_p": 0.3},
    "all": {"top_k": 40, "top_p": 0.8, "min_p": 0.15},
}


def logits_of(model, line, temperature=1.0):
    """[tokens with loss, vocabulary], and those tokens as a column."""
    ids = torch.tensor([line.prompt + line.ids])
    types = {k: torch.nn.functional.pad(v, (0, len(line.ids))) for k, v in line.inputs.items() if "type_ids" in k}
    output = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **line.inputs | types)
    logits = output.logits[0, len(line.prompt) - 1 : -1]
    keep = torch.tensor(line.mask or [True] * len(line.ids))
    return logits[keep].float() / temperature, torch.tensor(line.ids)[keep, None]


def mask_of(logits, top_k=0, top_p=1.0, min_p=None, min_p_first=False, banned=()):
    warpers = [TopKLogitsWarper(top_k or logits.shape[1]), TopPLogitsWarper(top_p)]
    warpers.insert(0 if min_p_first else 2, MinPLogitsWarper(min_p or 0.0))
    banned = [token for token in banned if token < logits.shape[1]]
    logits = logits.detach().double().index_fill(1, torch.tensor(banned, dtype=torch.long), -math.inf)
    for warper in warpers:
        logits = warper(None, logits)
    return logits.isfinite()


def of_same_size(logits, targets, mask):
    """The target and the likeliest others, as many as the mask has."""
    ranks = logits.detach().scatter(1, targets, math.inf).argsort(1, descending=True).argsort(1)
    return ranks < mask.sum(1, keepdim=True)


def within(logits, targets, mask):
    return logits.masked_fill(~mask.scatter(1, targets, True), -math.inf).log_softmax(1).gather(1, targets)[:, 0]


@torch.no_grad()
def logprobs(model, lines, temperature=1.0, **rule):
    tables = [logits_of(model, line, temperature) for line in lines]
    return torch.cat([within(logits, targets, mask_of(logits, **rule)) for logits, targets in tables])


def gradient(model, lines, rule, temperature=1.0, sampler=None, old=None, more=None):
    """Of the dapo loss. `sampler` and `old` are earlier models, and `more` adds a term from unfiltered log-probs."""
    total, tokens = 0, 0
    for line in lines:
        logits, targets = logits_of(model, line, temperature)
        with torch.no_grad():
            drawn_from = logits_of(sampler or old or model, line, temperature)[0]
            before = logits_of(old or model, line, temperature)[0]
        mask = mask_of(drawn_from, **rule)
        drawn = within(drawn_from, targets, mask)
        before = within(before, targets, of_same_size(before, targets, mask) if sampler else mask)
        new = within(logits, targets, of_same_size(logits, targets, mask) if sampler or old else mask)
        ratio = (new - before).exp()
        loss = torch.maximum(-line.advantage * ratio, -line.advantage * ratio.clamp(0.8, 1.2))
        total = total + (loss * (before - drawn).exp().clamp(max=2.0)).sum()
        if more is not None:
            total = total + more(line, *dense.scores(model, line, temperature)).sum()
        tokens += len(new)
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    found = torch.autograd.grad(total / tokens, list(weights.values()), materialize_grads=True)
    return dict(zip(weights, found, strict=True))
