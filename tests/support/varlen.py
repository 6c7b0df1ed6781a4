"""Gives torch's variable-length attention a plain kernel on the CPU, so that a GPU's code runs with real numbers."""

from functools import cache
from itertools import pairwise

import torch
import torch.nn.attention.varlen

from lightning_grpo.ops import varlen_attention


def attention(query, key, value, query_ends, key_ends, scale, window):
    """As flash attention defines it: the last query of a sequence lines up with its last key."""
    outputs, (left, right) = [], window
    for queries, keys in zip(pairwise(query_ends.tolist()), pairwise(key_ends.tolist()), strict=True):
        q = query[slice(*queries)].float()
        k, v = (x[slice(*keys)].float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (key, value))
        back = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        hidden = ((back > left) & (left >= 0)) | ((-back > right) & (right >= 0))
        scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[2] ** -0.5)
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        outputs.append((q, k, v, weights, torch.einsum("hqk,khd->qhd", weights, v)))
    return outputs


@cache
def _register():
    def forward(query, key, value, query_ends, key_ends, most_q, most_k, is_causal=False, scale=None, window=None, *_):
        assert query_ends.dtype == key_ends.dtype == torch.int32 and query.dtype == key.dtype == value.dtype
        assert (most_q, most_k) == (query_ends.diff().max(), key_ends.diff().max())
        assert (len(query), len(key)) == (query_ends[-1], key_ends[-1])
        assert query.stride(2) == key.stride(2) == value.stride(2) == 1
        with torch.autocast("cpu", enabled=False):
            output = torch.cat([one[-1] for one in attention(query, key, value, query_ends, key_ends, scale, window)])
        return output.to(query.dtype), torch.zeros(query.shape[1::-1]), torch.zeros(2, dtype=torch.long)

    def backward(by_output, query, key, value, out, lse, query_ends, key_ends, _q, _k, _causal, _rng, scale, window):
        gradients, parts = [], attention(query, key, value, query_ends, key_ends, scale, window)
        for (q, k, v, weights, _), g in zip(parts, by_output.float().split(query_ends.diff().tolist()), strict=True):
            by_weights = torch.einsum("qhd,khd->hqk", g, v)
            by_scores = weights * (by_weights - (weights * by_weights).sum(-1, True)) * (scale or q.shape[2] ** -0.5)
            repeated = torch.einsum("hqk,qhd->khd", by_scores, q), torch.einsum("hqk,qhd->khd", weights, g)
            grouped = (x.unflatten(1, (key.shape[1], -1)).sum(2) for x in repeated)
            gradients.append((torch.einsum("hqk,khd->qhd", by_scores, k), *grouped))
        return tuple(torch.cat(some).to(query.dtype) for some in zip(*gradients, strict=True))

    torch.library.register_kernel("torch_attn::_varlen_attn", "cpu", forward)
    torch.library.register_kernel("torch_attn::_varlen_attn_backward", "cpu", backward)


def on_the_cpu(set_attribute=setattr):
    """In float32 too, where a comparison is sharp."""
    _register()
    set_attribute(varlen_attention, "VARLEN_DEVICES", ("cpu",))
    set_attribute(varlen_attention, "VARLEN_DTYPES", (*varlen_attention.VARLEN_DTYPES, torch.float32))
