"""Runs tiny models through the real Trainer, and records what each optimizer step saw."""

import copy
import json
import os
import random
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path

import dense
import lightning as L
import torch
from peft import LoraConfig, get_peft_model
from tiny_models import tiny_model
from tiny_vlms import word_tokenizer
from torch.distributed.tensor import DTensor

from lightning_grpo import Environment, GRPOModule, PromptDataModule, Sampling
from lightning_grpo.rollout import Completion, Rollout

CHAT_TEMPLATE = (
    "{{ bos_token }}{% if tools %} w9 {% endif %}{% for m in messages %}"
    " {{ {'system': 'w4', 'user': 'w5', 'assistant': 'w6', 'tool': 'w7'}[m.role] }} "
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else 'IMAGE' }} {% endfor %}{% endif %} </s>{% endfor %}"
    "{% if add_generation_prompt %} w6 {% endif %}"
)
MAX_NEW_TOKENS = 12
DEVICE = os.environ.get("TEST_DEVICE", "cpu")  # or "cuda", or "sim"; several ranks always run on the CPU
QUIET = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)

if DEVICE == "sim":  # before any backward pass, which counts the devices once
    import simulated_device


def tokenizer():
    words = word_tokenizer()
    words.chat_template = CHAT_TEMPLATE
    return words


def words(count, seed=0):
    return " ".join(f"w{n}" for n in random.Random(seed).choices(range(10, 120), k=count))


def rows(*lengths):
    return [{"prompt": words(length, seed), "number": seed} for seed, length in enumerate(lengths or (14, 5, 21))]


def varied(completion, completion_ids):
    """A reward that differs within nearly every group."""
    return sum(completion_ids) % 17 / 4


def adapted(model, **options):
    """With an adapter that is not zero, so that both of its halves have a gradient."""
    torch.manual_seed(1)
    config = LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options)
    return get_peft_model(model, config)


def save_tiny(folder, model_type="llama", **overrides):
    tiny_model(model_type, **overrides).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


class Scripted(Rollout):
    """An engine whose completions depend on the prompt alone: of unequal length, and truncated at the limit."""

    def __init__(self, lengths=(1, 12, 7, 3, 12, 2, 9, 5)):
        self.lengths = lengths

    def generate(self, requests, sampling):
        def one(request, member):
            lengths = self.lengths(request) if callable(self.lengths) else self.lengths
            length = lengths[member % len(lengths)]
            ids = random.Random(f"{request.ids} {member}").choices(range(10, 120), k=length)
            return Completion(ids, [-5.0] * length, truncated=length >= request.max_new_tokens)

        return [[one(request, member) for member in range(len(request.seeds))] for request in requests]


class Counter(Environment):
    def reset(self, number):
        self.heard = []
        return f"w{40 + number}"

    def step(self, message):
        self.heard.append(message)
        return f"w{50 + len(self.heard)}" if len(self.heard) < 3 else None

    def reward(self):
        return len("".join(self.heard))


def full(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu().clone()


def weights_of(model):
    return {name: full(weight) for name, weight in model.named_parameters() if weight.requires_grad}


@dataclass
class Step:
    groups: list
    weights: dict
    gradient: dict


class Recorder(L.Callback):
    def __init__(self):
        self.steps, self.logged, self.groups = [], [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        named = [(name, weight) for name, weight in module.model.named_parameters() if weight.requires_grad]
        gradient = {name: full(torch.zeros_like(w) if w.grad is None else w.grad) for name, w in named}
        self.steps.append(Step(module.groups, weights_of(module.model), gradient))

    def on_train_batch_end(self, trainer, module, *_):
        self.groups.append(module.groups)
        self.logged.append({name: float(value) for name, value in trainer.callback_metrics.items()})


class HostPeak(L.Callback):
    """The most that a step has allocated at once on the CPU, by the allocator's own count."""

    def on_train_batch_start(self, *_):
        self.profile = torch.profiler.profile(profile_memory=True)
        self.profile.start()

    def on_train_batch_end(self, *_):
        self.profile.stop()
        events = [event for event in self.profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        self.peak = max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def module_for(model, **arguments):
    defaults = dict(
        rewards=[varied],
        sampling=Sampling(num_generations=4, max_new_tokens=MAX_NEW_TOKENS),
        optimizer=partial(torch.optim.SGD, lr=0.05),
        seed=0,
    )
    if not isinstance(model, str):
        defaults["processor"] = tokenizer()
    return GRPOModule(model, **defaults | arguments)


def trainer_for(**options):
    options = {"max_steps": 1, "accelerator": "cpu", "num_sanity_val_steps": 0, **QUIET} | options
    if DEVICE == "cpu" or options.keys() & {"strategy", "devices", "plugins"}:
        return L.Trainer(**options)
    if DEVICE == "sim":
        return L.Trainer(**simulated_device.on_device(options))
    return L.Trainer(**options | {"accelerator": DEVICE, "devices": 1})


def fit(model, data=None, callbacks=(), trainer=None, ckpt_path=None, **arguments):
    """Returns the Recorder, with `module`, `trainer`, and `plain`: a copy of the model from before."""
    run = Recorder()
    run.plain = None if isinstance(model, str) else copy.deepcopy(model)
    run.module = module_for(model, **arguments)
    run.trainer = trainer_for(callbacks=[*callbacks, run], **trainer or {})
    data = rows() if data is None else data
    if isinstance(data, list):
        data = PromptDataModule(data, batch_size=len(data), shuffle=False, chat=False)
    run.trainer.fit(run.module, data, ckpt_path=ckpt_path)
    return run


def watched(watch, model, data, **options):
    """Fits one step, with `watch` around the passes of the update."""

    class Around(L.Callback):
        def on_train_start(self, trainer, module):
            def accumulate(*args, plain=module.policy.accumulate):
                with watch:
                    plain(*args)

            module.policy.accumulate = accumulate

    return fit(model, data, [Around()], **options)


def lines_of(groups, reward=varied, mask_truncated=False, inputs=None):
    """For the dense reference, with advantages of its own."""
    lines = []
    for group in groups:
        rewards = [reward(completion.text, completion.ids) for completion in group.completions]
        for completion, advantage in zip(group.completions, dense.advantages(rewards), strict=True):
            mask = [has_loss and not (mask_truncated and completion.truncated) for has_loss in completion.loss_mask]
            extra = inputs(group) if inputs else {}
            lines.append(dense.Line(group.prompt.ids, completion.ids, advantage, mask, inputs=extra))
    return lines


def error_of(run, step=0, old=None, lines=None, **settings):
    """How far a step's gradient is from the dense one. `old` is the step whose weights sampled, if another."""
    models = {name: dense.with_weights(run.plain, run.steps[i].weights) for name, i in (("now", step), ("first", 0))}
    sampler = None if old is None else dense.with_weights(run.plain, run.steps[old].weights)
    if lines is None:
        lines = lines_of(run.steps[step].groups, mask_truncated=settings.get("mask_truncated_completions", False))
    expected = dense.gradient(models["now"], lines, sampler, models["first"], max_new_tokens=MAX_NEW_TOKENS, **settings)
    return dense.relative_error(run.steps[step].gradient, expected)


def shrink(folder, **data):
    """Command-line arguments that put a tiny model and a small job into an example YAML."""
    jobs = [{"question": words(6, n), "prompt": words(6, n), "answer": str(n), **data} for n in range(4)]
    Path("tiny.jsonl").write_text("".join(json.dumps(job) + "\n" for job in jobs))
    return [
        f"--model.model={folder}",
        *("--model.sampling.max_new_tokens=6", "--model.val_sampling={max_new_tokens: 6, temperature: 0}"),
        *("--data.train=tiny.jsonl", "--data.val=tiny.jsonl", "--data.val_size=null", "--data.batch_size=2"),
        *("--trainer.max_steps=2", "--trainer.val_check_interval=1", "--trainer.accelerator=cpu"),
    ]
