"""Log-probs of chosen tokens from hidden states, one tile of logits at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightning_grpo.errors import REFUSALS, reason_to_step_aside, require
from lightning_grpo.ops.agreement import agree, made_up, tolerance_of
from lightning_grpo.ops.devices import KERNEL_DEVICES, first_launch
from lightning_grpo.ops.filters import KeptSet
from lightning_grpo.ops.matmul import TileProducts, onednn_linear, takes_onednn

# e^-60 adds nothing to a float32 sum. The floor keeps out 0 × -inf, and denormals, which slow a CPU's matmuls.
LOG_FLOOR = -60.0
_ByRow = tuple[Tensor, ...]  # each with a value for every row of a tile
_Band = tuple[slice, Tensor, Iterator[tuple[Tensor, "_Tile"]]]


@dataclass(frozen=True, slots=True)
class TokenScores:
    logprobs: Tensor  # [tokens], float32
    entropy: Tensor | None  # [tokens], float32; always of the whole distribution
    unfiltered_logprobs: Tensor | None = None  # [tokens], float32, where `logprobs` are those of a filtered one

    @classmethod
    def of(cls, with_entropy: bool, logprobs: Tensor, entropy: Tensor, filtered: Tensor | None = None) -> Self:
        wanted = entropy if with_entropy else None
        return cls(logprobs, wanted) if filtered is None else cls(filtered, wanted, logprobs)

    def split(self, counts: list[int]) -> list["TokenScores"]:
        def parts(values: Tensor | None) -> Sequence[Tensor | None]:
            return [None] * len(counts) if values is None else values.split(counts)

        return list(map(TokenScores, self.logprobs.split(counts), parts(self.entropy), parts(self.unfiltered_logprobs)))


@dataclass(frozen=True, slots=True)
class Transform:
    """All that lies between the head's output and the softmax: `softcap·tanh(scale·x/softcap) / temperature`."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        if self.softcap is not None:
            return torch.tanh(x * (self.scale / self.softcap)) * (self.softcap / self.temperature)
        return x if self.scale == self.temperature else x * (self.scale / self.temperature)

    @property
    def gain(self) -> float:
        """The derivative at zero."""
        return self.scale / self.temperature

    @property
    def ceiling(self) -> float | None:
        return None if self.softcap is None else self.softcap / self.temperature

    def damping(self, z: Tensor) -> Tensor | None:
        """The derivative at the output `z`, over `gain`; None where that is 1."""
        return None if self.softcap is None else 1 - (z * (self.temperature / self.softcap)).square()


class _Tile(NamedTuple):
    columns: slice
    weight: Tensor  # those rows of the head's
    targets: Tensor  # counted from its first column
    kept: KeptSet | None


@dataclass(frozen=True, slots=True)
class _Job:
    transform: Transform
    tile: tuple[int, int]
    dtype: torch.dtype
    entropy: bool
    fused: bool
    gather_slope: bool  # the head is frozen and a gradient is wanted
    may_switch_precision: bool
    kept: KeptSet | None

    def bands(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Iterator[_Band]:
        """For some rows at a time: their states, and then their logits tile by tile, which all share one buffer."""
        height, width = min(len(hidden), self.tile[0]), min(len(weight), self.tile[1])
        space = hidden.new_empty(height * width, dtype=torch.float32)

        def tiles(rows: slice, states: Tensor) -> Iterator[tuple[Tensor, _Tile]]:
            multiply = TileProducts(states, width, self.may_switch_precision)
            for columns in _spans(len(weight), width):
                part = weight[columns].to(self.dtype)
                x = multiply(part, None if bias is None else bias[columns].to(self.dtype), space)
                kept = self.kept and self.kept.part(rows, columns)
                yield x, _Tile(columns, part, targets[rows] - columns.start, kept)

        for rows in _spans(len(hidden), self.tile[0]):
            states = hidden[rows].to(self.dtype)
            yield rows, states, tiles(rows, states)


def _spans(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _put_at_targets(tile: Tensor, targets: Tensor, values: Tensor) -> Tensor:
    """Gives each row's target its value, [rows, 1], if it lies in this tile. It overwrites `tile`."""
    column = targets.clamp(0, tile.shape[1] - 1)[:, None]
    return tile.scatter_(1, column, torch.where(column == targets[:, None], values, tile.gather(1, column)))


def _fold(x: Tensor, tile: _Tile, running: _ByRow, job: _Job) -> tuple[_ByRow, Tensor, Tensor]:
    """Fold one tile into each row's running sums. Overwrites `x`.

    Also returns the tile's weights in E_p[W], and the factor that brings earlier sums to the new peak. The target is
    left out of both those weights and `others`: W[target] − E_p[W] would cancel to noise where p is near 1.
    So is whatever lies outside `kept`.
    """
    peak, total, others, moment, chosen = running
    _, _, targets, kept = tile
    z = job.transform(x)
    is_kept = None if kept is None else kept.above_floor(z)
    column = targets.clamp(0, z.shape[1] - 1)[:, None]
    inside = column[:, 0] == targets
    chosen = torch.where(inside, z.gather(1, column)[:, 0], chosen)
    damping = job.transform.damping(z)
    new_peak = torch.maximum(peak, z.amax(1))
    rescale = (peak - new_peak).exp()
    z = z.sub_(new_peak[:, None]).clamp_(min=LOG_FLOOR)
    weights = z.exp() if job.entropy else z.exp_()
    if job.entropy:
        moment = rescale * (moment + (peak - new_peak) * total) + z.mul_(weights).sum(1)
    at_target = (chosen - new_peak).clamp(min=LOG_FLOOR).exp()
    weights = _put_at_targets(weights, targets, torch.zeros_like(peak)[:, None])
    mass = weights.sum(1)
    total = rescale * total + mass + torch.where(inside, at_target, 0.0)
    if is_kept is not None:
        mass = weights.mul_(is_kept).sum(1)
    others = rescale * others + mass
    if damping is not None:
        weights.mul_(damping)
    return (new_peak, total, others, moment, chosen), weights.to(job.dtype), rescale


def _logit_gradient(x: Tensor, tile: _Tile, rows: _ByRow, by_entropy: Tensor | None, job: _Job) -> Tensor:
    """The gradient with respect to one tile of the head's output. Overwrites `x`."""
    log_total, entropy, by_logprob, at_target, log_kept, by_filtered = (value[:, None] for value in rows)
    z = job.transform(x)
    damping = job.transform.damping(z)
    from_filtered = None
    if (kept := tile.kept) is not None:
        from_filtered = (z - log_kept).clamp_(LOG_FLOOR, 0).exp_().mul_(kept.above_floor(z)).mul_(by_filtered)
    logprobs = z.sub_(log_total).clamp_(min=LOG_FLOOR)
    from_entropy = None if by_entropy is None else logprobs.exp().mul_(logprobs + entropy).mul_(by_entropy[:, None])
    gradient = logprobs.exp_().mul_(-by_logprob)
    if from_filtered is not None:
        gradient.sub_(from_filtered)
    gradient = _put_at_targets(gradient, tile.targets, at_target)
    if from_entropy is not None:
        gradient.sub_(from_entropy)
    return (gradient if damping is None else gradient.mul_(damping)).to(job.dtype)


def _fused_fold(x: Tensor, tile: _Tile, running: _ByRow, job: _Job) -> tuple[_ByRow, Tensor, Tensor]:
    from lightning_grpo.ops.tile_kernel import fold_rows, launch

    weights = torch.empty_like(x, dtype=job.dtype)
    rescale = torch.empty_like(running[0])
    tensors = [tile.targets, *running, weights, rescale]
    launch(fold_rows, x, tensors, tile.kept, job.transform.gain, job.transform.ceiling)()
    return running, weights, rescale


def _fused_gradient(x: Tensor, tile: _Tile, rows: _ByRow, by_entropy: Tensor | None, job: _Job) -> Tensor:
    from lightning_grpo.ops.tile_kernel import gradient_rows, launch

    gradient = torch.empty_like(x, dtype=job.dtype)
    tensors = [tile.targets, *rows, torch.zeros_like(rows[0]) if by_entropy is None else by_entropy, gradient]
    launch(gradient_rows, x, tensors, tile.kept, job.transform.gain, job.transform.ceiling)()
    return gradient


def _add_matmul(total: Tensor, a: Tensor, b: Tensor) -> None:
    if takes_onednn(a, b.T):
        total.add_(onednn_linear(a, b.T, None))
    elif a.dtype == total.dtype:
        total.addmm_(a, b)
    else:
        total.add_(a @ b)


class _TiledHead(torch.autograd.Function):
    """Gives the log-probs, the entropy, and the log-probs within `job.kept`, which without it are not to be used."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, job: _Job
    ) -> tuple[Tensor, Tensor, Tensor]:
        fold = _fused_fold if job.fused else _fold
        sums = hidden.new_zeros((5, len(hidden)), dtype=torch.float32)
        sums[0] = -1e30  # not -inf, whose difference from the first peak would make 0 × inf
        expected = torch.zeros_like(hidden, dtype=torch.float32) if job.gather_slope else None
        with torch.autocast(hidden.device.type, enabled=False):
            for rows, _, tiles in job.bands(hidden, weight, bias, targets):
                running = tuple(row[rows].clone() for row in sums)
                for x, tile in tiles:
                    running, weights, rescale = fold(x, tile, running, job)
                    if expected is not None:
                        _add_matmul(expected[rows].mul_(rescale[:, None]), weights, tile.weight)
                    del weights
                sums[:, rows] = torch.stack(running)
            peak, total, others, moment, chosen = sums
            entropy = total.log() - moment / total
            logprobs = chosen - peak - total.log()
            # A target that is kept alone has a log-prob of exactly 0, however far it has fallen below the peak.
            filtered = -torch.logaddexp(others.log() + (peak - chosen), torch.zeros_like(peak))
            mass = total if job.kept is None else others + (chosen - peak).clamp(min=LOG_FLOOR).exp()
            miss = others / mass
            if expected is not None:  # turn it into the gradient of each log-prob with respect to its hidden state
                damping = job.transform.damping(chosen)
                pull = miss if damping is None else miss * damping
                expected.div_(-mass[:, None]).addcmul_(weight[targets], pull[:, None]).mul_(job.transform.gain)
        ctx.job = job
        ctx.set_materialize_grads(False)
        facts = torch.stack([peak + total.log(), entropy, -logprobs.expm1(), chosen - filtered, miss])
        ctx.save_for_backward(hidden, weight, bias, targets, expected, facts)
        return logprobs, entropy, filtered

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, by_logprob: Tensor | None, by_entropy: Tensor | None, by_filtered: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, slope, facts = ctx.saved_tensors
        log_total, entropy, unfiltered_miss, log_kept, miss = facts
        job: _Job = ctx.job
        slope_suffices = by_entropy is None and (job.kept is None or by_logprob is None)
        by_logprob = torch.zeros_like(miss) if by_logprob is None else by_logprob
        by_filtered = torch.zeros_like(miss) if by_filtered is None else by_filtered
        by_slope = by_logprob if job.kept is None else by_filtered
        if slope is not None and slope_suffices:
            return (slope * by_slope[:, None]).to(hidden.dtype), None, None, None, None

        logit_gradient = _fused_gradient if job.fused else _logit_gradient
        to_hidden, to_weight, to_bias = (
            torch.zeros_like(value, dtype=torch.float32) if wanted else None
            for value, wanted in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )
        gain = job.transform.gain
        at_target = by_slope * miss if job.kept is None else by_slope * miss + by_logprob * unfiltered_miss
        by_token = log_total, entropy, by_logprob * gain, at_target * gain, log_kept, by_filtered * gain
        with torch.autocast(hidden.device.type, enabled=False):
            for rows, states, tiles in job.bands(hidden, weight, bias, targets):
                own = tuple(value[rows].clone() for value in by_token)
                entropy_weight = None if by_entropy is None else by_entropy[rows] * gain
                for x, tile in tiles:
                    gradient = logit_gradient(x, tile, own, entropy_weight, job)
                    if to_hidden is not None:
                        _add_matmul(to_hidden[rows], gradient, tile.weight)
                    if to_weight is not None:
                        _add_matmul(to_weight[tile.columns], gradient.T, states)
                    if to_bias is not None:
                        to_bias[tile.columns] += gradient.sum(0, dtype=torch.float32)
        return to_hidden, to_weight, to_bias, None, None


@cache
def kernel_fault(device: torch.device, dtype: torch.dtype, is_capped: bool) -> str | None:
    """Why the Triton kernels cannot fold the tiles here. None once they have been seen to give the plain results."""
    like = torch.empty(0, dtype=torch.float32, device=device)
    hidden = made_up(like, 6, 40, seed=1)
    weight = made_up(like, 160, 40, seed=2) / 4
    targets = torch.arange(0, 156, 26, device=device)
    transform = Transform(0.9, 3.0 if is_capped else None, 0.7)
    filtered = KeptSet(torch.zeros_like(hidden[:, 0]), torch.arange(160, device=device) % 7 > 0)

    def scores(fused: bool, kept: KeptSet | None, hidden: Tensor, trainable: Tensor | None = None) -> Tensor:
        job = _Job(transform, (6, 80), dtype, True, fused, trainable is None, False, kept)
        found = _TiledHead.apply(hidden, weight if trainable is None else trainable, None, targets, job)
        return found[0 if kept is None else 2] + (0 if trainable is None else found[1])

    try:
        with first_launch(device), torch.inference_mode(False):
            for kept, inputs in product((None, filtered), ([hidden], [hidden, weight])):  # the head frozen, and not
                both = partial(scores, True, kept), partial(scores, False, kept)
                if not agree(*both, *(x.clone() for x in inputs), tolerance=tolerance_of(dtype)):
                    return "its result differs from the plain tile's"
    except REFUSALS as error:
        return reason_to_step_aside(error)
    return None


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    entropy: bool = False,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    tile: tuple[int, int] = (1024, 2048),
    dtype: torch.dtype | None = None,
    compile: bool | None = None,
    kept: KeptSet | None = None,
    may_switch_precision: bool = True,
) -> TokenScores:
    """`log_softmax(hidden @ weight.T)` at `targets`, differentiable, without the tokens × vocabulary tensor.

    A frozen `weight` costs two matmuls for forward and backward together, a trainable one four.

    Args:
        hidden: [tokens, hidden size].
        weight: [vocabulary, hidden size].
        targets: [tokens], each below the vocabulary's size.
        entropy: Also return each token's entropy, which is differentiable too.
        bias: [vocabulary].
        scale: Multiplies the logits.
        softcap: `c` in `c·tanh(x/c)`, applied after the scale.
        temperature: Divides the logits last.
        tile: Tokens and vocabulary entries in one tile.
        dtype: Of the matmuls' factors; by default autocast's, else the wider of the inputs'. The logits are float32.
        compile: Do the work on a tile in one Triton kernel, where that can run; by default on CUDA.
        kept: Renormalise the log-probs over these entries, as a sampler with a filter does.
        may_switch_precision: On a CPU, bf16 factors keep their speed only through one of torch's global switches,
            which is set around each matmul. Pass False if another thread may multiply float32 matrices meanwhile.
    """
    shapes = tuple(hidden.shape), tuple(weight.shape), tuple(targets.shape)
    fits = hidden.ndim == weight.ndim == 2 and hidden.shape[1] == weight.shape[1] and targets.shape == hidden.shape[:1]
    require(fits, f"Expected hidden [N, H], weight [V, H] and targets [N], but got {shapes}.")
    require(temperature > 0 and min(tile) > 0, f"temperature={temperature} and tile={tile} must be positive.")
    device = hidden.device.type
    in_vocabulary = ((targets >= 0) & (targets < len(weight))).all()
    if device == "mps":  # which has no asynchronous assertion
        require(bool(in_vocabulary), "A target lies outside the vocabulary.")
    else:  # a GPU's queue must not drain
        torch._assert_async(in_vocabulary, "A target lies outside the vocabulary.")
    if dtype is None:
        wider = torch.promote_types(hidden.dtype, weight.dtype)
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else wider
    frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
    wants_kernel = device in KERNEL_DEVICES if compile is None else compile
    fused = wants_kernel and kernel_fault(hidden.device, dtype, softcap is not None) is None
    gather_slope = frozen and hidden.requires_grad and torch.is_grad_enabled()
    transform = Transform(scale, softcap, temperature)
    job = _Job(transform, tile, dtype, entropy, fused, gather_slope, may_switch_precision, kept)
    logprobs, entropies, filtered = _TiledHead.apply(hidden, weight, bias, targets.long(), job)
    return TokenScores.of(entropy, logprobs, entropies, None if kept is None else filtered)
