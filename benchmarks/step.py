"""Whole steps (generate, score, update) beside TRL: LoRA r=16, 8 generations, rewards that differ in every group."""

import argparse
from functools import partial

import torch
import trainers
import transformers
from measure import GIB, apart, clock, fastest_linear, print_row
from PIL import Image

TEXT, VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
# TRL's fastest on one CPU, among 2, 4 and 8; "shared" takes few-shot's. On another device, try them all.
TRL_ROWS = {"math": [8], "few-shot": [2], "vision": [2], "shared": [2]}


def problem(n: int) -> str:
    return (
        f"A bakery makes {12 + n} trays of rolls each morning, with {8 + 2 * n} rolls on every tray. It sells a "
        f"quarter of them before noon, gives {3 + n} to a school, and packs the rest in bags of 4. How many "
        "bags does it fill? Explain each step in plain words, check your work, and then give the final number."
    )


def chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def load(name: str, sees: bool, device: str, dtype: str):
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(name, dtype=dtype).to(device)
    if sees:
        return model, transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def job_for(workload: str, options: argparse.Namespace) -> trainers.Job:
    shots = "".join(f"{problem(n)}\nCount them.\n\n" for n in range(8))
    picture = Image.effect_mandelbrot((512, 512), (-2, -1.5, 1, 1.5), 100).convert("RGB")
    rows, new_tokens = {
        "math": ([{"prompt": chat(problem(n))} for n in range(2)], 128),
        "few-shot": ([{"prompt": chat(shots + problem(9))}], 32),
        "shared": ([{"prompt": chat(shots + problem(9 + n))} for n in range(4)], 32),
        "vision": ([{"prompt": chat("Describe this picture in detail."), "image": picture}], 16),
    }[workload]
    name = options.vision_model if workload == "vision" else options.model
    loader = partial(load, name, workload == "vision", options.device, options.dtype)
    return trainers.Job(
        loader, rows, new_tokens, steps=options.steps, device=options.device, bf16=options.dtype == "bfloat16"
    )


def product_speed(device: str, dtype: str) -> float:
    """Floating-point operations a second in a large matrix product, at best."""
    a = torch.randn(*[2048 if device == "cpu" else 8192] * 2, device=device, dtype=getattr(torch, dtype))
    seconds = []
    for _ in range(8):
        start = clock(device)
        fastest_linear(a, a)
        seconds.append(clock(device) - start)
    return 2 * len(a) ** 3 / min(seconds)


def needed_operations(job: trainers.Job, timing: trainers.Timing) -> float:
    """Of the frozen linear layers, with each prefix once: one product in generation, and two in the update."""
    model, _ = job.load()
    sizes = {n: m.weight.numel() for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    head, tower = sizes.pop("lm_head"), sum(sizes.pop(name) for name in list(sizes) if "vis" in name)
    vision = getattr(model.config, "vision_config", None)
    patches = len(job.rows) * (512 // vision.patch_size) ** 2 if tower else 0
    new = sum(timing.lengths)
    return 2 * (3 * (timing.details["distinct"] + new) * sum(sizes.values()) + 3 * new * head + patches * tower)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(TRL_ROWS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--model", default=TEXT)
    parser.add_argument("--vision-model", default=VISION)
    parser.add_argument("--steps", type=int, help="the last is timed; by default 2, or 3 in half precision")
    parser.add_argument("--trl-rows", type=int, nargs="*", help="rows a pass to try for TRL")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    options.steps = options.steps or (2 if options.dtype == "float32" else 3)  # whose second repeats a check

    columns = "workload", "trainer", "step (rollout), s", "tokens", "peak, GiB", "our speed-up", "our memory"
    print_row(*columns, "share of product speed", header=True)
    for workload in options.workloads:
        job = job_for(workload, options)
        speed, ours = apart(product_speed, options.device, options.dtype), apart(trainers.ours, job)
        operations = apart(needed_operations, job, ours)
        tried = TRL_ROWS[workload] if options.trl_rows is None else options.trl_rows
        theirs = {f"TRL, {rows} rows a pass": apart(trainers.trl, job, rows) for rows in tried}
        for name, timing in {"ours": ours, **dict(sorted(theirs.items(), key=lambda item: item[1].step))}.items():
            ratios = (
                ("", "") if timing is ours else (f"{timing.step / ours.step:.1f}×", f"{ours.peak / timing.peak:.0%}")
            )
            tokens = f"{sum(ours.details['prompts'])} + {sum(timing.lengths)}"
            cells = f"{timing.step:.1f} ({timing.rollout:.1f})", tokens, f"{timing.peak / GIB:.2f}", *ratios
            print_row(workload, name, *cells, f"{operations / timing.step / speed:.0%}" if timing is ours else "")


if __name__ == "__main__":
    main()
