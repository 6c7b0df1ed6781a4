"""The head alone, forward with entropy and backward, beside the bare products, the dense way, TRL and Liger."""

import argparse
import statistics

import torch
from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss
from measure import MIB, Peak, clock, fastest_linear, print_row
from trl.kernels.chunked_logprob import ChunkedLogProbFunction

from lightning_grpo import token_logprobs

SEQUENCES = 8


def ours(hidden, weight, targets):
    token_logprobs(hidden, weight, targets, entropy=True).logprobs.mean().backward()


@torch.no_grad()
def bare_products(hidden, weight, targets):
    """The fewest that any method needs, by the kernel that ours takes: two, or three for a trainable head."""
    for part in weight.split(2048):
        for rows in hidden.split(1024):
            tile = fastest_linear(rows, part)
            fastest_linear(tile, part.T)
            if weight.requires_grad:
                fastest_linear(tile.T, rows.T)


def dense(hidden, weight, targets):
    table = (hidden @ weight.T).float().log_softmax(-1)
    with torch.no_grad():
        (table.exp() * table).sum(-1)
    table.gather(1, targets[:, None]).mean().backward()


def trl(hidden, weight, targets):
    logprobs, *_ = ChunkedLogProbFunction.apply(
        hidden, weight, None, targets, 1.0, 32768, None, 1.0, ("log_probs", "entropy")
    )
    logprobs.mean().backward()


def liger(hidden, weight, targets):
    ids = targets.view(SEQUENCES, -1)
    loss = LigerFusedLinearGRPOLoss(beta=0.0, use_ref_model=False, compiled=hidden.is_cuda, loss_type="bnpo")
    advantages = torch.ones(SEQUENCES, device=hidden.device)
    loss(hidden.view(*ids.shape, -1), weight, ids, torch.ones_like(ids), advantages)[0].backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape", type=int, nargs=3, default=[2048, 896, 151_936], metavar=("TOKENS", "HIDDEN", "VOCABULARY")
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    (tokens, size, vocabulary), device = options.shape, options.device
    like = dict(device=device, dtype=getattr(torch, options.dtype))
    hidden, weight = (
        torch.randn(tokens, size, **like).requires_grad_(),
        torch.randn(vocabulary, size, **like).mul_(0.03),
    )
    targets, methods = torch.randint(vocabulary, (tokens,), device=device), [ours, bare_products, dense, trl, liger]

    print_row("head", "method", "seconds", "time over ours", "extra MiB", header=True)
    for trainable in (False, True):
        weight.requires_grad_(trainable)
        seconds, extra = {method: [] for method in methods}, {}
        for method in methods:  # to load and compile what each needs
            method(hidden[:64], weight, targets[:64])
        for method in methods * options.repeats:
            hidden.grad = weight.grad = None
            peak, start = Peak(device), clock(device)
            method(hidden, weight, targets)
            seconds[method].append(clock(device) - start)
            extra[method] = max(extra.get(method, 0), peak() - (0 if weight.grad is None else weight.grad.nbytes))
        for method in methods:
            ratio = statistics.median(a / b for a, b in zip(seconds[method], seconds[ours], strict=True))
            cells = f"{statistics.median(seconds[method]):.1f}", f"{ratio:.2f}", round(extra[method] / MIB)
            print_row("trainable" if trainable else "frozen", method.__name__.replace("_", " "), *cells)


if __name__ == "__main__":
    main()
