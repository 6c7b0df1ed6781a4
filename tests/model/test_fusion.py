"""The update's fused layers, forced on a CPU. Most tests trace and differentiate them, and generate no kernels."""

import copy
import itertools

import dense
import harness
import launch
import lightning as L
import pytest
import torch
import tracing
import varlen
from harness import Scripted, adapted, error_of, fit
from pictures import inputs_from, picture_rows
from tiny_models import tiny_model
from tiny_vlms import tiny_vlm

from lightning_grpo import GRPOLoss, Memory, Paths, PromptDataModule, Sampling
from lightning_grpo.callbacks import MemoryAutotune
from lightning_grpo.ops import compiling, low_rank
from lightning_grpo.plugin import start_up

pytestmark = pytest.mark.skipif(harness.DEVICE != "cpu", reason="tests/gpu has those of a GPU")
FUSED = Paths(compile_layers=True)


@pytest.fixture
def traced(monkeypatch):
    tracing.without_kernels(monkeypatch.setattr)


class Graphs(L.Callback):
    """Counts the graphs that are compiled from its making on, and the calls of them in training."""

    def __init__(self):
        self.before = tracing.graphs()
        self.calls = []

    def on_train_start(self, trainer, module):
        fused = module.policy.network.fused

        def run_compiled(layer, args, kwargs, plain=fused.run_compiled):
            self.calls.append((compiling.tensors_in(args, kwargs)[0].shape[1], torch.is_grad_enabled()))
            return plain(layer, args, kwargs)

        fused.run_compiled = run_compiled

    @property
    def count(self):
        return tracing.graphs() - self.before


def fused_fit(model, data=None, callbacks=(), **options):
    run = fit(model, data, [graphs := Graphs(), *callbacks], **{"paths": FUSED, "rollout": Scripted()} | options)
    assert graphs.calls and run.module.policy.network.fused is not None
    run.graphs = graphs
    run.layers = run.module.policy.chosen["layers"]
    return run


def test_layers_are_fused_by_default_only_on_the_devices_for_it(monkeypatch):
    monkeypatch.setattr(compiling, "repeatable_compile", lambda function, *_, **__: function)
    monkeypatch.setattr(start_up, "COMPILING", dict.fromkeys(start_up.COMPILING, 0.0))  # so that one step repays it
    assert "layers" not in fit(tiny_model("llama"), rollout=Scripted()).module.policy.chosen
    monkeypatch.setattr(compiling, "FUSED_DEVICES", ("cpu",))
    assert fit(tiny_model("llama"), rollout=Scripted()).module.policy.chosen["layers"] == "fused"
    run = fit(tiny_model("llama"), rollout=Scripted(), paths=Paths(compile_layers=False))
    assert "layers" not in run.module.policy.chosen


@pytest.mark.parametrize(
    ("fault", "where"),
    [
        (lambda x: x if torch.is_grad_enabled() else x * 1.01, "its output without gradients"),
        (lambda x: x.detach() + 1.01 * (x - x.detach()), "its input's gradient"),
    ],
    ids=["forward", "backward"],
)
def test_a_compiler_that_is_wrong_steps_aside(fault, where, monkeypatch):
    monkeypatch.setattr(compiling, "repeatable_compile", lambda f, *_, **__: lambda *call: fault(f(*call)))
    run = fit(adapted(tiny_model("llama")), paths=FUSED, rollout=Scripted())
    expected = f"plain (not fused: a fused LlamaDecoderLayer differs from the plain one in {where}; not partly fused: "
    assert run.module.policy.chosen["layers"].startswith(expected)
    assert error_of(run) < 1e-4


def test_a_compiler_that_fails_between_a_pass_and_its_recomputation_stops_no_run(monkeypatch, caplog):
    model = adapted(tiny_model("llama"))

    def compile(function, *_, **__):
        def compiled(layer, args, kwargs):
            if layer is model.get_base_model().model.layers[1] and args[0].shape[1] < 100:
                raise torch._dynamo.exc.TorchDynamoException("no more graphs")
            return function(layer, args, kwargs).exp().log()  # saves more than the plain layer

        return compiled

    monkeypatch.setattr(compiling, "repeatable_compile", compile)
    run = fit(model, paths=FUSED, rollout=Scripted(), memory=Memory(True), micro_batch_tokens=60)
    assert caplog.text.count("The update goes on with unfused layers") == 1
    assert error_of(run) < 1e-4


def test_a_users_hook_still_acts():
    model = adapted(tiny_model("llama"))
    model.get_base_model().model.layers[1].mlp.up_proj.register_forward_hook(lambda _, args, output: output * 2)
    run = fit(model, paths=FUSED, rollout=Scripted())
    assert run.module.policy.chosen["layers"].startswith("plain (not fused: something in them has a hook")
    assert error_of(run) < 1e-4


def test_the_adapted_linear_layer_has_the_gradients_of_its_formula():
    x, weight, down, up = (torch.randn(shape, dtype=torch.float64) for shape in [(5, 7), (6, 7), (2, 7), (6, 2)])
    leaves = [value.requires_grad_() for value in (x, down, up)]
    outputs = *low_rank.adapted_products(x, down, [up], [weight], [3.0]), x @ (weight + 3 * up @ down).T
    actual, expected = ([output, *torch.autograd.grad(output.sin().sum(), leaves)] for output in outputs)
    torch.testing.assert_close(actual, expected)


@pytest.mark.slow
@pytest.mark.usefixtures("traced")
def test_twenty_packs_of_a_windowed_model_and_its_reference_take_two_graphs(monkeypatch):
    varlen.on_the_cpu(monkeypatch.setattr)
    model = adapted(tiny_model("qwen2", layer_types=["sliding_attention", "full_attention"] * 2))
    options = dict(micro_batch_tokens=70, loss=GRPOLoss(beta=0.3), trainer={"max_steps": 2})
    run = fused_fit(model, harness.rows(*range(25, 45)), **options)
    assert run.layers == "fused" and run.module.policy.layout.varlen
    for with_gradients in (False, True):
        assert len({tokens for tokens, mode in run.graphs.calls if mode == with_gradients}) == 20
    assert run.graphs.count == 2
    assert error_of(run, 1, beta=0.3) < 1e-4


@pytest.mark.slow
@pytest.mark.usefixtures("traced")
def test_a_vlms_language_model_is_fused():
    model, processor, placeholder = tiny_vlm("qwen2_5_vl")
    rows = picture_rows(placeholder)
    run = fused_fit(model, rows, processor=processor, memory=Memory(offload_activations=True))
    assert (run.layers, run.graphs.count) == ("fused", 2)
    assert error_of(run, lines=harness.lines_of(run.groups[0], inputs=inputs_from(processor, rows))) < 1e-4


@pytest.mark.slow
@pytest.mark.usefixtures("traced")
def test_a_mixture_with_sinks_and_eager_attention_is_fused():
    run = fused_fit(tiny_model("gpt_oss"), memory=Memory(True))
    assert run.layers == "fused"
    assert error_of(run) < 1e-4


@pytest.mark.slow
@pytest.mark.usefixtures("traced")
def test_a_mixture_whose_experts_have_an_adapter_is_fused():
    run = fused_fit(adapted(tiny_model("qwen3_moe", num_hidden_layers=2)))
    assert run.layers == "fused" and any("experts" in name for name in run.steps[0].gradient)
    assert error_of(run) < 1e-4


@pytest.mark.slow
@pytest.mark.usefixtures("traced")
def test_slices_of_any_number_and_a_teacher_add_no_graph_in_training():
    class AtStart(L.Callback):
        def on_train_start(self, *_):
            self.graphs = tracing.graphs()

    model, teacher = tiny_model("llama"), tiny_model("mistral", num_hidden_layers=1)
    options = dict(teacher=copy.deepcopy(teacher), memory=Memory(True, True, 7), micro_batch_tokens=40)
    run = fused_fit(model, None, [start := AtStart()], loss=GRPOLoss(teacher_coef=1.0), **options)
    assert tracing.graphs() == start.graphs
    assert run.layers == run.module._teacher.frozen.chosen["layers"] == "partly fused"
    lines = harness.lines_of(run.groups[0])
    for line in lines:
        line.advantage += (dense.scores(teacher, line)[0] - dense.scores(run.plain, line)[0]).detach()
    assert error_of(run, lines=lines) < 1e-4


def on_two_ranks(strategy, precision):
    tracing.without_kernels()
    data = PromptDataModule(harness.rows(), batch_size=2, shuffle=False, chat=False)
    model = tiny_model("llama") if strategy == "fsdp" else adapted(tiny_model("llama"))
    options = dict(trainer=launch.spread(strategy) | {"precision": precision}, loss=GRPOLoss(beta=0.1))
    run = fused_fit(model, data, [MemoryAutotune()], micro_batch_tokens=40, **options)
    lines = itertools.chain(*run.module.ranks.gather(harness.lines_of(run.groups[0])))
    return run.layers, run.graphs.count, error_of(run, lines=list(lines), beta=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "precision", "limit"), [("ddp", "32-true", 1e-4), ("fsdp", "bf16-mixed", 0.05)])
def test_two_ranks(strategy, precision, limit, tmp_path):
    for layers, graphs, error in launch.results(on_two_ranks, tmp_path, strategy, precision):
        assert (layers, graphs) == ("fused", 2)
        assert error < limit


@pytest.mark.slow
def test_generated_kernels_give_the_dense_gradient_in_the_predicted_memory():
    model = adapted(tiny_model("llama", num_hidden_layers=6, max_position_embeddings=2048))
    options = dict(rollout=Scripted([150]), sampling=Sampling(4, 150))
    run = fused_fit(
        model, harness.rows(300, 300), [tuner := MemoryAutotune(), profile := harness.HostPeak()], **options
    )
    assert (run.layers, run.graphs.count) == ("fused", 2)
    assert error_of(run) < 1e-4
    assert tuner.predicted_bytes["update"] / profile.peak == pytest.approx(1, rel=0.2)
