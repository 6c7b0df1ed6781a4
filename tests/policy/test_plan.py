"""The plan is made once and on few layers, and still no fault gets past it."""

import random
from unittest.mock import patch

import harness
import lightning as L
import pytest
import torch
import tracing
from decoding import assert_plain, request
from harness import Scripted, adapted, error_of, fit
from tiny_models import tiny_model
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from lightning_grpo import Memory, Paths, PromptDataModule, Sampling, UnsupportedModelError
from lightning_grpo.callbacks import MemoryAutotune
from lightning_grpo.model import fusion
from lightning_grpo.ops import compiling, low_rank
from lightning_grpo.policy import checks
from lightning_grpo.rollout import TransformersRollout
from lightning_grpo.rollout.local.plan import DecodingPlanner

on_a_cpu = pytest.mark.skipif(harness.DEVICE != "cpu", reason="stands in for the compiler")
BF16 = {"precision": "bf16-mixed"}
FUSED = Paths(compile_layers=True)
DEPTH = 9
LATE_LAYERS = [4, 7, 8]  # a check on few layers keeps only the last of these


def calls_of(monkeypatch, owner, name):
    """Collects the arguments of each call."""
    calls = []
    plain = getattr(owner, name)

    def counted(*args, **kwargs):
        calls.append(args)
        return plain(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    return calls


class AtEachStep(L.Callback):
    def __init__(self, read):
        self.read = read
        self.before = []
        self.after = []

    def on_train_batch_start(self, *_):
        self.before.append(self.read())

    def on_train_batch_end(self, *_):
        self.after.append(self.read())


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr(compiling, "repeatable_compile", lambda function, *_, **__: function)


@pytest.mark.parametrize("has_adapter", [True, False])
def test_a_deep_model_starts_within_twenty_passes(has_adapter, monkeypatch):
    layers = calls_of(monkeypatch, LlamaDecoderLayer, "forward")
    model = tiny_model("llama", num_hidden_layers=24).bfloat16()
    model = adapted(model, init_lora_weights=True) if has_adapter else model.float()
    run = fit(model, callbacks=[MemoryAutotune(), counts := AtEachStep(lambda: len(layers))], trainer=BF16)
    assert run.module.policy.chosen["layout"] == run.module.rollout.describe() == "shared"
    assert 24 <= counts.before[0] <= 20 * 24


@pytest.mark.slow
@on_a_cpu
@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_no_later_step_compiles_or_checks_the_decoder(top_p, monkeypatch):
    tracing.without_kernels(monkeypatch.setattr)
    decoder_checks = [calls_of(monkeypatch, DecodingPlanner, name) for name in ("plan", "recheck")]
    pack_checks = calls_of(monkeypatch, checks, "places")
    counts = AtEachStep(lambda: (tracing.graphs(), *map(len, decoder_checks)))
    draw = random.Random(0).randint
    rows = harness.rows(*(draw(2, 8 + 3 * index) for index in range(60)))
    run = fit(
        adapted(tiny_model("llama", num_hidden_layers=3).bfloat16(), init_lora_weights=True),
        PromptDataModule(rows, batch_size=2, shuffle=False, chat=False),
        [MemoryAutotune(), counts],
        BF16 | {"max_steps": 30},
        paths=FUSED,
        rollout=TransformersRollout(compile=True),
        sampling=Sampling(4, 6, top_p=top_p),
    )
    assert run.module.policy.chosen["layers"] == "fused"
    assert run.module.rollout.describe() == "shared, with fused layers"
    assert counts.after == [counts.before[0]] * 30
    lengths = [length for _, length in pack_checks[1:]]
    assert lengths and all(longer >= 2 * length for length, longer in zip([128, *lengths], lengths, strict=False))


def shifted(states):
    """Each token takes in some of the one before it, as in a short convolution."""
    return states + 0.5 * torch.nn.functional.pad(states, (0, 0, 1, -1))


def by_place(states):
    return states * (1 + torch.arange(states.shape[1], device=states.device)[:, None] / 8)


def deep_model_with(fault, index):
    """All layers have the hook, so that nothing but its numbers tells the faulty one from the others."""
    model = tiny_model("llama", num_hidden_layers=DEPTH)
    for layer in model.model.layers:
        change = fault if layer is model.model.layers[index] else torch.clone
        layer.mlp.register_forward_hook(lambda _, args, output, change=change: change(output))
    return model


@pytest.mark.parametrize("index", LATE_LAYERS)
@pytest.mark.parametrize("fault", [shifted, by_place])
def test_a_late_layer_that_a_pack_would_get_wrong_is_found(fault, index):
    run = fit(deep_model_with(fault, index))
    assert run.module.policy.layout.name != "shared"
    assert error_of(run) < 1e-4
    for group in run.groups[0]:
        assert_plain(run.plain, request(group.prompt), group.completions)


@pytest.mark.parametrize("index", LATE_LAYERS)
def test_a_late_layer_that_only_decoding_would_get_wrong_is_found(index):
    run = fit(deep_model_with(lambda states: states * (2 if states.shape[1] == 1 else 1), index))
    assert run.module.policy.layout.name == "shared"
    assert "not shared: its log-probs differ" in run.module.rollout.describe()


@pytest.mark.parametrize("index", LATE_LAYERS)
def test_a_late_layer_that_looks_ahead_is_refused(index):
    with pytest.raises(UnsupportedModelError, match="not causal"):
        fit(deep_model_with(lambda states: states + states.flip(1), index), rollout=Scripted())


@on_a_cpu
@pytest.mark.parametrize("index", LATE_LAYERS)
@pytest.mark.parametrize(
    "fault", [lambda x: x * 1.01, lambda x: x.detach() + 1.01 * (x - x.detach())], ids=["forward", "backward"]
)
def test_a_compiler_that_is_wrong_in_a_late_layer_steps_aside(fault, index, monkeypatch):
    model = tiny_model("llama", num_hidden_layers=DEPTH)

    def compile(function, *_, **__):
        def compiled(layer, *call):
            output = function(layer, *call)
            return fault(output) if layer is model.model.layers[index] else output

        return compiled

    monkeypatch.setattr(compiling, "repeatable_compile", compile)
    run = fit(model, paths=FUSED, rollout=Scripted())
    assert "not fused: a fused LlamaDecoderLayer differs" in run.module.policy.chosen["layers"]
    assert error_of(run) < 1e-4


@pytest.mark.parametrize("projection", ["self_attn.v_proj", "mlp.up_proj", "mlp.down_proj"])
def test_a_fault_behind_an_adapter_that_begins_as_zero_is_found_and_the_zeros_stay(projection):
    model = adapted(tiny_model("llama"), init_lora_weights=True)
    for layer in model.get_base_model().model.layers:
        layer.get_submodule(projection).lora_A.default.register_forward_hook(lambda _, args, output: shifted(output))
    run = fit(model, rollout=Scripted())
    assert run.module.policy.layout.name != "shared"
    assert not any(weight.any() for name, weight in run.steps[0].weights.items() if "lora_B" in name)
    assert error_of(run) < 1e-4


@on_a_cpu
def test_fused_layers_that_misread_an_adapter_that_begins_as_zero_step_aside(monkeypatch):
    as_if_compiled = patch("torch.compiler.is_compiling", lambda: True)

    def with_a_doubled_value(x, down, ups, *others, plain=low_rank.adapted_products):
        return plain(x, down, [up + up.detach() for up in ups], *others)  # at zero, the output and gradients are right

    monkeypatch.setattr(fusion, "adapted_products", with_a_doubled_value)
    monkeypatch.setattr(compiling, "repeatable_compile", lambda f, *_, **__: as_if_compiled(f))
    model = adapted(tiny_model("llama"), init_lora_weights=True)
    run = fit(model, paths=FUSED, rollout=Scripted(), trainer={"max_steps": 2})
    assert run.module.policy.chosen["layers"].startswith("plain (not fused: a fused LlamaDecoderLayer differs")
    assert error_of(run, 1) < 1e-4


class OneStep(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = True


def first_step(ckpt_path=None, **length):
    return fit(tiny_model("llama", num_hidden_layers=4), callbacks=[OneStep()], trainer=length, ckpt_path=ckpt_path)


def compiled_parts(run):
    return run.module.policy.chosen.get("layers") == "fused", "with fused layers" in run.module.rollout.describe()


@on_a_cpu
@pytest.mark.usefixtures("uncompiled")
class TestCompilingByDefault:
    @pytest.fixture(autouse=True)
    def _as_on_a_gpu(self, monkeypatch):
        monkeypatch.setattr(compiling, "FUSED_DEVICES", ("cpu",))

    @pytest.mark.parametrize(
        ("length", "expected"),
        [
            ({"max_steps": 40}, (False, False)),
            ({"max_steps": 1000}, (True, False)),
            ({"max_steps": 5000}, (True, True)),
            ({"max_steps": 5000, "max_epochs": 40}, (False, False)),
            ({"max_steps": -1, "max_epochs": 1000}, (True, False)),
        ],
    )
    def test_only_a_run_that_repays_it_compiles(self, length, expected):
        assert compiled_parts(first_step(**length)) == expected

    def test_a_resumed_run_compiles_what_its_checkpoint_did(self):
        first_step(max_steps=5000).trainer.save_checkpoint("one.ckpt")
        assert compiled_parts(first_step("one.ckpt", max_steps=2)) == (True, True)


@on_a_cpu
@pytest.mark.usefixtures("uncompiled")
def test_sliced_mlps_leave_decoding_fused():
    options = dict(memory=Memory(mlp_slice_tokens=7), rollout=TransformersRollout(compile=True), paths=FUSED)
    run = fit(tiny_model("llama"), **options)
    assert run.module.policy.chosen["layers"] == "partly fused"
    assert run.module.rollout.describe() == "shared, with fused layers"
    assert error_of(run) < 1e-4
    for group in run.groups[0]:
        assert_plain(run.plain, request(group.prompt), group.completions)
