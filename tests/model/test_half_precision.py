"""In half precision the logits are float32, and the loss corrects for what is left of the sampler's gap."""

import harness
import pytest
import torch
from harness import adapted, fit
from tiny_models import tiny_model
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_grpo import GRPOLoss, token_logprobs
from lightning_grpo.model.head import FusedHead, ModuleHead, Targets
from lightning_grpo.ops import matmul
from lightning_grpo.ops.tiles import Transform

BF16 = {"precision": "bf16-mixed"}


class WideProducts(TorchDispatchMode):
    """Gives a CPU the `out_dtype` of CUDA's `mm`."""

    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func not in (torch.ops.aten.mm.dtype, torch.ops.aten.mm.dtype_out):
            return func(*args, **(kwargs or {}))
        self.calls += 1
        return torch.mm(args[0].float(), args[1].float(), **(kwargs or {}))


def assert_float32_logits(kind, dtype, autocast):
    torch.manual_seed(0)
    device = harness.DEVICE
    layer = torch.nn.Linear(64, 300).to(dtype).to(device, torch.float32 if autocast else dtype)
    hidden = (torch.randn(40, 64) * 30).to(dtype).to(device, layer.weight.dtype).requires_grad_()
    targets, indices = torch.randint(300, (40,)).to(device), torch.arange(40, device=device)
    head = kind(layer, Transform(), 300)
    with torch.autocast(device, dtype, enabled=autocast):
        logits = head.logits(hidden, 1.0)
        logprobs = head.logprobs(hidden, Targets(indices, targets, 1.0, False, (32, 128)), None).logprobs
    exact = torch.nn.functional.linear(hidden.float(), layer.weight.float(), layer.bias.float())
    expected = exact.log_softmax(1).gather(1, targets[:, None])[:, 0]
    assert (exact.to(dtype) - exact).abs().max() > 0.01
    assert_close(logits, exact, atol=1e-4, rtol=0)
    assert_close(logprobs, expected, atol=1e-4, rtol=0)
    inputs = [hidden, layer.weight, layer.bias]
    for ours, theirs in zip(*(torch.autograd.grad(x.sum(), inputs) for x in (logprobs, expected)), strict=True):
        assert (ours - theirs).float().norm() < 0.01 * theirs.float().norm()


@pytest.mark.parametrize("kind", [FusedHead, ModuleHead])
@pytest.mark.parametrize(("dtype", "autocast"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.half, True)])
def test_the_samplers_and_the_heads_logits_are_not_rounded(kind, dtype, autocast):
    assert_float32_logits(kind, dtype, autocast)


@pytest.mark.skipif(harness.DEVICE != "cpu", reason="stands in for CUDA")
def test_a_device_with_a_wide_product_takes_it(monkeypatch):
    monkeypatch.setattr(matmul, "WIDE_BMM_DEVICES", ("cpu",))
    matmul._has_wide_mm.cache_clear()
    with WideProducts() as products:
        assert_float32_logits(FusedHead, torch.bfloat16, autocast=False)
    matmul._has_wide_mm.cache_clear()
    assert products.calls > 6


@pytest.mark.parametrize("may_switch", [True, False])
def test_the_cpus_switch_is_put_back_and_can_be_left_alone(may_switch):
    class Switch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(torch.backends.mkldnn.matmul.fp32_precision)
            return func(*args, **(kwargs or {}))

    seen, before = set(), torch.backends.mkldnn.matmul.fp32_precision
    factors = torch.ones(2, 4, 8, dtype=torch.bfloat16)
    with Switch():
        token_logprobs(*factors, torch.arange(4), may_switch_precision=may_switch)
    assert ("bf16" in seen) == may_switch
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def test_the_switch_is_left_alone_while_rewards_run_in_threads():
    assert not fit(tiny_model("llama"), max_staleness=1).module.policy.network.head.may_switch_precision


class Spy(GRPOLoss):
    def token_loss(self, tokens):
        self.tokens = tokens
        return super().token_loss(tokens)


@pytest.mark.parametrize(
    ("dtype", "trainer", "corrects"),
    [(torch.float32, {}, False), (torch.float32, BF16, True), (torch.bfloat16, {}, True)],
)
def test_the_default_engine_is_corrected_wherever_it_computes_in_half_precision(dtype, trainer, corrects):
    run = fit(adapted(tiny_model("llama").to(dtype)), trainer=trainer, loss=(loss := Spy()))
    assert (loss.tokens.sampler_logprobs is not None) == ("train/sampler/weight" in run.logged[0]) == corrects
    if corrects:
        expected = (loss.tokens.old_logprobs - loss.tokens.sampler_logprobs).exp()
        assert (expected != 1).any() and torch.equal(loss.sampler_weights(loss.tokens), expected)
