"""One rollout of unequal lengths on a real model, beside TRL's and vLLM's.

Every engine gets the same prompts, and must write the same number of tokens for each completion. Ours and TRL's have a
LoRA of rank 16. vLLM runs the bare model, as it does for TRL, which merges the adapter first.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from unittest.mock import patch

import lightning as L
import torch
import transformers
from measure import QUIET, apart, clock, print_row
from workloads import Workload

from lightning_grpo import GRPOModule, PromptDataModule, Sampling
from lightning_grpo.ops.paged_attention import power_of_two
from lightning_grpo.records import Request, Sample
from lightning_grpo.rollout import TransformersRollout
from lightning_grpo.rollout.base import Usage
from lightning_grpo.rollout.local.sampler import Sampler, Sequence
from lightning_grpo.rollout.local.shared import Batch

TEXT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(name: str, device: str, dtype: str):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    return model, transformers.AutoTokenizer.from_pretrained(name)


class _Limited(Sequence):
    limit: int

    @property
    def tokens_left(self) -> int:
        return self.limit - len(self.ids)


class Scripted(TransformersRollout):
    """The real engine, whose completions are as long as those of `samples`. With `forces`, they have their tokens."""

    def __init__(self, samples: list[Sample], forces: bool = False, **options) -> None:
        super().__init__(**options)
        self.samples = samples
        self.forces = forces
        self.pass_seconds: dict[int, list[float]] = defaultdict(list)  # of the last rollout, by the batch's size

    def setup(self, context) -> None:
        super().setup(replace(context, stop_ids=frozenset()))

    @contextmanager
    def _decoding(self, sampling: Sampling):
        samples = iter(self.samples)
        self.pass_seconds.clear()

        def group(request: Request, plain=Sequence.group) -> list[Sequence]:
            sequences = [_Limited(request, sequence.next_number) for sequence in plain(request)]
            for sequence, sample in zip(sequences, samples, strict=False):
                sequence.limit = len(sample.ids)
                if self.forces:
                    sequence.next_number = chain(map(float, sample.ids), repeat(0.0)).__next__
            return sequences

        def draw(sampler: Sampler, logits: torch.Tensor, numbers: torch.Tensor, plain=Sampler.draw) -> torch.Tensor:
            """Each number is a token, which is made certain. The real sampler then draws it, at its real cost."""
            return plain(sampler, logits.scatter_(1, numbers.long()[:, None], 1e4), torch.full_like(numbers, 0.5))

        def advance(batch: Batch, plain=Batch.advance) -> list[Sequence]:
            rows = len(batch.scheduler.running)
            before = batch.usage.steps
            start = time.perf_counter()  # to wait for the device would undo the engine's looking ahead
            ended = plain(batch)
            if rows and (passes := batch.usage.steps - before):
                self.pass_seconds[power_of_two(rows)].append((time.perf_counter() - start) / passes)
            return ended

        with super()._decoding(sampling) as session, ExitStack() as stack:
            stack.enter_context(patch.object(Sequence, "group", group))
            stack.enter_context(patch.object(Batch, "advance", advance))
            if self.forces:
                stack.enter_context(patch.object(Sampler, "draw", draw))
            yield session


def timed(loader: Callable, rollouts: list[list[Sample]], device: str, **options) -> tuple[float, Usage]:
    """The sums over all rollouts but the first, which compiles and checks what it needs."""
    model, tokenizer = loader()
    seconds = []
    usages = []
    sampling = Sampling(8, max(len(sample.ids) for sample in chain(*rollouts)))
    engine = Scripted(rollouts[0], compile=device == "cuda", **options)

    class Timed(GRPOModule):
        def validation_step(self, *_) -> None:
            for samples in rollouts:
                engine.samples = samples
                engine.rest()
                engine.begin(rounding_seed=0)  # as in training, so that the adapter is folded
                requests = [Request(sample.prompt, [n], len(sample.ids)) for n, sample in enumerate(samples)]
                written = {}
                start = clock(device)
                with engine.open_stream(sampling) as stream:
                    stream.submit(requests)
                    while stream.busy:
                        written |= {arrival.request: arrival.completion.ids for arrival in stream.advance()}
                seconds.append(clock(device) - start)
                usages.append(stream.usage)
                for request, sample in zip(requests, samples, strict=True):
                    assert len(written[request]) == len(sample.ids)
                    assert written[request] == sample.ids or not engine.forces

    settings = dict(processor=tokenizer, lora={"r": 16}, sampling=sampling, rollout=engine)
    module = Timed(model, rewards=[lambda completion: 0.0], **settings)
    # The batch and the cache are sized for these rows.
    longest = max(len(sample.prompt.ids) for sample in chain(*rollouts))
    rows = [{"prompt": tokenizer.decode([10 + n] * longest)} for n in range(-(-max(map(len, rollouts)) // 8))]
    precision = "32-true" if model.dtype == torch.float32 else "bf16-mixed"
    trainer = L.Trainer(accelerator=device, devices=1, precision=precision, **QUIET)
    trainer.validate(module, PromptDataModule(val=rows, batch_size=len(rows), chat=False), verbose=False)
    return sum(seconds[1:]), sum(usages[1:], Usage())


def ours(loader: Callable, work: Workload, device: str) -> float:
    seconds, _ = timed(loader, [Workload("", 4, 4, prompts=1).samples(), work.samples()], device)
    return seconds


def trl(loader: Callable, work: Workload, device: str) -> float:
    import trainers

    def load_with_given_lengths():
        model, tokenizer = loader()
        generate = model.generate
        lengths = torch.tensor(work.lengths(), device=device)

        def end_as_given(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            widths.append(ids.shape[1])
            scores[:, tokenizer.eos_token_id] = torch.where(lengths <= len(widths), 1e9, -1e9)
            return scores

        model.generate = lambda *args, **kwargs: generate(*args, logits_processor=[end_as_given], **kwargs)
        return model, tokenizer

    widths, (model, tokenizer) = [], loader()
    rows = [{"prompt": tokenizer.decode(ids)} for ids in work.prompt_ids()]
    job = trainers.Job(
        load_with_given_lengths, rows, work.cap, work.generations, 1, device, model.dtype != torch.float32
    )
    del model
    timing = trainers.trl(job, work.generations, rollout_only=True)
    assert timing.lengths == work.lengths()
    return timing.rollout


def vllm_here(name: str, work: Workload, dtype: str, **options) -> float:
    import vllm

    engine = vllm.LLM(name, dtype=dtype, max_model_len=work.prompt_tokens + work.cap, **options)
    sampling = partial(vllm.SamplingParams, ignore_eos=True, logprobs=0, detokenize=False, top_p=work.top_p)
    for rollout in (Workload("", 4, 4, prompts=1, prompt_tokens=9), work):
        prompts = [{"prompt_token_ids": sample.prompt.ids} for sample in rollout.samples()]
        settings = [sampling(max_tokens=length) for length in rollout.lengths()]
        start = clock()
        results = engine.generate(prompts, settings, use_tqdm=False)
    assert [len(result.outputs[0].token_ids) for result in results] == work.lengths()
    return clock() - start


def vllm_with(python: str, name: str, work: Workload, dtype: str, **options) -> float:
    """vLLM pins its own torch, so it may live in another environment."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "seconds")
        call = json.dumps([str(result), name, vars(work), dtype, options])
        environment = os.environ | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        environment["VLLM_CPU_NUM_OF_RESERVED_CPU"] = "0"  # or it would compute on one core fewer than the others
        environment |= {"TORCH_COMPILE_DISABLE": "1"} if options.get("enforce_eager") else {}
        subprocess.run([python, __file__, "--vllm-call", call], check=True, env=environment)
        return float(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=["ours", "TRL", "vLLM"])
    parser.add_argument("--model", default=TEXT)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--median", type=int, default=48)
    parser.add_argument("--cap", type=int, default=256)
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--vllm-python", default=".venv-vllm/bin/python")
    parser.add_argument("--vllm-call", help=argparse.SUPPRESS)
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    if options.vllm_call:
        result, name, work, dtype, more = json.loads(options.vllm_call)
        Path(result).write_text(str(vllm_here(name, Workload(**work), dtype, **more)))
        return
    from step import chat, problem

    template = partial(transformers.AutoTokenizer.from_pretrained(options.model).apply_chat_template, return_dict=False)
    prompts = [template(chat(problem(n)), add_generation_prompt=True) for n in range(options.prompts)]
    work = Workload(options.model, options.median, options.cap, len(prompts), 8, max(map(len, prompts)), prompts)
    loader = partial(load, options.model, options.device, options.dtype)
    on_cpu = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 30} if options.device == "cpu" else {}
    python = options.vllm_python if Path(options.vllm_python).exists() else sys.executable
    runs = {
        "ours": partial(ours, loader, work, options.device),
        "TRL": partial(trl, loader, work, options.device),
        "vLLM": partial(vllm_with, python, options.model, work, options.dtype, **on_cpu),
    }
    lengths = work.lengths()
    print(f"{len(lengths)} completions of {min(lengths)} to {max(lengths)} tokens, {sum(lengths):,} in all\n")
    print_row("engine", "rollout, s", "over the first", header=True)
    first = None
    for engine in options.engines:
        seconds = apart(runs[engine])
        first = first or seconds
        print_row(engine, f"{seconds:.1f}", f"{seconds / first:.2f}")


if __name__ == "__main__":
    main()
