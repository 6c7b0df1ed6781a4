"""LoRA on stacked experts and on routers, against peft's own forward."""

import copy
from contextlib import ExitStack, contextmanager

import dense
import harness
import pytest
import torch
from decoding import assert_plain, request, validated
from harness import adapted, error_of
from recorded import as_on_a_gpu
from tiny_models import tiny_model
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_grpo import Sampling
from lightning_grpo.model import experts
from lightning_grpo.ops.shadow import shadow
from lightning_grpo.rollout.local import experts as decoding
from lightning_grpo.rollout.local import graphs

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
LINE = dense.Line([5, 60, 7], [80, 9, 33, 41, 17], advantage=1.0)
on_a_cpu = pytest.mark.skipif(harness.DEVICE != "cpu", reason="calls the engine outside a Trainer")


def with_adapter(model, parameters=BOTH, **options):
    return adapted(model, target_modules=[], target_parameters=parameters, lora_alpha=5, **options)


@contextmanager
def our_forwards(model):
    with ExitStack() as stack:
        for module, forward in list(experts.forwards([model])):
            stack.enter_context(shadow(module, forward=forward))
        yield


class FullSize(TorchDispatchMode):
    """Notes the operations that make a new tensor with the shape of some stacked experts."""

    def __init__(self, model):
        super().__init__()
        self.shapes = [sorted(weight.shape) for weight in model.parameters() if weight.ndim == 3]
        self.made_by = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not func.is_view and sorted(result.shape) in self.shapes:
            self.made_by.append(func)
        return result


def error_and_full_sizes(model):
    expected = dense.gradient(model, [LINE])
    with our_forwards(model), FullSize(model) as watch:
        actual = dense.gradient(model, [LINE])
    return dense.relative_error(actual, expected), len(watch.made_by)


@pytest.mark.parametrize(
    ("family", "parameters", "config"),
    [
        ("mixtral", [*BOTH, "gate.weight"], {"experts_implementation": "eager"}),
        ("deepseek_v3", [*BOTH, "gate.weight"], {}),
        ("qwen3_moe", BOTH[:1], {}),
        ("gpt_oss", BOTH, {}),
        ("gpt_oss", BOTH[1:], {"intermediate_size": 64}),
        ("nemotron_h", ["experts.up_proj", "experts.down_proj"], {}),
    ],
    ids=["eager", "float32 router", "one matrix", "transposed, with biases", "square", "no gate"],
)
def test_each_layout_of_experts_has_pefts_gradient_and_no_full_size_tensor(family, parameters, config):
    depth = {} if family == "nemotron_h" else {"num_hidden_layers": 2}
    if family == "gpt_oss":
        depth["layer_types"] = None
    error, full_sizes = error_and_full_sizes(with_adapter(tiny_model(family, **depth, **config), parameters, r=3))
    assert error < 1e-4
    assert full_sizes == 0


def test_an_update_with_all_linear_makes_no_full_size_tensor():
    model = adapted(tiny_model("qwen3_moe", num_hidden_layers=1))
    run = harness.watched(watch := FullSize(model), model, harness.rows(6), memory={"gradient_checkpointing": True})
    assert not watch.made_by
    assert error_of(run) < 1e-4


def doubled(model):
    module = model.model.layers[0].mlp.experts
    kind = type(module)
    module.__class__ = type("Doubled", (kind,), {"forward": lambda self, *args: 2 * kind.forward(self, *args)})


def hooked(model):
    model.model.layers[0].mlp.experts.register_forward_hook(lambda _, args, output: 2 * output)


@pytest.mark.parametrize(
    ("change", "config", "reason"),
    [
        (doubled, {}, "they compute something other"),
        (hooked, {}, "they have a hook"),
        (lambda model: None, {"intermediate_size": 30, "experts_implementation": "eager"}, "their widths are not"),
    ],
)
def test_other_experts_keep_their_own_forward_and_a_warning_says_why(change, config, reason, caplog):
    experts._warn_once.cache_clear()
    change(model := tiny_model("mixtral", num_hidden_layers=1, **config))
    error, full_sizes = error_and_full_sizes(with_adapter(model))
    assert error < 1e-4
    assert full_sizes > 0
    assert f"because {reason}" in caplog.text


@pytest.mark.parametrize("name", ["experts", "hooked experts", "gate"])
def test_an_update_too_small_for_a_bf16_weight_still_acts(name):
    """The input is orthogonal to every row of the weight, so the whole output comes from the adapter."""
    model = tiny_model("mixtral", num_hidden_layers=1).bfloat16()
    if name == "hooked experts":
        hooked(model)
    block = model.model.layers[0].mlp
    (block.gate.weight if name == "gate" else block.experts.gate_up_proj).data.fill_(1)
    model = with_adapter(model, ["gate.weight" if name == "gate" else BOTH[0]])
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data *= 0.03  # so that the delta is below half of bf16's step at 1
    x = torch.tensor([[1.0, -1.0] * 32] * 2)
    routes = torch.tensor([[0, 1], [2, 3]]), torch.ones(2, 2)

    def output(block, x):
        return block.gate(x)[0] if name == "gate" else block.experts(x, *routes)

    exact = output(copy.deepcopy(block).float(), x)
    with our_forwards(model), torch.autocast("cpu", torch.bfloat16):
        assert (output(block, x.bfloat16()) - exact).norm() < 0.05 * exact.norm()


@on_a_cpu
@pytest.mark.parametrize("grouped", [True, False])
def test_decoding_is_captured_and_makes_no_full_size_tensor(grouped, monkeypatch):
    for owner in (decoding, graphs):
        monkeypatch.setattr(owner, "groups_on_device", lambda weight: grouped)
    records = as_on_a_gpu(monkeypatch, least_rows=1)
    model = with_adapter(tiny_model("gpt_oss", num_hidden_layers=1, layer_types=None, num_local_experts=7))
    module = validated(model, harness.rows(4), sampling={"num_generations": 2, "max_new_tokens": 3})
    assert "not with" not in module.rollout.describe()
    for may_copy in (True, False):
        module.policy.network.sizes = module.sizes.pinned(copy_weights=may_copy)
        module.rollout.rest()
        records.clear()
        sampling = Sampling(max_new_tokens=6) if may_copy else Sampling()  # a long one would fold them into copies
        with FullSize(model) as watch:
            (completions,) = module.rollout.generate([asked := request(range(10, 16))], sampling)
        assert_plain(model, asked, completions)
        assert not watch.made_by
        names = {func.overloadpacket.__name__ for func, *_ in records[-1].calls}
        assert ("_grouped_mm" in names) == grouped
        assert ("constant_pad_nd" in names) != may_copy  # the factors are prepared once, or for every token


def test_the_copies_of_the_factors_take_the_bytes_that_are_planned():
    (found,) = experts.adapted_parameters([with_adapter(tiny_model("mixtral", num_hidden_layers=1).bfloat16(), r=9)])
    assert found.factor_bytes == sum(one.down.nbytes + one.up.nbytes for one in found.factors().values())
