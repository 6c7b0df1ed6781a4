"""Start-up checks of the kernels that a float32 comparison of whole passes never reaches.

Each is compared with its plain form on made-up tensors of the model's shapes, in the dtype that it will run in, forward
and backward. One operation's rounding is far smaller than a fault, which is not so for a whole model's.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers.masking_utils import sliding_window_causal_mask_function

from lightning_grpo.model.attention import ROUTED
from lightning_grpo.model.head import FusedHead
from lightning_grpo.model.network import Network
from lightning_grpo.ops.filters import KeptSet
from lightning_grpo.ops.packed_attention import Kernel, MaskRule, PackedAttention, Segment, attend
from lightning_grpo.ops.prefix_tree import PrefixTree
from lightning_grpo.ops.tiles import token_logprobs
from lightning_grpo.ops.varlen_attention import VarlenAttention, obstacle
from lightning_grpo.policy.fallbacks import TOLERANCE, is_close, require_everywhere

HALF_TOLERANCE = 0.03
# A prompt, a completion after one, a completion of one token, and short completions that go together.
_PATTERNS = (Segment(0, (24,)), Segment(24, (9,)), Segment(24, (1,)), Segment(24, (5, 4)))


def made_up(like: Tensor, *shape: int, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(like.device, like.dtype)


def _made_up_heads(kernel: Kernel, like: Sequence[Tensor], lengths: Sequence[int]) -> list[Tensor]:
    """A query, a key and a value, whose scores are about 1 in size."""
    pairs = enumerate(zip(like, lengths, strict=True), 1)
    query, key, value = (made_up(x, 1, x.shape[1], n, x.shape[3], seed=seed) for seed, (x, n) in pairs)
    return [query / ((kernel.options.get("scaling") or query.shape[3] ** -0.5) * query.shape[3] ** 0.5), key, value]


def _agree(fast: Callable[..., Tensor], plain: Callable[..., Tensor], *inputs: Tensor, tolerance: float) -> bool:
    results = []
    for function in (fast, plain):
        leaves = [x.detach().requires_grad_() for x in inputs]
        with torch.enable_grad():
            output = function(*leaves).float()
        with torch.autocast(output.device.type, enabled=False):
            results.append([output, *torch.autograd.grad(output, leaves, made_up(output, *output.shape, seed=0))])
    return all(is_close(ours, theirs, tolerance) for ours, theirs in zip(*results, strict=True))


def _plain_attention(kernel: Kernel, rule: MaskRule, segment: Segment, *inputs: Tensor) -> Tensor:
    query, key, value = (x.float().repeat_interleave(inputs[0].shape[1] // x.shape[1], 1) for x in inputs)
    mask = segment.mask(rule, slice(segment.prefix, None), slice(None), query)
    with torch.autocast(query.device.type, enabled=False):
        output = scaled_dot_product_attention(query, key, value, mask, scale=kernel.options.get("scaling"))
    return output.transpose(1, 2)


def check_half_attention(network: Network) -> None:
    """On a GPU, half precision takes flash kernels where float32 takes others."""
    if network.compute_dtype == torch.float32:
        return
    results: dict[tuple[object, ...], bool] = {}

    def compare(kernel: Kernel, rule: MaskRule, *given: Tensor) -> Tensor:
        kind = (rule, *((x.shape, x.dtype) for x in given))
        if not kernel.eager and kind not in results:
            for segment in _PATTERNS:
                queries = sum(segment.lengths)
                lengths = queries, segment.prefix + queries, segment.prefix + queries
                query, key, value = _made_up_heads(kernel, given, lengths)
                fast = partial(attend, kernel, rule, segment=segment)
                plain = partial(_plain_attention, kernel, rule, segment)
                holds = _agree(fast, plain, query, key, value, tolerance=HALF_TOLERANCE)
                results[kind] = results.get(kind, True) and holds
        return attend(kernel, rule, *given, Segment(0, (given[0].shape[2],)))  # type: ignore[call-arg, arg-type]

    with torch.no_grad(), network.running(ROUTED):
        network.states(torch.arange(4, 8, device=network.device)[None], handler=compare)
    require_everywhere(all(results.values()), f"its attention in {network.compute_dtype} differs from plain attention")


def check_varlen(network: Network) -> bool:
    """Against attention node by node, on a tree of three levels, with a window that cuts through it and without."""
    nodes = PrefixTree.of([([0] * 20 + [n] * 5, (9, 1, 4)) for n in (1, 2)], share=True).joined()
    by_node = PackedAttention(nodes, merge=False)
    tokens = sum(node.length for node in nodes)
    faults: dict[tuple[object, ...], str | None] = {}
    obstacles: list[str | None] = []

    def fault(kernel: Kernel, rule: MaskRule, *given: Tensor) -> str | None:
        if not rule.slides(network.device):
            return "its mask is neither causal nor a sliding window"
        inputs = _made_up_heads(kernel, given, (tokens,) * 3)
        for window in (None, 7):
            small = MaskRule(sliding_window_causal_mask_function(window or tokens), True, window)
            fast, plain = (partial(one, kernel, small) for one in (VarlenAttention(nodes, by_node), by_node))
            if not _agree(fast, plain, *inputs, tolerance=HALF_TOLERANCE):
                return "the kernel for whole packs gives other numbers"
        return None

    def compare(kernel: Kernel, rule: MaskRule, *given: Tensor) -> Tensor:
        obstacles.append(obstacle(kernel, rule, given[0], given[2]))
        if (kind := (rule, *((x.shape, x.dtype) for x in given))) not in faults and obstacles[-1] is None:
            faults[kind] = fault(kernel, rule, *given)
        return attend(kernel, rule, *given, Segment(0, (given[0].shape[2],)))  # type: ignore[call-arg, arg-type]

    with torch.no_grad(), network.running(ROUTED):
        network.states(torch.arange(4, 8, device=network.device)[None], handler=compare)
    reason = next(filter(None, faults.values() if faults else obstacles), None)
    require_everywhere(reason is None, reason or "")
    return True


def check_compiled_head(network: Network, head: FusedHead, filtered: bool = False) -> bool:
    """Over more than one tile, with the head frozen and trainable, which take different backward passes."""
    dtype = torch.float32 if head.float32 else network.compute_dtype
    like = head.module.weight
    hidden = made_up(like, 12, 40, seed=1)
    weight = made_up(like, 160, 40, seed=2) / 4
    targets = torch.arange(0, 156, 13, device=like.device)

    allowed = torch.arange(160, device=like.device) % 7 > 0
    kept = KeptSet(torch.zeros(12, device=like.device), allowed) if filtered else None

    def scores(compile: bool, hidden: Tensor, trainable: Tensor | None = None) -> Tensor:
        scale = head.transform.scale
        softcap = head.transform.softcap
        used = weight if trainable is None else trainable
        tiled = partial(token_logprobs, entropy=True, scale=scale, softcap=softcap, tile=(6, 80), dtype=dtype)
        found = tiled(hidden, used, targets, compile=compile, kept=kept)
        return found.logprobs if trainable is None or found.entropy is None else found.logprobs + found.entropy

    tolerance = TOLERANCE if dtype == like.dtype == torch.float32 else HALF_TOLERANCE
    agree = partial(_agree, partial(scores, True), partial(scores, False), hidden, tolerance=tolerance)
    with network.running():
        require_everywhere(agree() and agree(weight), "its result differs from the plain tile's")
    return True
