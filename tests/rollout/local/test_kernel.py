"""The real Triton kernel, through the engine. Without a GPU it runs in Triton's interpreter."""

import sys
import types

import harness
import pytest
import torch
from decoding import assert_plain, request, through_the_kernels, validated
from harness import adapted
from lightning.pytorch.plugins import MixedPrecision
from recorded import as_on_a_gpu
from tiny_models import tiny_model
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lightning_grpo import Sampling, UnsupportedModelError
from lightning_grpo.distributed import Ranks
from lightning_grpo.ops import devices
from lightning_grpo.policy.choosing import fault_of
from lightning_grpo.rollout import TransformersRollout
from lightning_grpo.rollout.local import checks
from lightning_grpo.rollout.local.cache import Attention, Layer

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(harness.DEVICE != "cpu", reason="calls the engine outside a Trainer")

from lightning_grpo.ops import paged_kernel, sampling_kernel  # noqa: E402

FEW_HEADS = dict(num_attention_heads=2, num_key_value_heads=1, max_position_embeddings=512)


def engine_for(model, attention="triton", draft_tokens=0, **arguments):
    rollout = TransformersRollout(attention=attention, draft_tokens=draft_tokens)
    options = dict(rows=harness.rows(3), sampling=dict(num_generations=1, max_new_tokens=1))
    return validated(model, rollout=rollout, **options, **arguments).rollout


@pytest.fixture(autouse=True)
def _few_programs(monkeypatch):
    """The interpreter runs them one after another."""
    monkeypatch.setattr(paged_kernel, "_MOST_SPLITS", 2)


@pytest.fixture
def calls(monkeypatch):
    seen, attend = [], paged_kernel.attend
    monkeypatch.setattr(paged_kernel, "attend", lambda *args: seen.append(args) or attend(*args))
    return seen


@pytest.mark.parametrize(
    ("family", "overrides", "has_feature"),
    [
        ("qwen3", FEW_HEADS, lambda query, key, *_: query.shape[1] > key.shape[1]),
        ("mistral", FEW_HEADS | {"sliding_window": 150}, lambda *args: args[-1].window == 150),
        ("gemma2", FEW_HEADS | {"attn_logit_softcapping": 0.5}, lambda *args: args[-1].softcap == 0.5),
        ("gpt_oss", FEW_HEADS, lambda *args: args[-2] is not None),
        ("gemma4_text", FEW_HEADS, lambda *args: not args[-1].writes),
    ],
    ids=["grouped heads", "a window", "softcap", "sinks", "borrowed keys"],
)
@pytest.mark.slow
def test_the_kernel_gives_a_plain_forward_passs_log_probs(family, overrides, has_feature, calls):
    model = tiny_model(family, **overrides)
    if "attn_logit_softcapping" in overrides:
        model.set_attn_implementation("eager")  # SDPA ignores the cap in some releases of transformers
    engine = through_the_kernels(engine_for(model, "auto", draft_tokens=2))
    # One row's keys are split over programs, and a group's new tokens pass the end of a page.
    asked = [request([10 + n % 100 for n in range(200)], [0], new=4), request(range(20, 50), [1, 2], new=5)]
    for one, completions in zip(asked, engine.generate(asked, Sampling(top_k=20)), strict=True):
        assert_plain(model, one, completions)
    assert any(has_feature(*args) for args in calls)


@pytest.mark.slow
def test_in_half_precision_with_the_host_looking_seldom(monkeypatch):
    as_on_a_gpu(monkeypatch, lambda step, sibling: step, ticks=3, least_rows=4)
    model = adapted(tiny_model("qwen3", **FEW_HEADS).half())  # the interpreter multiplies bf16 wrongly
    engine = engine_for(model, trainer={"plugins": MixedPrecision("16-mixed", "cpu")})
    assert engine.describe() == "shared, captured, with the attention kernel, the fused sampler"
    asked = [request(range(20, 48), [1, 2], new=8), request(range(30, 33), [3], new=2)]
    for one, completions in zip(asked, engine.generate(asked, Sampling(top_k=20)), strict=True):
        assert_plain(model, one, completions, tolerance=0.02)


def test_heads_of_odd_sizes_in_groups_larger_than_a_block():
    sizes = dict(query_heads=18, heads=1, key_size=24, value_size=10, dtype=torch.float32)
    layer = Layer(0, True, types.SimpleNamespace(window=None), True, 0.2, None, False, **sizes)
    assert checks.attends_rightly(layer, 32, 3, torch.device("cpu"))


def test_a_wrong_kernel_steps_aside_or_is_refused_where_it_was_asked_for(monkeypatch):
    attend = paged_kernel.attend
    monkeypatch.setattr(paged_kernel, "attend", lambda *args: attend(*args) * 1.1)
    monkeypatch.setattr(devices, "KERNEL_DEVICES", ("cpu",))
    engine = engine_for(model := tiny_model("llama", **FEW_HEADS), "auto")
    assert engine.describe().endswith("(not with the attention kernel: its result differs from plain attention)")
    assert_plain(model, asked := request(range(10, 20)), engine.generate([asked], Sampling())[0])
    with pytest.raises(UnsupportedModelError, match=r'differs from plain attention\. Set attention="auto"'):
        engine_for(model)


def test_a_t4_and_a_machine_without_triton_take_the_plain_path(monkeypatch):
    def fault():
        return fault_of(Ranks(), checks.attention_kernel(Attention([], None), 32, 1, torch.device("cuda")))

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    assert fault() is None
    monkeypatch.setitem(sys.modules, "triton", None)
    assert fault() == "Triton is not installed"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "before Ampere" in fault()


def test_a_window_narrower_than_the_new_tokens():
    sizes = dict(query_heads=2, heads=1, key_size=16, value_size=16, dtype=torch.float32)
    layer = Layer(0, True, types.SimpleNamespace(window=2), True, 0.2, None, True, **sizes)
    assert checks.attends_rightly(layer, 32, 4, torch.device("cpu"))


@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 7}, {"top_k": 9000}, {"top_p": 0.9}, {"min_p": 0.05}, {"top_k": 30, "top_p": 0.8, "min_p": 0.001}],
)
def test_the_fused_sampler_inverts_the_distribution_of_transformers_own_filters(options):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(3, 4500, generator=generator) * torch.tensor([[1.0], [3], [9]])
    numbers = torch.tensor([0.31, 0.97, 0.0])
    banned = [int(logits[1].argmax()), 0]
    allowed = torch.ones(4500, dtype=torch.bool).index_fill(0, torch.tensor(banned), False)
    drawn = sampling_kernel.sample(logits, allowed, numbers, 0.8, Sampling(**options).filter)

    scores = (logits.double() / 0.8).where(allowed, -torch.inf)
    warpers = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
    for name, value in options.items():
        scores = warpers[name](value)(None, scores)
    tokens = torch.searchsorted(scores.softmax(1).cumsum(1), numbers.double()[:, None], right=True)
    logprobs = (scores if options else logits.double() / 0.8).log_softmax(1).gather(1, tokens)
    assert drawn[:2, 0].tolist() == tokens[:2, 0].tolist()
    assert drawn[:2, 1].tolist() == pytest.approx(logprobs[:2, 0].tolist(), abs=1e-4)
    assert drawn[:2, 2].tolist() == (scores.isfinite().sum(1)[:2] * bool(options)).tolist()
    assert scores[2, int(drawn[2, 0])].isfinite()


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"temperature": 0}])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_the_fused_sampler_shows_logits_that_are_not_finite(options, value):
    logits = torch.randn(1, 2100)
    logits[0, 2070] = value
    sampling = Sampling(**options)
    arguments = torch.ones(2100, dtype=torch.bool), torch.tensor([0.5]), sampling.temperature, sampling.filter
    ((token, logprob, _),) = sampling_kernel.sample(logits, *arguments)
    assert 0 <= token < 2100 and not logprob.isfinite()


def test_a_wrong_sampler_steps_aside(monkeypatch):
    sample = sampling_kernel.sample
    monkeypatch.setattr(sampling_kernel, "sample", lambda logits, *rest: sample(logits * 1.01, *rest))
    monkeypatch.setattr(devices, "KERNEL_DEVICES", ("cpu",))
    engine = engine_for(model := tiny_model("llama"), "plain")
    assert engine.describe() == "shared (not with the fused sampler: it draws other tokens than the plain sampler)"
    assert_plain(model, asked := request(range(10, 20)), engine.generate([asked], Sampling())[0])
