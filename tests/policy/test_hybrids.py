"""Hybrids in the packed layout: only their recurrent mixers run apart."""

import sys

import harness
import launch
import pytest
import torch
import tracing
from decoding import assert_plain, passes_of, request, validated
from harness import Scripted, adapted, error_of, fit
from recorded import as_on_a_gpu
from tiny_models import tiny_model
from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback

from lightning_grpo import Paths, Sampling
from lightning_grpo.model import compat, mixers, mixing
from lightning_grpo.rollout import TransformersRollout

FAMILIES = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2", "granitemoehybrid", "nemotron_h", "falcon_h1"]
SIXTEEN = harness.rows(*range(3, 19))


def step_passes(model, data, **options):
    """The run, and the shapes of its step's passes: in the rollout, and in the update."""

    class Count(harness.L.Callback):
        def on_train_start(self, trainer, module):
            module.policy._checked_length = 10**6
            passes.clear()

    passes = passes_of(model)
    run = fit(model, data, [Count()], **options)
    return run, [shape for shape in passes if shape[1] > 1]


@pytest.mark.parametrize("family", FAMILIES)
def test_sixteen_groups_take_one_pass_to_read_and_one_to_train_and_get_the_dense_gradient(family, monkeypatch):
    monkeypatch.setattr(mixers, "KEEPING_DEVICES", ())
    sampling = Sampling(8, harness.MAX_NEW_TOKENS, stop_token_ids=list(range(20)))
    run, passes = step_passes(tiny_model(family), SIXTEEN, sampling=sampling, micro_batch_tokens=4096)
    seen = list(passes)
    assert run.module.policy.chosen["layout"] == "shared" and run.module.rollout.describe() == "shared"
    assert len(seen) == 2 and seen[0] == (1, sum(range(3, 19)))
    assert error_of(run) < 1e-4
    assert run.module.logged["sampler/gap"] < 1e-5


@pytest.mark.crossed
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "falcon_h1"])
@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("memory", [{}, {"gradient_checkpointing": True, "mlp_slice_tokens": 8}])
def test_in_several_calls_with_an_adapter(family, recomputes, memory, monkeypatch):
    monkeypatch.setattr(mixers, "KEEPING_DEVICES", () if recomputes else ("cpu",))
    monkeypatch.setattr(mixing, "CPU_CALL_TOKENS", 2)
    model = adapted(tiny_model(family), exclude_modules=["out_proj"])
    run = fit(model, harness.rows(1, 70, 5), rollout=Scripted(), micro_batch_tokens=130, memory=memory)
    assert run.module.policy.chosen["layout"] == "shared"
    assert error_of(run) < 1e-4


def test_a_bias_that_would_carry_padding_into_a_state():
    model = tiny_model("lfm2", conv_bias=True)
    run = fit(model, rollout=Scripted(), trainer={"max_steps": 2})
    assert run.module.policy.chosen["layout"] == "shared"
    assert max(error_of(run), error_of(run, 1)) < 1e-4


@pytest.mark.parametrize("leak", ["another prompt's state", "a sibling's tokens", "unmasked padding"])
def test_a_planted_leak_is_caught_at_the_start(leak, monkeypatch):
    call = mixing.Call.__call__

    def leaky(self, mixer, pack, kept):
        if leak == "another prompt's state" and self.parents is not None:
            self = mixing.Call(self.places, self.is_real, self.parents.roll(1), self.keeps, self.pads_left)
        if leak == "unmasked padding":
            self = mixing.Call(self.places, self.is_real | self.keeps, self.parents, self.keeps, False)
        output, kept = call(self, mixer, pack, kept)
        return output + 1e-7 * output.roll(1, 0) * (leak == "a sibling's tokens"), kept

    monkeypatch.setattr(mixing.Call, "__call__", leaky)
    run = fit(tiny_model("qwen3_5_text"))
    assert run.module.policy.chosen["layout"].startswith("cached (not shared")
    assert error_of(run) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_5_text", pytest.param("falcon_h1", marks=pytest.mark.slow)])
def test_whole_layers_are_fused_with_one_graph_for_each_kind(family, monkeypatch):
    tracing.without_kernels(monkeypatch.setattr)
    kinds = {"layer_types": ["linear_attention", "full_attention"] * 3} if family == "qwen3_5_text" else {}
    model = adapted(tiny_model(family, num_hidden_layers=6, **kinds), exclude_modules=["out_proj"])
    before = tracing.graphs()
    options = dict(paths=Paths(compile_layers=True), rollout=TransformersRollout(compile=True))
    sampling = Sampling(4, harness.MAX_NEW_TOKENS, stop_token_ids=list(range(20)))
    run = fit(model, sampling=sampling, memory={"gradient_checkpointing": True}, trainer={"max_steps": 2}, **options)
    assert run.module.policy.chosen["layers"] == "fused"
    assert run.module.rollout.describe() == "shared, with fused layers"
    assert tracing.graphs() - before == 3 * (2 if kinds else 1)  # decoding, and the update with gradients and without
    assert error_of(run, 1) < 1e-4 and run.module.logged["sampler/gap"] < 1e-5


@pytest.mark.slow
def test_compiled_kernels_update_the_states_in_place(monkeypatch):
    as_on_a_gpu(monkeypatch, lambda step, sibling: step, least_rows=2)
    engine = validated(model := tiny_model("qwen3_5_text"), rollout=TransformersRollout(compile=True)).rollout
    assert engine.describe() == "shared, captured, with fused layers"
    asked = [request(range(10, 20), range(3), new=9), request(range(30, 33), [5], new=3)]
    for one, completions in zip(asked, engine.generate(asked, Sampling()), strict=True):
        assert_plain(model, one, completions)


@pytest.fixture
def fla_calls(monkeypatch):
    """A package named fla, as transformers finds it. Its kernel needs a GPU, so this one notes each call."""
    source = sys.modules[type(tiny_model("qwen3_5_text")).__module__]
    own = source.torch_chunk_gated_delta_rule
    calls = []

    def chunk_gated_delta_rule(q, k, v, g, beta, initial_state=None, output_final_state=False, **options):
        calls.append(q.dtype)
        if "refuses" in calls:
            raise RuntimeError("Triton is too old for this card")
        return own(q, k, v, g, beta, 64, initial_state, output_final_state, use_qk_l2norm_in_kernel=True)

    chunk_gated_delta_rule.__module__ = "fla.ops"
    package = type(sys)("fla")
    package.ops = package.gated_delta_rule = package
    package.chunk_gated_delta_rule = chunk_gated_delta_rule
    monkeypatch.setitem(sys.modules, "fla", package)
    monkeypatch.setattr("transformers.integrations.hub_kernels._PACKAGE_SUPPORTED_DEVICES", {}, raising=False)
    wrapped = use_kernel_func_from_hub_with_fallback("chunk_gated_delta_rule", "fla")(own)
    monkeypatch.setattr(source, "torch_chunk_gated_delta_rule", wrapped)
    compat.own_code.cache_clear()
    yield calls
    compat.own_code.cache_clear()


@pytest.mark.parametrize("case", ["short", "long", "deterministic", "refuses"])
def test_fla_runs_only_as_training_does_and_only_where_it_pays_and_works(case, fla_calls, monkeypatch):
    if case != "short":
        monkeypatch.setattr("lightning_grpo.plugin.run.worth_compiling", lambda *_: {"fla"})
    fla_calls += [case]
    trainer = {"precision": "bf16-mixed", "deterministic": case == "deterministic"}
    run = fit(tiny_model("qwen3_5_text"), trainer=trainer)
    torch.use_deterministic_algorithms(False)
    assert set(fla_calls[1:]) == ({torch.bfloat16} if case in ("long", "refuses") else set())
    assert run.module.policy.plan.takes_fla == (case == "long")
    assert ("Triton is too old" in run.module.policy.chosen.get("recurrences", "")) == (case == "refuses")


def on_ranks(strategy):
    data = harness.PromptDataModule(harness.rows(3, 9, 5, 14), batch_size=2, shuffle=False, chat=False)
    runs = [fit(tiny_model(family), data, trainer=launch.spread(strategy)) for family in ("qwen3_5_text", "lfm2")]
    results = []
    for run in runs:
        lines = [line for own in run.module.ranks.gather(harness.lines_of(run.steps[0].groups)) for line in own]
        results.append((run.module.policy.layout.name, error_of(run, lines=lines)))
    return results


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_on_two_ranks(strategy, tmp_path):
    for layout, error in launch.results(on_ranks, tmp_path, strategy)[0]:
        assert layout == "shared" and error < 1e-4
