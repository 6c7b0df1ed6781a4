"""Every part of the path that really runs is checked, and a faulty one costs only speed."""

import gc

import harness
import pytest
import torch
from decoding import assert_plain, request, validated
from harness import adapted, fit
from recorded import as_on_a_gpu
from tiny_models import tiny_model

from lightning_grpo import Sampling
from lightning_grpo.ops.compiling import own_forward, tensors_in
from lightning_grpo.rollout import TransformersRollout
from lightning_grpo.rollout.local import attention, experts, projections, weights

pytestmark = pytest.mark.skipif(harness.DEVICE != "cpu", reason="calls the engine outside a Trainer")


def gaps_of(model, steps=3, callbacks=(), trainer=None, **arguments):
    gaps = []
    note = harness.L.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, module, *__: gaps.append(module.logged["sampler/gap"])
    )
    options = {"max_steps": steps} | (trainer or {})
    return gaps, fit(model, callbacks=[note, *callbacks], trainer=options, **arguments).module.rollout


def test_the_gap_is_logged_in_every_step_even_with_nothing_to_train():
    for options in ({}, {"rewards": [lambda completion: 0.0]}, {"steps_per_generation": 2}):
        gaps, _ = gaps_of(tiny_model("llama"), **options)
        assert len(gaps) == 3 and max(gaps) < 1e-5


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_wrong_copies_of_the_weights_are_not_sampled_from(precision, monkeypatch, caplog):
    monkeypatch.setattr(projections, "dequantize_module_weight", lambda module: module.weight * 1.2)
    options = dict(sampling=Sampling(2, 64), trainer={"precision": precision})
    gaps, _ = gaps_of(adapted(tiny_model("llama")), steps=1, **options)
    assert "not with prepared weights: the log-probs were" in caplog.text
    assert gaps[0] < (1e-5 if precision == "32-true" else 0.03)


@pytest.mark.parametrize("kernel", ["grouped_mm", "batched_mm"])
def test_a_wrong_kernel_for_the_experts_is_not_sampled_from(kernel, monkeypatch):
    right = dict(experts.ALL_EXPERTS_FUNCTIONS)
    monkeypatch.setattr(experts, "ALL_EXPERTS_FUNCTIONS", right | {kernel: lambda *args: right[kernel](*args) * 2})
    monkeypatch.setattr(experts, "groups_on_device", lambda weight: kernel == "grouped_mm")
    as_on_a_gpu(monkeypatch, lambda step, sibling: step)
    model = tiny_model("mixtral", num_local_experts=8, experts_implementation="eager")
    engine = validated(model).rollout
    assert "not with the experts' kernels" in engine.describe() and "weights" not in engine.describe()
    assert_plain(model, asked := request(range(10, 20)), engine.generate([asked], Sampling())[0])


@pytest.mark.parametrize("layers", [2, 6])
def test_a_fault_that_a_fresh_adapter_would_hide_is_found_at_the_start(layers, monkeypatch, caplog):
    block_diag = torch.block_diag
    monkeypatch.setattr(torch, "block_diag", lambda *blocks: -block_diag(*blocks))
    gaps, _ = gaps_of(adapted(tiny_model("llama", num_hidden_layers=layers), init_lora_weights=True))
    assert max(gaps) < 1e-5
    assert "generation shared (not with prepared weights" in caplog.text and "failed a check" not in caplog.text


def test_a_fault_that_comes_later_is_found_by_the_gap(monkeypatch, caplog):
    block_diag = torch.block_diag
    spoil = harness.L.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_: monkeypatch.setattr(torch, "block_diag", lambda *blocks: -block_diag(*blocks))
    )
    gaps, _ = gaps_of(adapted(tiny_model("llama")), steps=4, callbacks=[spoil])
    assert gaps[0] < 1e-5 and gaps[1] > 1e-3 and max(gaps[2:]) < 1e-5
    assert caplog.text.count("Generation failed a check, and is now: shared (not with prepared weights") == 1


def test_wrong_weights_in_a_layer_that_the_short_checks_skip_are_found(monkeypatch):
    model = adapted(tiny_model("llama", num_hidden_layers=6))
    wrong = model.base_model.model.model.layers[3].mlp.down_proj.base_layer.weight
    multiply = projections._multiply
    monkeypatch.setattr(projections, "_multiply", lambda x, w, bias: multiply(x, w, bias) * (1.2 if w is wrong else 1))
    gaps, rollout = gaps_of(model, steps=1)
    assert gaps[0] < 1e-5 and "not with prepared weights" in rollout.describe()


def test_an_honest_gap_repeats_no_check(monkeypatch):
    monkeypatch.setattr(TransformersRollout, "_recheck", lambda *_: pytest.fail("it was checked again"))
    model = adapted(tiny_model("qwen3_moe").bfloat16(), target_modules=["q_proj", "v_proj"])
    gaps, rollout = gaps_of(model, steps=5, trainer={"precision": "bf16-mixed"})
    assert min(gaps) > 1e-3 and rollout.describe() == "shared"


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "lfm2", "qwen3_moe"])
def test_compiled_layers_share_a_graph_for_any_rows_and_any_rollout(family, caplog, monkeypatch):
    as_on_a_gpu(monkeypatch, lambda step, sibling: step, least_rows=2)
    monkeypatch.setattr(projections, "STACKING_DEVICES", ("cpu",))
    monkeypatch.setattr(weights, "MIN_TOKENS_TO_COPY", 1)
    model = tiny_model(family).bfloat16()
    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    options = dict(rollout=TransformersRollout(compile=True), sampling=Sampling(4, 20, stop_token_ids=list(range(20))))
    gaps, rollout = gaps_of(adapted(model), trainer={"precision": "bf16-mixed"}, **options)
    assert max(gaps) < 0.05
    assert counts["unique_graphs"] - before == (2 if family == "lfm2" else 1)  # one for each kind of layer
    assert "with fused layers" in caplog.text and "not with" not in rollout.describe()


@pytest.mark.slow
def test_compiled_layers_give_plain_log_probs():
    engine = validated(model := adapted(tiny_model("qwen3")), rollout=TransformersRollout(compile=True)).rollout
    assert "with fused layers" in engine.describe() and "not with" not in engine.describe()
    assert_plain(model, asked := request(range(10, 20)), engine.generate([asked], Sampling(max_new_tokens=6))[0])


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "gemma4_text"])
def test_prompts_are_read_by_the_decoding_steps_layers(family, monkeypatch):
    def run_plainly(self, module, args, kwargs):
        shapes.add(tuple(tensors_in(args, kwargs)[0].shape[:2]))
        return own_forward(module, args, kwargs)

    shapes = set()
    monkeypatch.setattr(attention.FusedLayers, "run_compiled", run_plainly)
    model = adapted(tiny_model(family, max_position_embeddings=256), target_modules=["q_proj", "v_proj"])
    engine = validated(model, rollout=TransformersRollout(compile=True)).rollout
    assert "not with" not in engine.describe()
    asked = [request(range(10, 80)), request([*range(10, 60), *range(100, 125)])]  # the second finds a page cached
    for one, completions in zip(asked, engine.generate(asked, Sampling(max_new_tokens=6)), strict=True):
        assert_plain(model, one, completions)
    assert (70 + 75 - 32, 1) in shapes


def test_layers_that_do_not_compile_run_as_they_are(monkeypatch):
    model = tiny_model("llama")
    model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    engine = validated(model, rollout=TransformersRollout(compile=True)).rollout
    assert engine.describe().startswith("shared (not with fused layers: they do not compile: ")
    assert_plain(model, asked := request(range(10, 20)), engine.generate([asked], Sampling())[0])


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5_text"])
@pytest.mark.parametrize("captures", [False, True])
def test_a_rollouts_copies_and_cache_are_freed_before_the_update_without_the_collector(family, captures, monkeypatch):
    if captures:
        as_on_a_gpu(monkeypatch, lambda step, sibling: step)
    monkeypatch.setattr(weights, "MIN_TOKENS_TO_COPY", 1)
    left = []

    def look(trainer, module, _):
        module.policy.network.sizes = module.sizes.pinned(keep_graphs=False)
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        gc.set_debug(0)
        left.append([tuple(item.shape) for item in gc.garbage if type(item) is torch.Tensor and item.numel() > 1])
        gc.garbage.clear()
        gc.collect()

    model = adapted(tiny_model(family))
    watch = harness.L.pytorch.callbacks.LambdaCallback(
        on_train_start=lambda trainer, module: look(trainer, module, None), on_before_optimizer_step=look
    )
    gc.collect()
    gc.disable()
    try:
        fit(model, callbacks=[watch], trainer={"max_steps": 2})
    finally:
        gc.enable()
    at_the_start, *in_steps = left
    assert in_steps == [[], []] and not [shape for shape in at_the_start if len(shape) == 2]  # but a few probes' states
