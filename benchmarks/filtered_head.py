"""What top-k, top-p and min-p cost in the head, forward and backward, as a ratio to the time without a filter."""

import argparse
import statistics

import torch
from measure import clock, print_row

from lightning_grpo.model.head import FusedHead
from lightning_grpo.ops.tiles import Transform
from lightning_grpo.records import Filter, Kept

COUNTS = {"no filter": None, "20 ids kept": 20, "2,000 ids kept": 2000, "top-p, with no count": 0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shape = "TOKENS", "HIDDEN", "VOCABULARY"
    parser.add_argument("--shape", type=int, nargs=3, default=[512, 1024, 151_936], metavar=shape)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    tokens, size, vocabulary = options.shape
    device = options.device
    like = dict(device=device, dtype=getattr(torch, options.dtype))
    layer = torch.nn.Linear(size, vocabulary, bias=False, **like).requires_grad_(False)
    head = FusedHead(layer, Transform(), vocabulary, compile=device == "cuda")
    states = torch.randn(tokens, size, **like).requires_grad_()
    inputs = states, torch.arange(tokens, device=device), torch.randint(vocabulary, (tokens,), device=device), 0.7
    tile = (1024, 2048) if device == "cpu" else (4096, 8192)

    def seconds_for(count: int | None) -> float:
        start = clock(device)
        kept = None
        if count is not None:
            kept = head.kept_set(*inputs, Kept(torch.full((tokens,), count), Filter(top_p=0.9)), tile)
        head.logprobs(*inputs, True, tile, kept).logprobs.mean().backward()
        return clock(device) - start

    rounds = [{name: seconds_for(count) for name, count in COUNTS.items()} for _ in range(1 + options.repeats)][1:]
    print_row("frozen head", "ms", "ratio", header=True)
    for name in COUNTS:
        ratio = statistics.median(one[name] / one["no filter"] for one in rounds)
        print_row(name, f"{1e3 * statistics.median(one[name] for one in rounds):.0f}", f"{ratio:.2f}")


if __name__ == "__main__":
    main()
