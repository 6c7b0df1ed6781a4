"""Top-k, top-p and min-p: what the sampler keeps, and how the update finds that set again."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_grpo.ops.devices import send
from lightning_grpo.records import Filter

_BITS = 30  # of a float32 between 0 and 1, which sorts as the integer with the same bits does
_UNIT = 2.0**40  # masses are summed as integers, so that the order of a GPU's additions cannot matter
_ROWS_BY_RULE = 32  # top-p takes several times the memory of its logits


def least_kept(probs: Tensor, top_p: float) -> Tensor:
    """[rows, 1]: the largest probability at which those of at least that size make up `top_p` of a row.

    It is found digit by digit, each from a histogram of the mass. That takes two passes over a real vocabulary.
    """
    bits = probs.view(torch.int32)
    mass = (probs * _UNIT).long()
    wanted = (mass.sum(1, keepdim=True) * top_p * (1 - 2**-22)).long().clamp(min=1)  # rounding must not exceed the sum
    width = next((width for width in (15, 10, 6) if probs.shape[1] >= 1 << width), 5)
    found = torch.zeros_like(bits[:, :1])
    for shift in range(_BITS - width, -1, -width):
        digits = (bits >> shift) & ((1 << width) - 1)
        histogram = mass.new_zeros(len(mass), 1 << width).scatter_add_(1, digits.long(), mass)
        above = histogram.sum(1, keepdim=True) - histogram.cumsum(1)  # the mass of the higher digits
        digit = (above >= wanted).sum(1, keepdim=True)
        found |= digit.int() << shift
        if shift:
            wanted = wanted - above.gather(1, digit)
            mass.masked_fill_(digits != digit, 0)
    return found.view(torch.float32)


def _apply_min_p(probs: Tensor, min_p: float) -> None:
    probs.masked_fill_(probs < min_p * probs.amax(1, keepdim=True), 0)


def apply_filter(probs: Tensor, rule: Filter) -> None:
    """Zeroes the probabilities, [rows, vocabulary], that the rule leaves out. It reads no value on the host."""
    if rule.min_p and rule.min_p_first:
        _apply_min_p(probs, rule.min_p)
    if rule.top_k:
        ranked = probs.topk(min(rule.top_k, probs.shape[1])).values
        least = ranked[:, -1:]
        if rule.top_p < 1:
            before = ranked.cumsum(1) - ranked
            kept = (before < rule.top_p * ranked.sum(1, keepdim=True)).sum(1, keepdim=True)
            least = ranked.gather(1, (kept - 1).clamp(min=0))
        probs.masked_fill_(probs < least, 0)
    elif rule.top_p < 1:
        probs.masked_fill_(probs < least_kept(probs, rule.top_p), 0)
    if rule.min_p and not rule.min_p_first:
        _apply_min_p(probs, rule.min_p)


@dataclass(frozen=True, slots=True)
class KeptSet:
    """For each token, the entries that its distribution is renormalised over: itself, and those above its floor.

    A floor lies half-way between two logits, so a matmul that rounds in another way finds the same set.
    """

    floors: Tensor  # [tokens], on the logits as the softmax takes them
    allowed: Tensor  # [vocabulary], bool; False where the sampler bans an id

    def part(self, rows: slice, columns: slice = slice(None)) -> "KeptSet":
        return KeptSet(self.floors[rows], self.allowed[columns])

    def above_floor(self, logits: Tensor) -> Tensor:
        return (logits >= self.floors[:, None]) & self.allowed


def _floors_by_count(logits: Tensor, targets: Tensor, counts: Tensor) -> Tensor:
    """The target and the likeliest others, `counts` in all. It sorts only as many entries as the largest set has."""
    counts = counts.clamp(max=logits.shape[1])
    others = logits.scatter_(1, targets[:, None], -math.inf).topk(int(counts.max())).values
    either_side = send(torch.stack([counts - 1, counts], 1), logits.device)
    return pad(others, (1, 0), value=math.inf).gather(1, either_side).mean(1)


def _floors_by_rule(logits: Tensor, rule: Filter) -> Tensor:
    probs = logits.softmax(1)
    apply_filter(probs, rule)
    least_inside = torch.where(probs > 0, logits, math.inf).amin(1)
    most_outside = torch.where(probs > 0, -math.inf, logits).amax(1)
    return (least_inside + most_outside) / 2


@torch.no_grad()
def find_kept(
    logits_of: Callable[[Tensor], Tensor], targets: Tensor, counts: Tensor, rule: Filter, vocabulary: int, chunk: int
) -> KeptSet:
    """Finds the sets again from their sizes, which holds however far the logits have moved from the sampler's.

    `logits_of` gives fresh float32 logits for the tokens at some indices, of which it gets `chunk` at a time.
    `counts`, on the host, says how many ids the sampler kept for each of `targets`. Where that is 0, `rule` decides.
    """
    device = targets.device
    banned = send(torch.tensor([token for token in rule.banned_ids if token < vocabulary], dtype=torch.long), device)
    floors = torch.empty(len(targets), dtype=torch.float32, device=device)
    order = counts.argsort(stable=True)  # so that one large set does not widen the search of many small ones
    unknown = int((counts == 0).sum())
    for rows in filter(len, [*order[:unknown].split(chunk), *order[unknown:].split(chunk)]):
        indices = send(rows, device)
        logits = logits_of(indices).index_fill_(1, banned, -math.inf)
        if counts[rows[0]]:
            floors[indices] = _floors_by_count(logits, targets[indices], counts[rows])
        else:
            floors[indices] = torch.cat([_floors_by_rule(part, rule) for part in logits.split(_ROWS_BY_RULE)])
    return KeptSet(floors, torch.ones(vocabulary, dtype=torch.bool, device=device).index_fill_(0, banned, False))
