"""Filters, float32 logits, replayed routing and RoPE by row, through a GPU's own kernels, compiler and graphs."""

import dense
import filtered
import harness
import pytest
import torch
from decoding import validated
from harness import adapted, fit
from routed import Watch
from tiny_models import tiny_model

from lightning_grpo import Sampling, token_logprobs
from lightning_grpo.model.head import FusedHead
from lightning_grpo.ops import matmul
from lightning_grpo.ops.tiles import Transform
from lightning_grpo.rollout import TransformersRollout

BF16 = {"precision": "bf16-mixed"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_factors_give_float32_logits(dtype):
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 3000, bias=False).to(harness.DEVICE, dtype)
    hidden = (torch.randn(40, 64) * 30).to(harness.DEVICE, dtype)
    targets = torch.arange(40, device=harness.DEVICE)
    exact = (hidden.double() @ layer.weight.double().T).float()
    assert matmul.has_wide_mm(hidden.device, dtype) == hidden.is_cuda
    torch.testing.assert_close(FusedHead(layer, Transform(), 3000).logits(hidden, 1.0), exact, atol=1e-3, rtol=0)
    logprobs = token_logprobs(hidden, layer.weight, targets).logprobs
    torch.testing.assert_close(logprobs, exact.log_softmax(1).diagonal(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("name", "lora"), [("top_p", True), ("all", False)])
def test_the_filtered_gradient(name, lora):
    model, rule = adapted(tiny_model("llama")) if lora else tiny_model("llama"), filtered.FILTERS[name]
    run = fit(model, sampling=Sampling(4, 12, 0.7, **rule), rollout=TransformersRollout(compile=False))
    assert run.module.to(harness.DEVICE).rollout.describe().startswith("shared, captured")
    expected = filtered.gradient(run.plain, harness.lines_of(run.groups[0]), rule, 0.7)
    assert dense.relative_error(run.steps[0].gradient, expected) < 1e-3


def test_no_token_is_routed_differently():
    model = tiny_model("qwen3_moe", num_hidden_layers=2, num_experts=32, num_experts_per_tok=4).bfloat16()
    options = dict(replay_routing=True, sampling=Sampling(4, 40, top_k=50))
    run = fit(adapted(model, target_modules=["q_proj", "v_proj"]), None, [watch := Watch()], BF16, **options)
    print(run.module.to(harness.DEVICE).rollout.describe(), vars(watch))
    assert watch.differently == 0 < watch.tokens
    assert run.logged[0]["train/sampler/gap"] < 0.05


def test_dynamic_rope_is_captured_and_a_short_row_is_unmoved_by_a_long_one():
    rope = dict(rope_type="dynamic", rope_theta=1e4, factor=4.0)
    model, plain = (tiny_model("llama", rope_parameters=dict(rope), max_position_embeddings=64) for _ in range(2))
    module = validated(model, harness.rows(20, 150), rollout=TransformersRollout(compile=False))
    assert module.to(harness.DEVICE).rollout.describe().startswith("shared, captured")
    group = module.groups[0]
    for completion in group.completions:
        expected = dense.scores(plain, dense.Line(group.prompt.ids, completion.ids, 0))[0]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
