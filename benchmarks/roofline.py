"""Calculates whole steps for an H100: the real scheduler's rollout and the real layout's update, by `pricing.py`.

A twin of almost no width takes the start-up checks, and so chooses the paths. Random text repeats nothing, so these
rollouts have no drafts: `drafts.py` prices those.
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from types import SimpleNamespace
from unittest.mock import patch

import pricing
import torch
import transformers
from measure import apart, print_row
from peft import LoraConfig, get_peft_model
from pricing import Cost, Counter
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from workloads import IMAGE_SIDE, SHAPES, TINY_TOWER, TOWER, Workload

from lightning_grpo import Paths
from lightning_grpo.distributed import Ranks
from lightning_grpo.model.dtypes import Precision, settle_dtypes
from lightning_grpo.model.mixers import Mixers
from lightning_grpo.model.network import Network
from lightning_grpo.ops import compiling
from lightning_grpo.ops.shadow import shadow, with_forwards
from lightning_grpo.policy.layouts import SharedLayout
from lightning_grpo.policy.policy import Policy
from lightning_grpo.records import ImageInputs, Prompt, Row, Sample
from lightning_grpo.rollout import TransformersRollout
from lightning_grpo.rollout.base import RolloutContext, Usage
from lightning_grpo.rollout.local.checks import forced
from lightning_grpo.rollout.local.sampler import ForcedSampler
from lightning_grpo.rollout.local.shared import Batch, Drafts
from lightning_grpo.rollout.local.step import LENGTH, DecodingStep
from lightning_grpo.rollout.local.weights import Way
from lightning_grpo.settings import Sizes

NARROW = dict(vocab_size=160, hidden_size=32, intermediate_size=32)
IMAGE = 5  # its token


@dataclass(frozen=True)
class Model:
    family: str
    shape: dict
    lengths: tuple[tuple[int, int], ...] = ((125, 512),)  # each workload's median and cap
    pass_tokens: int = 8192  # of the update
    four_bit: bool = False
    narrow: dict = field(default_factory=dict)  # for the twin, besides `NARROW`

    @property
    def copies(self) -> dict[str, int]:
        """Of each kind of layer."""
        kinds = self.shape.get("layer_types", ["full_attention"] * self.shape["num_hidden_layers"])
        return {kind: kinds.count(kind) for kind in kinds}

    def build(self, is_twin: bool) -> nn.Module:
        """With one layer of each kind."""
        shape = self.shape | {"num_hidden_layers": len(self.copies)} | (NARROW | self.narrow if is_twin else {})
        if "layer_types" in shape:
            shape["layer_types"] = list(self.copies)
        if self.family == "qwen3_vl":
            tower = (TINY_TOWER if is_twin else TOWER) | {"out_hidden_size": shape["hidden_size"]}
            config = transformers.Qwen3VLConfig(text_config=shape, vision_config=tower, image_token_id=IMAGE)
            model = transformers.Qwen3VLForConditionalGeneration(config)
        else:
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(self.family, **shape)
            )
        if not is_twin:
            for weight in model.parameters():  # also the small ones, so that nothing is computed
                weight.data = pricing.hollow(weight.bfloat16())
            if self.four_bit:
                _quantise(model)
        lora = LoraConfig(
            r=16, target_modules="all-linear", exclude_modules=".*visual.*" if self.family == "qwen3_vl" else None
        )
        return get_peft_model(model, lora)


def _quantise(model: nn.Module) -> None:
    from bitsandbytes.nn import Linear4bit

    model.is_loaded_in_4bit = True
    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, nn.Linear):
            packed = Linear4bit(layer.in_features, layer.out_features, False, torch.bfloat16, quant_type="nf4")
            packed.support_avx512bf16_for_cpu = False
            model.model.set_submodule(name, packed.to("cpu"))


MODELS = {
    "Qwen3-0.6B": Model(*SHAPES["Qwen3-0.6B"], ((250, 1024), (1000, 4096)), pass_tokens=16_384),
    "Qwen3-4B": Model(*SHAPES["Qwen3-4B"], ((250, 1024), (1000, 4096))),
    "Qwen3.5-2B": Model(*SHAPES["Qwen3.5-2B"], narrow=dict(linear_key_head_dim=8, linear_value_head_dim=8)),
    "Qwen3-VL-2B": Model(*SHAPES["Qwen3-VL-2B"]),
    "Qwen3-30B-A3B/8": Model(*SHAPES["Qwen3-30B-A3B/8"], narrow=dict(moe_intermediate_size=16, num_experts=16)),
    "Qwen3-4B-NF4": Model(*SHAPES["Qwen3-4B"], four_bit=True),
}


def samples_of(model: Model, work: Workload) -> list[Sample]:
    prompts = [Prompt(Row("a benchmark", ""), ids) for ids in work.prompt_ids()]
    if model.family == "qwen3_vl":
        grid = {"image_grid_thw": torch.tensor([[1, 2 * IMAGE_SIDE, 2 * IMAGE_SIDE]])}
        pixels = grid | {"pixel_values": torch.zeros(4 * IMAGE_SIDE**2, 1536)}
        for index, prompt in enumerate(prompts):
            ids = prompt.ids[:4] + [IMAGE] * IMAGE_SIDE**2 + prompt.ids[4:]
            kinds = {"mm_token_type_ids": (torch.tensor(ids) == IMAGE).long()}
            images = ImageInputs(lambda _: pixels, kinds, grid, prompt.ids)
            prompts[index] = Prompt(replace(prompt.row, images=[None]), ids, images)
    lengths = enumerate(work.lengths())
    return [Sample(prompts[n // work.generations], [10] * length, list(range(length))) for n, length in lengths]


class GivenSampler(ForcedSampler):
    """Draws the given tokens, at the price of the fused sampler's two kernels."""

    counter: Counter

    def draw(self, logits: Tensor | None, numbers: Tensor) -> Tensor:
        if logits is not None:
            self.counter.add_bytes(logits.nbytes, kernels=2)
        with _disable_current_modes():
            return nn.functional.pad(numbers[:, None], (0, 2))


@dataclass
class Rollout:
    reading: float = 0.0
    decoding: float = 0.0
    usage: Usage = field(default_factory=Usage)

    @property
    def seconds(self) -> float:
        return self.reading + self.decoding + pricing.RECORDING


def eager_seconds(parts: tuple[Cost, Cost]) -> float:
    """In the layers and outside them, the slower of the host and the device sets the pace."""
    return sum(max(part.device, part.host) for part in parts)


def _context(policy: Policy) -> RolloutContext:
    return RolloutContext(policy, None, frozenset(), frozenset(), Ranks(), {}, 0, lambda tokens: None)


class Priced:
    """A model of hollow weights, on the paths that its twin has chosen. It is used within `Priced.of`."""

    @classmethod
    @contextmanager
    def of(cls, model: Model, copied: float = 1.0) -> Iterator["Priced"]:
        twin = Policy(model.build(is_twin=True), Sizes(), Paths(), Precision(None), router_loss=False)
        engine = TransformersRollout(compile=True)
        with patch.object(compiling, "repeatable_compile", lambda function, *_, **__: function):
            twin.make_plan(Ranks())
            if model.family == "qwen3_vl":
                twin.check_images([samples_of(model, Workload("", 4, 4, prompts=1))[0].prompt])
            twin.fuse(Ranks())
            engine.setup(_context(twin))
        with pricing.as_on_a_gpu(counter := Counter()):
            yield cls(model, twin, engine, counter, copied)

    def __init__(
        self, model: Model, twin: Policy, engine: TransformersRollout, counter: Counter, copied: float
    ) -> None:
        wide = model.build(is_twin=False)
        settle_dtypes(wide, Precision(torch.bfloat16))
        sizes = Sizes(model.pass_tokens, (4096, 8192), generation_batch=128, prefill_tokens=model.pass_tokens)
        self.policy = policy = Policy(wide, sizes, Paths(), Precision(torch.bfloat16), router_loss=False)
        same = {module: wide.get_submodule(name) for name, module in twin.model.named_modules()}

        def widened(fused: compiling.CompiledModules | None) -> compiling.CompiledModules | None:
            return fused and type(fused)([same[module] for module in fused.modules])

        plan = twin.plan
        head = replace(plan.head, module=same[plan.head.module], vocabulary=model.shape["vocab_size"], compile=True)
        layout = replace(plan.layout, varlen=True) if isinstance(plan.layout, SharedLayout) else plan.layout
        if layout.name == "cached":
            layout = type(layout).on(policy.network.device, in_step=False)
        mixers = plan.mixers and Mixers.of(policy.network.base.config, policy.network.layers)
        policy.plan = replace(plan, head=head, layout=layout, fused=widened(plan.fused), mixers=mixers)
        policy.network = policy.plan.applied_to(policy.network)
        fused = widened(engine.plan.decoder.fused)
        plan = replace(engine.plan, products=True, experts=True)
        self.decoding = plan.with_decoder(kernel=True, fused=fused, capture=None, known_layers={})
        self.model = model
        self.counter = counter
        self.way = Way(copied, is_long=True, rounds_at_random=True)
        self.steps: dict[tuple[int, int], Cost] = {}  # by rows and width, without the keys
        self.key_seconds = 0.0  # for one token
        for layer, copies in zip(policy.network.layers, model.copies.values(), strict=True):
            counter.let_stand_for(layer, copies)

    def pass_seconds(self, rows: int, keys: int, width: int = 1) -> float:
        return self.steps[rows, width].device + pricing.GAPS + keys * self.key_seconds

    def rollout(self, samples: list[Sample], drafts: Drafts) -> Rollout:
        """The first pass of each shape runs the model. The others run all but the model."""
        network, counter, total = self.policy.network, self.counter, Rollout()
        run_step, read_states = DecodingStep.__call__, Network.states
        headless = network.variant(head=SimpleNamespace(logits=lambda *_: None))

        def step(own: DecodingStep) -> None:
            rows, width, _ = own.shape
            keys = sum(own.state[LENGTH].tolist())
            if (rows, width) not in self.steps:
                counter.take()
                with patch.object(Network, "states", read_states):
                    run_step(own)
                self.steps[rows, width] = sum(counter.take(), Cost())
            else:
                with _disable_current_modes(), shadow(own, _forward=lambda *_: None, network=headless):
                    run_step(own)
            total.decoding += self.pass_seconds(rows, keys, width)

        def read(*args, **kwargs):
            if total.decoding:
                counter.take()  # the host's work between passes is among their gaps
            states = read_states(*args, **kwargs)
            total.reading += eager_seconds(counter.take())
            return states

        decoder = replace(self.decoding.decoder, drafts=drafts)
        sampler = GivenSampler(_context(self.policy))
        sampler.counter = counter
        weights = self.decoding.weights(network)
        counter.take()
        weights.load(self.way)
        with torch.no_grad(), with_forwards(weights.forwards), network.running(decoder.attention):
            total.reading = eager_seconds(counter.take())
            batch = Batch(network, sampler, decoder)
            token_bytes = sum(decoder.layers(network).token_bytes().values()) * self.model.copies["full_attention"]
            self.key_seconds = token_bytes / pricing.KEY_BYTES_A_SECOND
            counter.take()
            with patch.object(DecodingStep, "__call__", step), patch.object(Network, "states", read):
                batch.run([list(map(forced, samples))])
        assert decoder.fused is None or decoder.fused.failure is None, decoder.fused.failure
        total.usage = batch.usage
        return total

    def update(self, samples: list[Sample]) -> list[tuple[Cost, Cost]]:
        """For each micro-batch, forward and backward with the entropy."""
        policy, network, costs = self.policy, self.policy.network, []

        def loss(batch: list[list[Sample]]) -> Tensor:
            costs.append(self.counter.take())
            return policy.layout.run(network, batch).logprobs(network, batch, 1.0, entropy=True).logprobs.sum()

        policy.accumulate(policy.micro_batches(samples), loss)
        assert network.fused is None or network.fused.failure is None, network.fused.failure
        return [*costs[1:], self.counter.take()]


def price(name: str, copied: float, pass_tokens: int | None) -> list[list[object]]:
    model = replace(MODELS[name], pass_tokens=pass_tokens or MODELS[name].pass_tokens)
    layers = sum(model.copies.values())
    rows = []
    with Priced.of(model, copied) as priced:
        for median, cap in model.lengths:
            samples = samples_of(model, work := Workload(name, median, cap))
            rollout = priced.rollout(samples, Drafts())
            batches = priced.update(samples)
            update = sum(map(eager_seconds, batches))
            whole = sum(chain(*batches), Cost())
            seconds = rollout.seconds + update, rollout.seconds, rollout.reading, update
            seconds += whole.products, whole.attention, whole.others
            tokens = (f"{1e3 * priced.pass_seconds(*size):.2f}" for size in ((128, 32_330), (16, 12_222)))
            in_a_layer = f"{batches[-1][0].kernels / layers:.0f} ({batches[-1][0].launches / layers:.0f})"
            counts = len(batches), f"{whole.launches:,}", in_a_layer, *tokens, priced.steps[128, 1].kernels
            rows.append([work, *(f"{figure:.2f}" for figure in seconds), *counts])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--copied", type=float, default=1.0, help="the share of the weights whose copy fits")
    parser.add_argument("--pass-tokens", type=int, help="in a micro-batch")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    seconds = "step, s", "rollout", "of it, reading", "update", "its products", "attention", "other kernels"
    counts = "micro-batches", "launches", "kernels (launches) a layer", "ms a token, 128 rows", "16 rows", "its kernels"
    print_row("model; median and cap", *seconds, *counts, header=True)
    for name in options.models:
        for row in apart(price, name, options.copied, options.pass_tokens):
            print_row(*row)


if __name__ == "__main__":
    main()
