"""Devices that the tests do not have, emulated where they differ from a CPU."""

import os

import pytest
import torch
from harness import fit
from tiny_models import tiny_model
from torch.overrides import TorchFunctionMode
from transformers.models.qwen3_5 import modeling_qwen3_5

from lightning_grpo.memory.meter import empty_cache
from lightning_grpo.ops.devices import send
from lightning_grpo.ops.precision import exact_matmuls


def rounded(x):
    """Coarser than TF32, since a tiny model's few layers gather less of an error than a real one's."""
    return x + (x.detach().bfloat16().float() - x.detach())


class TF32Matmuls(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("matmul", "__matmul__"):
            args = map(rounded, args)
        return func(*args, **kwargs or {})


def like_triton(function):
    """It uses TF32 unless Triton's switch says otherwise at its first call, which is when a kernel is compiled."""
    exact = []

    def kernel(*args, **kwargs):
        exact.append(os.environ.get("TRITON_F32_DEFAULT") == "ieee")
        if exact[0]:
            return function(*args, **kwargs)
        with TF32Matmuls():
            return function(*args, **kwargs)

    return kernel


def test_a_triton_kernels_tf32_costs_no_fast_path(monkeypatch):
    name = "torch_chunk_gated_delta_rule"
    monkeypatch.setattr(modeling_qwen3_5, name, like_triton(getattr(modeling_qwen3_5, name)))
    module = fit(tiny_model("qwen3_5_text")).module
    assert module.policy.layout.name == "shared"
    assert module.rollout.describe().startswith("shared")


@pytest.mark.parametrize("allowed", [False, True])
def test_the_users_switches_come_back(monkeypatch, allowed):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
    monkeypatch.setenv("TRITON_F32_DEFAULT", "tf32x3")
    with exact_matmuls():
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32 == allowed
    assert os.environ["TRITON_F32_DEFAULT"] == "tf32x3"


@pytest.mark.parametrize(("device", "waits"), [("mps", True), ("cpu", True), ("cuda", False)])
def test_a_copy_to_a_mac_waits(device, waits):
    class Copies(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return kwargs

    source, target = torch.ones(2), torch.device(device)
    with Copies():
        assert send(source, target) == {"non_blocking": not waits}


def test_a_macs_cache_is_emptied_by_its_own_call(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("mps"))
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: calls.append("general"))
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: calls.append("mps"))
    empty_cache()
    assert calls == ["mps"]
