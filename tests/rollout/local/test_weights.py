import copy

import harness
import pytest
import torch
from decoding import assert_plain, passes_of, request, validated
from harness import adapted
from tiny_models import tiny_model
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_grpo import PromptDataModule, Sampling
from lightning_grpo.ops import matmul
from lightning_grpo.plugin import sizing
from lightning_grpo.rollout.local import projections

pytestmark = pytest.mark.skipif(harness.DEVICE != "cpu", reason="calls the engine outside a Trainer")
WIDE = dict(intermediate_size=1024, mlp_bias=True)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func.overloadpacket.__name__, [x for x in args if isinstance(x, torch.Tensor)]))
        return func(*args, **kwargs or {})

    def named(self, *names):
        return [tensors for name, tensors in self.calls if name in names]


def operations_of(engine, new_tokens):
    asked = request(range(10, 30), range(4), new=3)
    engine.rest()
    with Operations() as operations:
        (completions,) = engine.generate([asked], Sampling(max_new_tokens=new_tokens))
    return operations, asked, completions


@pytest.mark.parametrize(
    ("new_tokens", "may_copy", "folded"), [(64, True, True), (63, True, False), (64, False, False)]
)
def test_a_float32_adapter_is_folded_and_packed_for_a_long_rollout_where_there_is_room(
    new_tokens, may_copy, folded, monkeypatch
):
    monkeypatch.setattr(matmul, "onednn_beats_mkl", lambda: True)
    module = validated(model := adapted(tiny_model("llama", **WIDE), lora_alpha=9))
    module.policy.network.sizes = module.sizes.pinned(copy_weights=may_copy)
    before = copy.deepcopy(model.state_dict())
    operations, asked, completions = operations_of(module.rollout, new_tokens)
    assert_plain(model, asked, completions)
    assert bool(operations.named("block_diag")) != folded
    if matmul.suits_onednn(torch.zeros(1024, 64)):
        assert {tensors[1].is_mkldnn for tensors in operations.named("_linear_pointwise")} == {folded}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.skipif(not matmul.suits_onednn(torch.empty(256, 256)), reason="needs oneDNN on x86")
def test_where_mkl_is_as_fast_only_packed_weights_take_onednn(monkeypatch):
    monkeypatch.setattr(matmul, "onednn_beats_mkl", lambda: False)
    engine = validated(tiny_model("llama", **WIDE)).rollout
    assert not operations_of(engine, 63)[0].named("_linear_pointwise")
    assert {tensors[1].is_mkldnn for tensors in operations_of(engine, 64)[0].named("_linear_pointwise")} == {True}


def test_a_half_precision_adapter_is_not_folded_and_nothing_is_cast_again_for_each_token():
    module = validated(model := adapted(tiny_model("llama")), trainer={"precision": "bf16-mixed"})
    operations, asked, completions = operations_of(module.rollout, 64)
    assert_plain(model, asked, completions, tolerance=0.1)
    assert len(operations.named("block_diag")) == 2 * 4  # q, k and v; o; gate and up; down
    cast = [id(x[-1]) for x in operations.named("_to_copy", "copy_") if isinstance(x[-1], torch.nn.Parameter)]
    assert len(cast) == len(set(cast)) == 2 * 7 + 1


@pytest.mark.parametrize(
    ("family", "targets", "matmuls"),
    [("llama", "all-linear", 8), ("qwen2", ["q_proj", "v_proj"], 5), ("qwen2", None, 4)],
)
def test_on_a_gpu_layers_that_read_one_input_are_one_matmul(family, targets, matmuls, monkeypatch):
    monkeypatch.setattr(projections, "STACKING_DEVICES", ("cpu",))
    model = tiny_model(family).bfloat16()
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(bias)
    model = adapted(model, target_modules=targets, r=3) if targets else model
    module = validated(model, trainer={"precision": "bf16-mixed"})
    operations, asked, completions = operations_of(module.rollout, 64)
    assert_plain(model, asked, completions, tolerance=0.1)
    assert module.rollout.describe() == "shared"
    products = [inputs for inputs in operations.named("mm", "addmm") if inputs[-2].numel()]
    assert len(products) == 3 * (model.config.num_hidden_layers * matmuls + 1)


def test_an_adapter_on_a_layer_that_is_no_nn_linear():
    module = validated(model := adapted(tiny_model("gpt2")))
    assert module.rollout.describe() == "shared"
    assert_plain(model, *operations_of(module.rollout, 64)[1:])


def test_attention_scores_are_not_rounded_to_half_precision():
    module = validated(adapted(tiny_model("llama").bfloat16()), trainer={"precision": "bf16-mixed"})
    operations, *_ = operations_of(module.rollout, 3)
    by_keys = [a.dtype for a, b in operations.named("bmm") if b.shape[1] == 16 and b.shape[2] == 32]
    assert by_keys and set(by_keys) == {torch.float32}


@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_a_kernel_that_fails_its_check_is_done_without(fault, monkeypatch, caplog):
    monkeypatch.setattr(matmul, "WIDE_BMM_DEVICES", ("cpu",))  # a CPU has none
    if fault == "wrong":
        bmm = torch.bmm
        monkeypatch.setattr(torch, "bmm", lambda a, b, out_dtype=None: bmm(a, b).float())
    matmul._has_wide_bmm.cache_clear()
    a, b = torch.randn(2, 3, 64).bfloat16(), torch.randn(2, 64, 5).bfloat16()
    torch.testing.assert_close(matmul.float32_bmm(a, b), (a.double() @ b.double()).float())
    assert "do without a float32 result from bmm" in caplog.text
    matmul._has_wide_bmm.cache_clear()


def widest(monkeypatch, free, **options):
    monkeypatch.setattr(sizing, "free_bytes", lambda *_: free)
    passes = passes_of(model := tiny_model("llama"))
    data = PromptDataModule(harness.rows(*[5] * 12), batch_size=12)
    run = harness.fit(model, data, sampling=Sampling(8, 3, top_k=3), rewards=[lambda completion: 0.0], **options)
    return run, max(rows for rows, width in passes if width == 1)


def test_the_whole_rollout_decodes_at_once_where_memory_allows_and_a_checkpoint_keeps_the_width(monkeypatch):
    assert widest(monkeypatch, 1 << 30)[1] == 96
    run, rows = widest(monkeypatch, 1 << 20)
    assert 1 < rows < 96
    run.trainer.save_checkpoint("tight.ckpt")
    assert widest(monkeypatch, 1 << 30, ckpt_path="tight.ckpt", trainer={"max_steps": 2})[1] == rows
