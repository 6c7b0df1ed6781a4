"""Finds the edge of top-p sampling without sorting the vocabulary."""

import torch
from torch import Tensor

_BITS = 30  # of a float32 between 0 and 1, which sorts as the integer with the same bits does
_UNIT = 2.0**40  # masses are summed as integers, so that the order of a GPU's additions cannot matter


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
