"""Drafts, the fused sampler, copies of the weights, kept graphs, and each kind of model packed and fused."""

import dense
import harness
import pytest
import torch
from decoding import assert_plain, passes_of, request
from harness import adapted, error_of, fit
from pictures import inputs_from, picture_rows
from tiny_models import tiny_model
from tiny_vlms import tiny_vlm
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lightning_grpo import Paths, Sampling
from lightning_grpo.rollout import TransformersRollout
from lightning_grpo.rollout.local import projections, weights

BF16 = {"precision": "bf16-mixed"}
ON_CUDA = harness.DEVICE == "cuda"
HAS_KERNEL = ON_CUDA and torch.cuda.get_device_capability() >= (8, 0)  # from Ampere on
FUSED = Paths(compile_layers=True)


@pytest.fixture(autouse=True)
def _short_rollouts_copy_their_weights(monkeypatch):
    monkeypatch.setattr(weights, "MIN_TOKENS_TO_COPY", 1)
    monkeypatch.setattr(projections, "STACKING_DEVICES", (harness.DEVICE,))


def used_by(run):
    """The engine's paths, without those that it names as rejected."""
    return run.module.to(harness.DEVICE).rollout.describe().partition("(not with")[0]


def assert_sampled_by_its_weights(run, step=0, tolerance=1e-3):
    model = dense.with_weights(run.plain, run.steps[step].weights)
    for group in run.groups[step]:
        assert_plain(model, request(group.prompt), group.completions, tolerance)


@pytest.mark.parametrize(("family", "filters"), [("qwen3", {}), ("gpt_oss", {"top_p": 0.9})])
def test_drafts_change_no_token(family, filters):
    def run(draft_tokens):
        sampling = Sampling(4, 24, temperature=0.1, **filters)  # so cold that the text repeats
        return fit(tiny_model(family), sampling=sampling, rollout=TransformersRollout(draft_tokens=draft_tokens))

    drafted = run(3)
    plain = run(0)
    assert "drafts" in used_by(drafted)
    assert "captured" in used_by(drafted) or family == "gpt_oss"  # a mixture's capture depends on the card
    assert ("the attention kernel" in used_by(drafted)) == HAS_KERNEL
    assert drafted.logged[0]["train/decoding/tokens_per_pass"] > 1.1
    for group, expected in zip(drafted.groups[0], plain.groups[0], strict=True):
        for completion, twin in zip(group.completions, expected.completions, strict=True):
            assert completion.ids == twin.ids
            assert completion.logprobs == pytest.approx(twin.logprobs, abs=1e-2)  # the temperature scales rounding


@pytest.mark.parametrize("filters", [{}, {"top_k": 50}, {"top_p": 0.9}, {"top_k": 30, "top_p": 0.8, "min_p": 0.01}])
def test_the_fused_sampler_inverts_the_distribution_of_transformers_own_filters(filters):
    pytest.importorskip("triton")
    from lightning_grpo.ops import sampling_kernel

    rows, vocabulary = (128, 151_936) if ON_CUDA else (2, 2100)
    torch.manual_seed(0)
    logits = 4 * torch.randn(rows, vocabulary)
    numbers = torch.rand(rows)
    allowed = torch.arange(vocabulary) != logits[0].argmax()
    inputs = (tensor.to(harness.DEVICE) for tensor in (logits, allowed, numbers))
    tokens, logprobs, _ = sampling_kernel.sample(*inputs, 0.8, Sampling(**filters).filter).cpu().double().T

    scores = (logits.double() / 0.8).where(allowed, -torch.inf)
    warpers = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
    for name, value in filters.items():
        scores = warpers[name](value)(None, scores)
    drawn = torch.arange(rows), tokens.long()
    probs = scores.softmax(1)
    ends = probs.cumsum(1)[drawn]
    assert ((ends - probs[drawn] - 1e-3 < numbers) & (numbers < ends + 1e-3)).all()
    expected = (scores if filters else logits.double() / 0.8).log_softmax(1)[drawn]
    torch.testing.assert_close(logprobs, expected, atol=1e-3, rtol=0)


def test_a_folded_adapter_follows_the_updates_beside_a_gpus_other_defaults():
    rollout = TransformersRollout() if ON_CUDA else TransformersRollout(draft_tokens=3, fold_adapter=True)
    run = fit(adapted(tiny_model("qwen3").bfloat16()), rollout=rollout, trainer=BF16 | {"max_steps": 2})
    assert "captured" in used_by(run) and "a folded adapter" in used_by(run)
    assert ("the fused sampler" in used_by(run)) == ON_CUDA
    assert ("drafts" in used_by(run)) == (HAS_KERNEL or not ON_CUDA)
    run.plain.float()
    assert_sampled_by_its_weights(run, step=1, tolerance=0.2)
    assert run.logged[1]["train/sampler/gap"] < 0.05


def test_kept_graphs_read_each_steps_weights():
    class Count(harness.L.Callback):
        def on_train_batch_start(self, *_):
            passes.clear()

        def on_train_batch_end(self, *_):
            unreplayed.append(sum(width == 1 for _, width in passes))

    unreplayed = []
    passes = passes_of(model := adapted(tiny_model("llama")))
    run = fit(model, callbacks=[Count()], sampling=Sampling(4, 20), trainer={"max_steps": 3})
    assert unreplayed[0] > 0 and min(unreplayed[1:]) == 0  # a batch of a new size may come up once
    assert_sampled_by_its_weights(run, step=2)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
@pytest.mark.usefixtures("compiled_decoding")
def test_a_hybrid_is_packed_and_fused_and_decodes_compiled(family):
    run = fit(adapted(tiny_model(family)), paths=FUSED, rollout=TransformersRollout(compile=True))
    assert (run.module.policy.chosen["layout"], run.module.policy.chosen["layers"]) == ("shared", "fused")
    assert used_by(run).startswith("shared, captured") and "fused layers" in used_by(run)
    assert_sampled_by_its_weights(run)
    assert error_of(run) < 1e-3


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-3), ("bf16-mixed", 0.08)])
def test_prompts_with_images_share_a_pack(precision, tolerance):
    model, processor, placeholder = tiny_vlm("qwen3_vl")
    rows = picture_rows(placeholder)
    run = fit(model, rows, processor=processor, trainer={"precision": precision})
    assert run.module.policy.chosen["prompts with images"] == "share passes"
    assert used_by(run).startswith("shared, captured")
    assert error_of(run, lines=harness.lines_of(run.groups[0], inputs=inputs_from(processor, rows))) < tolerance


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "llava"])
def test_prompts_with_images_share_a_pack_under_a_frozen_tower_in_bf16(family):
    model, processor, placeholder = tiny_vlm(family)
    run = fit(model.bfloat16(), picture_rows(placeholder), processor=processor, lora={"r": 4}, trainer=BF16)
    assert run.module.policy.chosen["prompts with images"] == "share passes"
    assert run.logged[0]["train/sampler/gap"] < 0.05


@pytest.mark.usefixtures("compiled_decoding")
def test_a_mixture_with_the_default_lora_is_fused():
    folder = harness.save_tiny("base", "qwen3_moe", num_hidden_layers=2)
    lora = {"r": 8, "init_lora_weights": False}
    fused = fit(folder, lora=lora, paths=FUSED, rollout=TransformersRollout(compile=True))
    assert fused.module.policy.chosen["layers"] == "fused"
    assert "fused layers" in used_by(fused)
    assert any("experts" in name for name in fused.steps[0].gradient)
    fused.plain = fused.module.model.cpu()
    assert_sampled_by_its_weights(fused)
    assert error_of(fused) < 1e-3


@pytest.mark.parametrize("copied", [1.0, 0.5, 0.0])
def test_4_bit_weights_decode_from_as_many_copies_as_fit(copied, monkeypatch):
    class Limit(harness.L.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            module.policy.network.sizes = module.sizes.pinned(copy_weights=copied)
            dequantised.clear()

    def dequantise(layer, plain=projections.dequantize_module_weight):
        dequantised.append(type(layer).__name__)
        return plain(layer)

    pytest.importorskip("bitsandbytes")
    dequantised = []
    monkeypatch.setattr(projections, "dequantize_module_weight", dequantise)
    options = {"quantization_config": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}}
    lora = {"r": 4, "init_lora_weights": False}
    run = fit(harness.save_tiny("base"), callbacks=[Limit()], model_kwargs=options, lora=lora, trainer=BF16)
    assert used_by(run).startswith("shared")
    assert dequantised.count("Linear4bit") == 14 * copied  # two layers of seven
    assert run.logged[0]["train/sampler/gap"] < 0.05
    assert all(gradient.any() for gradient in run.steps[0].gradient.values())
