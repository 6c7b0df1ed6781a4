"""Which processors multiply through oneDNN."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_grpo import token_logprobs
from lightning_grpo.ops import matmul


class Names(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


@pytest.fixture
def _rule_is_read_again():
    matmul.onednn_beats_mkl.cache_clear()
    yield
    matmul.onednn_beats_mkl.cache_clear()


@pytest.mark.skipif(not matmul.suits_onednn(torch.empty(256, 256)), reason="needs oneDNN on x86")
@pytest.mark.usefixtures("_rule_is_read_again")
@pytest.mark.parametrize(
    ("maker", "vectors", "takes_onednn"),
    [("AMD", "AVX512", True), ("AMD", "AVX2", False), ("Intel", "AVX512", False), ("Intel", "AVX2", False)],
)
def test_the_head_takes_onednn_only_on_amd_with_avx512(maker, vectors, takes_onednn, monkeypatch):
    real = torch.cpu.get_capabilities()
    assert "sse4a" in real
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {**real, "sse4a": maker == "AMD"})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    torch.manual_seed(0)
    inputs = torch.randn(300, 256, requires_grad=True), (torch.randn(512, 256) / 16).requires_grad_()
    targets = torch.randint(512, (300,))
    with Names() as names:
        actual = torch.autograd.grad(token_logprobs(*inputs, targets).logprobs.sum(), inputs)
    assert ("_linear_pointwise" in names.seen) == takes_onednn
    plain = (inputs[0] @ inputs[1].T).log_softmax(-1).gather(1, targets[:, None])
    torch.testing.assert_close(actual, torch.autograd.grad(plain.sum(), inputs), atol=1e-4, rtol=1e-4)
