"""The real Triton kernel, through the engine. Without a GPU it runs in Triton's interpreter."""

import sys
import types

import harness
import pytest
import torch
from decoding import assert_plain, request, validated
from harness import adapted
from lightning.pytorch.plugins import MixedPrecision
from recorded import as_on_a_gpu
from tiny_models import tiny_model

from lightning_grpo import Sampling, UnsupportedModelError
from lightning_grpo.rollout import TransformersRollout
from lightning_grpo.rollout.local import kernel_check
from lightning_grpo.rollout.local.cache import Attention, Layer

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(harness.DEVICE != "cpu", reason="calls the engine outside a Trainer")

from lightning_grpo.ops import paged_kernel  # noqa: E402

FEW_HEADS = dict(num_attention_heads=2, num_key_value_heads=1, max_position_embeddings=512)


def engine_for(model, attention="triton", **arguments):
    rollout = TransformersRollout(attention=attention)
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
    engine = engine_for(model)
    assert engine.describe() == "shared, with the attention kernel"
    calls.clear()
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
    assert engine.describe() == "shared, captured, with the attention kernel"
    asked = [request(range(20, 48), [1, 2], new=8), request(range(30, 33), [3], new=2)]
    for one, completions in zip(asked, engine.generate(asked, Sampling(top_k=20)), strict=True):
        assert_plain(model, one, completions, tolerance=0.02)


def test_heads_of_odd_sizes_in_groups_larger_than_a_block():
    sizes = dict(query_heads=18, heads=1, key_size=24, value_size=10, dtype=torch.float32)
    layer = Layer(0, True, types.SimpleNamespace(window=None), True, 0.2, None, False, **sizes)
    assert kernel_check._is_right(layer, 32, torch.device("cpu"))


def test_a_wrong_kernel_steps_aside_or_is_refused_where_it_was_asked_for(monkeypatch):
    attend = paged_kernel.attend
    monkeypatch.setattr(paged_kernel, "attend", lambda *args: attend(*args) * 1.1)
    monkeypatch.setattr(kernel_check, "KERNEL_DEVICES", ("cpu",))
    engine = engine_for(model := tiny_model("llama", **FEW_HEADS), "auto")
    assert engine.describe() == "shared (not with the attention kernel: its result differs from plain attention)"
    assert_plain(model, asked := request(range(10, 20)), engine.generate([asked], Sampling())[0])
    with pytest.raises(UnsupportedModelError, match=r'differs from plain attention\. Set attention="auto"'):
        engine_for(model)


def test_a_t4_and_a_machine_without_triton_take_the_plain_path(monkeypatch):
    attention, card = Attention([], types.SimpleNamespace()), torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    assert kernel_check.obstacle(attention, 32, card) is None
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "before Ampere" in kernel_check.obstacle(attention, 32, card)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert kernel_check.obstacle(attention, 32, card) == "Triton is not installed"
