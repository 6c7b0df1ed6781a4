import contextlib

import pytest
import torch
from harness import adapted, error_of, fit
from tiny_models import tiny_model
from torch.utils.flop_counter import FlopCounterMode

from lightning_grpo.model import lean
from lightning_grpo.ops import matmul
from lightning_grpo.ops.shadow import shadow

UNCOUNTED = {
    torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1],
    torch.ops.mkldnn._linear_pointwise: lambda x, *_, out_shape, **__: 2 * x[-1] * out_shape.numel(),
}


@pytest.mark.parametrize(
    "options",
    [{"lora_alpha": 32, "lora_dropout": 0.5}, {"use_rslora": True}, {"use_dora": True}, {"lora_bias": True}],
    ids=str,
)
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@pytest.mark.filterwarnings("ignore:.*lora_bias", "ignore:fan_in_fan_out")
def test_each_kind_of_adapter_has_pefts_own_gradient(family, options):
    run = fit(adapted(tiny_model(family), **options), trainer={"max_steps": 2})
    assert error_of(run, 1) < 1e-4


@pytest.mark.skipif(not matmul.suits_onednn(torch.empty(256, 256)), reason="needs oneDNN on x86")
@pytest.mark.parametrize(
    ("family", "adapter", "settings"),
    [
        ("qwen2", {}, {}),
        ("qwen2", {"target_modules": ["v_proj"]}, {"memory": {"gradient_checkpointing": True}}),
        ("qwen2", {"bias": "all"}, {}),
        ("llama", None, {}),
    ],
    ids=["biases", "bare layers, recomputed", "trained biases", "trained head"],
)
def test_layers_wide_enough_for_onednn_have_the_dense_gradient(family, adapter, settings, monkeypatch):
    monkeypatch.setattr(matmul, "MIN_WEIGHTS", 1)
    monkeypatch.setattr(matmul, "onednn_beats_mkl", lambda: True)
    model = tiny_model(family) if adapter is None else adapted(tiny_model(family), **adapter)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    with FlopCounterMode(display=False, custom_mapping=UNCOUNTED) as counter:
        run = fit(model, **settings)
    assert counter.get_flop_counts()["Global"][torch.ops.mkldnn._linear_pointwise] > 0
    assert error_of(run) < 1e-4


@pytest.mark.skipif(not matmul.suits_onednn(torch.empty(256, 256)), reason="needs oneDNN on x86")
def test_matmuls_go_on_after_onednn_ran_out_of_memory(monkeypatch, caplog):
    class Exhausted(torch.overrides.TorchFunctionMode):
        """What oneDNN does from then on. A real limit on memory can also crash it."""

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if "_linear_pointwise" in str(function):
                raise RuntimeError("could not create a primitive")
            return function(*args, **kwargs or {})

    x, weight, plus = torch.randn(9, 256), torch.randn(300, 256), torch.randn(9, 300)
    monkeypatch.setattr(matmul, "_onednn_failed", matmul.threading.Event())
    for form in (weight, matmul.reorder_for_onednn(weight)):
        with Exhausted():
            actual = matmul.frozen_linear(x, form, None, plus)
        torch.testing.assert_close(actual, x @ weight.T + plus, atol=1e-3, rtol=0)
    assert "oneDNN found no memory" in caplog.text and not matmul.suits_onednn(weight)


def test_a_users_hook_inside_an_adapted_layer_still_acts():
    model = adapted(tiny_model("llama"))
    mlp = model.get_base_model().model.layers[0].mlp
    for inner in (mlp.up_proj.base_layer, mlp.down_proj.lora_B["default"]):
        inner.register_forward_hook(lambda _, args, output: output * 2)
    assert error_of(fit(model)) < 1e-4


@pytest.mark.parametrize("lora", [False, True])
def test_a_gated_mlp_saves_half_and_repeats_no_large_product(lora):
    model = tiny_model("llama", intermediate_size=1024)
    mlp = (adapted(model).get_base_model() if lora else model).model.layers[0].mlp
    x = torch.randn(1, 50, 64, requires_grad=True)

    def cost():
        wide = set()

        def pack(tensor):
            wide.update([tensor.data_ptr()] if tensor.numel() == 50 * 1024 else [])
            return tensor

        with FlopCounterMode(display=False, custom_mapping=UNCOUNTED) as counter:
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
                output = mlp(x)
            output.sum().backward()
        return len(wide), counter.get_total_flops()

    plain = cost()
    with contextlib.ExitStack() as stack:
        for module, forward in list(lean.forwards([mlp], list(filter(lean.is_gated, [mlp])))):
            stack.enter_context(shadow(module, forward=forward))
        assert cost() == (plain[0] / 2, pytest.approx(plain[1], rel=0.03))


@pytest.mark.parametrize(
    "inner",
    [
        lambda mlp, x: mlp.act_fn(mlp.gate_proj(x).clamp(max=7000)) * mlp.up_proj(x),
        lambda mlp, x: mlp.act_fn(mlp.up_proj(x)) * mlp.gate_proj(x),
        lambda mlp, x: (mlp.act_fn(mlp.gate_proj(x).float()) * mlp.up_proj(x).float()).to(x.dtype),
        lambda mlp, x: mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x.to(mlp.up_proj.weight.dtype)),
    ],
    ids=["a far clamp", "swapped", "widened", "reads a weight"],
)
def test_an_mlp_that_computes_anything_else_is_left_alone(inner):
    mlp = tiny_model("llama").model.layers[0].mlp
    assert lean.is_gated(mlp)
    mlp.__class__ = type("Other", (type(mlp),), {"forward": lambda self, x: self.down_proj(inner(self, x))})
    assert not lean.is_gated(mlp)
