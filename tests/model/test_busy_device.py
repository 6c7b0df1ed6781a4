"""Few, large passes and few launches, for images, mixtures and 4-bit weights."""

import harness
import pytest
import torch
import tracing
from decoding import assert_plain, request, validated
from harness import error_of, fit, lines_of
from pictures import inputs_from
from PIL import Image
from tiny_models import tiny_model
from tiny_vlms import FAMILIES, tiny_vlm
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_grpo import Paths, Sampling
from lightning_grpo.callbacks import VisionChunking
from lightning_grpo.data.encoder import PromptEncoder
from lightning_grpo.model import vision
from lightning_grpo.model.anatomy import tower_parameters
from lightning_grpo.rollout import TransformersRollout
from lightning_grpo.rollout.local import prefill, weights

BF16 = {"precision": "bf16-mixed"}
FOUR_BIT = {"quantization_config": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}}


def sixteen_pictures(placeholder):
    def picture(n):
        pixels = torch.randint(256, (28 + 14 * (n % 3), 28 + 14 * (n % 4), 3), generator=torch.manual_seed(n))
        return Image.fromarray(pixels.byte().numpy())

    counts = [1, 2, 1, 0] * 4
    return [
        {
            "prompt": f"w20 {placeholder * count} {harness.words(1 + n % 3, n)}",
            "images": [picture(n + 100 * i) for i in range(count)],
        }
        for n, count in enumerate(counts)
    ]


class InTheStep(harness.L.Callback):
    """Empties these lists once the checks that the first images need have run."""

    def __init__(self, *lists):
        self.lists = lists

    def on_train_batch_start(self, trainer, module, *_):
        module.policy._checked_length = 10**6
        for seen in self.lists:
            seen.clear()


@pytest.mark.crossed
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("train_vision", [False, True])
@pytest.mark.parametrize("max_pixels", [None, 5000])
def test_sixteen_prompts_with_images_share_their_passes(family, train_vision, max_pixels, monkeypatch):
    monkeypatch.setattr(prefill, "AMPLE_ON_CPU", 8192)
    model, processor, placeholder = tiny_vlm(family)
    rows = sixteen_pictures(placeholder)
    for weight in tower_parameters(model):
        weight.requires_grad_(train_vision)
    passes = []
    callbacks = [InTheStep(passes), *([VisionChunking(max_pixels)] if max_pixels else [])]
    options = dict(processor=processor, train_vision=train_vision, micro_batch_tokens=8192, sampling=Sampling(2, 4))
    hook = model.get_decoder().register_forward_hook(lambda _, args, out: passes.append(out[0].shape[1]))
    run = fit(model, rows, callbacks, trainer={"max_steps": 2}, **options)
    hook.remove()
    assert len([tokens for tokens in passes if tokens > 1]) == 2
    assert error_of(run, 1, lines=lines_of(run.steps[1].groups, inputs=inputs_from(processor, rows))) < 1e-4
    assert run.module.logged["sampler/gap"] < 1e-5


def counted(monkeypatch, owner, name):
    calls, own = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or own(*args, **kwargs))
    return calls


def test_pictures_are_prepared_once_and_a_frozen_tower_runs_once_even_for_paused_rows(monkeypatch):
    model, processor, placeholder = tiny_vlm("qwen3_vl")
    towers, prepared = counted(monkeypatch, vision.Vision, "encode"), counted(monkeypatch, PromptEncoder, "_process")
    monkeypatch.setattr(prefill, "AMPLE_ON_CPU", 8192)
    options = dict(processor=processor, train_vision=False, trainer={"max_steps": 2}, sampling=Sampling(2, 40))
    fit(model, sixteen_pictures(placeholder), [InTheStep(towers, prepared)], **options)
    assert (len(towers), len(prepared)) == (1, 12)
    fit(
        model,
        sixteen_pictures(placeholder),
        [InTheStep(towers)],
        rollout=TransformersRollout(cache_tokens=300),
        **options,
    )
    assert sum(len(pixels["image_grid_thw"]) for _, pixels in towers) <= 16 + 2  # one prompt is a check


def test_a_tower_that_mixes_its_images_gets_one_prompt_at_a_time(monkeypatch):
    model, processor, placeholder = tiny_vlm("llava")
    projector = model.model.multi_modal_projector
    projector.register_forward_hook(lambda _, args, output: output + output.roll(1, 0))
    rows = sixteen_pictures(placeholder)
    run = fit(model, rows, processor=processor, sampling=Sampling(2, 4))
    assert error_of(run, lines=lines_of(run.steps[0].groups, inputs=inputs_from(processor, rows))) < 1e-4


@pytest.mark.parametrize("share", [0.0, 0.5, 1.0])
def test_as_many_four_bit_layers_are_copied_as_there_is_room_for(share, tiny_folder):
    class Dequantised(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += "4bit" in str(func)
            return func(*args, **kwargs or {})

    module = validated(tiny_folder, model_kwargs=FOUR_BIT, lora={"r": 4, "init_lora_weights": False})
    module.policy.network.sizes = module.sizes.pinned(copy_weights=share)
    engine, asked = module.rollout, request(range(10, 20), new=5)
    engine.generate([asked], Sampling())
    with Dequantised() as seen:
        (completions,) = engine.generate([asked], Sampling())
    assert seen.count == 5 * 2 * 7 * (1 - share)
    assert_plain(module.model, asked, completions, tolerance=1e-3)


def test_folded_experts_take_two_grouped_products_a_layer(monkeypatch):
    monkeypatch.setattr(weights, "MIN_TOKENS_TO_COPY", 1)
    module = validated(tiny_model("qwen3_moe"), lora={"r": 4, "init_lora_weights": False})
    products = counted(monkeypatch, torch.nn.functional, "grouped_mm")
    asked = request(range(10, 20), new=3)
    (completions,) = module.rollout.generate([asked], Sampling())
    assert len(products) == 3 * 2 * module.model.config.num_hidden_layers
    assert_plain(module.model, asked, completions)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_a_mixture_with_the_default_adapter_fuses_in_bf16_with_real_kernels(family):
    """Float32 takes transformers' fallback, and tracing alone chooses no strides."""
    lora = {"r": 4, "init_lora_weights": False}
    run = fit(tiny_model(family).bfloat16(), lora=lora, paths=Paths(compile_layers=True), trainer=BF16)
    assert run.module.policy.chosen["layers"] == "fused"


def test_a_fused_layer_calls_one_operator_for_each_input_and_direction(monkeypatch):
    class Operators(TorchDispatchMode):
        calls = 0

        @classmethod
        def ignore_compile_internals(cls):
            return True

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.calls += "adapted_products" in str(func)
            return func(*args, **kwargs or {})

    tracing.without_kernels(monkeypatch.setattr)
    model = harness.adapted(tiny_model("qwen2"), rank_pattern={"k_proj": 2}, alpha_pattern={"up_proj": 3})
    run = harness.watched(seen := Operators(), model, None, paths=Paths(compile_layers=True))
    assert run.module.policy.chosen["layers"] == "fused" and error_of(run) < 1e-4
    assert seen.calls == 2 * 4 * model.config.num_hidden_layers
