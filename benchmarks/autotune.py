"""MemoryAutotune: its predicted peak beside the measured one, its speed beside hand-set sizes, and a 4 GiB limit."""

import argparse
import resource
from functools import partial

import lightning as L
import step
import trainers
from context import Given
from measure import GIB, MIB, Peak, apart, print_row

from lightning_grpo.callbacks import MemoryAutotune

WIDE = dict(hidden_size=512, intermediate_size=1536, max_position_embeddings=4096, vocab_size=151_936)


def random_model(family: str):
    import tiny_models
    from tiny_vlms import word_tokenizer

    tiny_models.MAX_PARAMETERS = 10**9
    return tiny_models.tiny_model(family, **WIDE), word_tokenizer()


def predicted_and_measured(job: trainers.Job, **settings) -> tuple[float, int]:
    class Watch(L.Callback):
        def on_train_start(self, *_):
            self.peak = Peak()

        def on_train_end(self, *_):
            self.measured = self.peak()

    trainers.ours(job, (tuner := MemoryAutotune(), watch := Watch()), **settings)
    return max(tuner.predicted_bytes.values()), watch.measured


def under_limit(job: trainers.Job, gib: float) -> trainers.Timing:
    resource.setrlimit(resource.RLIMIT_DATA, (int(gib * GIB),) * 2)
    return trainers.ours(job, (MemoryAutotune(),))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2, help="interleaved; the fastest counts")
    parser.add_argument("--verbose", action="store_true")
    parser.set_defaults(model=step.TEXT, vision_model=step.VISION, device="cpu", dtype="float32", steps=2)
    options = parser.parse_args()
    few_shot = step.job_for("few-shot", options)

    print_row("model", "predicted, MiB", "measured, MiB", "ratio", header=True)
    jobs = {"SmolLM2-135M": (few_shot, {})}
    for family in ("lfm2", "qwen3_moe"):
        job = trainers.Job(partial(random_model, family), [{"prompt": "w5 " * 400}], 100)
        jobs[f"{family}, random, 512 wide"] = job, {"rollout": Given()}
    for name, (job, settings) in jobs.items():
        predicted, measured = apart(partial(predicted_and_measured, job, **settings), tight_heap=True)
        print_row(name, round(predicted / MIB), measured // MIB, f"{predicted / measured:.2f}")

    print()
    print_row("few-shot workload", "step, s", "micro_batch_tokens", "checkpointing", header=True)
    runs = {"tuned": partial(trainers.ours, few_shot, (MemoryAutotune(),))}
    runs |= {f"by hand, {n}": partial(trainers.ours, few_shot, micro_batch_tokens=n) for n in (900, 2048)}
    rounds = [{name: apart(run) for name, run in runs.items()} for _ in range(options.repeats)]
    best = {name: min((timings[name] for timings in rounds), key=lambda timing: timing.step) for name in runs}
    for name, timing in (best | {"tuned, under ulimit -d of 4 GiB": apart(under_limit, few_shot, 4)}).items():
        sizes = timing.details["sizes"]
        print_row(name, f"{timing.step:.1f}", sizes["micro_batch_tokens"], sizes["gradient_checkpointing"])


if __name__ == "__main__":
    main()
