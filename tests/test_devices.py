"""What would go wrong on a GPU, shown on a CPU by taking the GPU's branch."""

import os
import subprocess
import sys
import time
import types
from datetime import timedelta
from functools import partial, wraps
from pathlib import Path

import harness
import launch
import lightning as L
import pytest
import torch
from harness import Scripted, adapted, error_of, fit
from launch import spread
from lightning.pytorch.plugins import MixedPrecision
from tiny_models import tiny_model
from torch.nn.attention.bias import CausalBias
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_grpo import Paths, PromptDataModule, Sampling, cli
from lightning_grpo.callbacks import MemoryAutotune
from lightning_grpo.model import attention
from lightning_grpo.ops import packed_attention, tiles
from lightning_grpo.plugin import sizing
from lightning_grpo.policy import kernel_checks
from lightning_grpo.rollout.vllm import weights
from lightning_grpo.update.schedule import adamw


def test_cudnns_attention_is_off_in_every_pass_and_back_afterwards():
    model, seen = tiny_model("llama"), set()

    def note(layer, args):
        seen.add(torch.backends.cuda.cudnn_sdp_enabled())

    model.model.layers[0].self_attn.q_proj.register_forward_pre_hook(note)
    fit(model, memory={"gradient_checkpointing": True}, loss={"beta": 0.1})
    assert seen == {False} and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.fixture
def as_cuda_without_flash(monkeypatch):
    monkeypatch.setattr(packed_attention, "LOWER_RIGHT_DEVICES", ("cpu",))
    monkeypatch.setattr(packed_attention, "MIN_BLOCK_QUERIES", 1)
    monkeypatch.setattr(attention, "FLASH_DEVICES", ("cpu",))


@pytest.mark.parametrize("layout", ["shared", "padded"])
def test_without_flash_keys_are_repeated_and_one_token_needs_no_mask(layout, as_cuda_without_flash):
    class Heads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "scaled_dot_product" in func.__name__ and "backward" not in func.__name__:
                heads.add((args[0].shape[1], args[1].shape[1]))
            return func(*args, **kwargs or {})

    heads, options = set(), dict(rollout=Scripted([1, 12, 7]), paths=Paths(layout=layout), micro_batch_tokens=30)
    with Heads():
        run = fit(tiny_model("llama"), **options)
    assert heads == {(4, 4)}
    assert error_of(run) < 1e-4


class _Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@pytest.mark.parametrize("spoil", [lambda x: x.flip(-1), _Doubled.apply], ids=["forward", "backward"])
@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_attention_that_is_wrong_only_in_half_precision_is_not_used(
    family, spoil, as_cuda_without_flash, monkeypatch, caplog
):
    def sabotaged(query, *args, **kwargs):
        output = dispatch(query, *args, **kwargs)
        return spoil(output) if query.dtype == torch.bfloat16 else output

    dispatch = CausalBias._dispatch
    monkeypatch.setattr(CausalBias, "_dispatch", staticmethod(sabotaged))
    run = fit(adapted(tiny_model(family)), trainer={"precision": "bf16-mixed"})
    (line,) = [record for record in caplog.records if record.message.startswith("GRPO paths")][:1]
    assert line.levelname == "WARNING" and "its attention in torch.bfloat16 differs" in line.message
    assert run.module.rollout.describe().startswith("cached")
    assert error_of(run) < 0.08


@pytest.mark.slow
@pytest.mark.parametrize("name", ["_fused_fold", "_fused_gradient"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_compiled_tile_that_is_wrong_is_not_used(name, precision, monkeypatch, caplog):
    pytest.importorskip("triton")
    monkeypatch.setattr(tiles, "kernel_fault", uncached := tiles.kernel_fault.__wrapped__)
    monkeypatch.setattr(kernel_checks, "kernel_fault", uncached)
    dtype = torch.bfloat16 if "bf16" in precision else torch.float32
    assert uncached(torch.device(harness.DEVICE), dtype, False) is None
    options = dict(paths=Paths(compile_head=True), trainer={"precision": precision}, rollout=Scripted())
    plain = getattr(tiles, name)
    monkeypatch.setattr(tiles, name, lambda x, *rest: plain(x * 1.2, *rest))
    run = fit(tiny_model("llama"), **options)
    assert "its tile plain (not fused: its result differs" in caplog.text
    assert error_of(run) < (1e-4 if precision == "32-true" else 0.08)


def precision_after(setting):
    exec(setting)
    seen, model = set(), tiny_model("llama")
    model.model.norm.register_forward_hook(lambda *_: seen.add(torch.backends.cuda.matmul.fp32_precision))
    fit(model)
    overall = torch.get_float32_matmul_precision() if "set_" in setting else None
    return seen, torch.backends.cuda.matmul.fp32_precision, overall


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "overall"),
    [
        ("torch.backends.cuda.matmul.fp32_precision = 'tf32'", None),
        ("torch.set_float32_matmul_precision('high')", "high"),
    ],
)
def test_both_ways_to_allow_tf32_work_and_are_restored(setting, overall, tmp_path):
    assert launch.results(precision_after, tmp_path, setting, ranks=1) == [({"ieee", "tf32"}, "tf32", overall)]


def test_a_failed_allocation_in_cublas_is_out_of_memory(caplog):
    class Strike(harness.Recorder):
        def on_train_start(self, trainer, module):
            def fail(*_):
                handle.remove()
                raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

            handle = module.model.model.norm.register_forward_hook(fail)

    assert error_of(fit(tiny_model("llama"), callbacks=[MemoryAutotune(), Strike()])) < 1e-4
    assert "Out of memory in generation" in caplog.text


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_a_fused_optimizer_is_clipped_and_its_norm_is_unscaled(precision):
    scaler = torch.amp.GradScaler("cpu", init_scale=256) if precision == "16-mixed" else None
    trainer = {"plugins": [MixedPrecision(precision, "cpu", scaler)], "gradient_clip_val": 0.01}
    run = fit(tiny_model("llama"), trainer=trainer, optimizer=partial(torch.optim.SGD, lr=1.0, fused=True))
    after = harness.weights_of(run.module.model)
    moved = torch.cat([(after[name] - before).flatten() for name, before in run.steps[0].weights.items()])
    assert float(moved.norm()) == pytest.approx(0.01, rel=0.01)
    assert error_of(run) < 0.08


def test_the_default_optimizer_is_fused_on_cuda_alone(monkeypatch):
    assert not adamw([torch.zeros(1)], 0.1).defaults["fused"]
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    assert adamw([torch.zeros(1)], 0.1).defaults["fused"]


@pytest.mark.parametrize(
    ("capability", "given", "expected"),
    [
        ((9, 0), [], "bf16-mixed"),
        ((7, 5), [], "16-mixed"),
        ((9, 0), ["--trainer.precision=32-true"], "32-true"),
        ((9, 0), ["--trainer.accelerator=cpu"], None),
        ((9, 0), ["--trainer.plugins=lightning.pytorch.plugins.Precision"], None),
    ],
)
@pytest.mark.parametrize("subcommand", [[], ["fit"]])
def test_the_command_picks_bf16_where_the_gpu_has_it(subcommand, capability, given, expected, monkeypatch):
    @wraps(L.Trainer.__init__)
    def stop(trainer, **arguments):
        raise SystemExit(arguments.get("precision"))

    monkeypatch.setattr(sys, "argv", sys.argv[:1])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(L.Trainer, "__init__", stop)
    with pytest.raises(SystemExit) as stopped:
        cli.GRPOCommand(
            [*subcommand, "--seed_everything=false", "--model.model=m", "--data.train=a.csv", *given],
            run=bool(subcommand),
        )
    assert stopped.value.code == expected


def test_the_nccl_transfer_runs_on_the_trainers_device(monkeypatch):
    network = types.SimpleNamespace(device=torch.device("cuda", 3))
    context = types.SimpleNamespace(ranks=harness.module_for("m").ranks, policy=types.SimpleNamespace(network=network))
    current, seen = [0], []
    monkeypatch.setattr(torch._C, "_accelerator_exchangeDevice", lambda index: current.append(index) or current[-2])
    monkeypatch.setattr(torch._C, "_accelerator_maybeExchangeDevice", current.append)
    monkeypatch.setattr(weights.NCCLSync, "_load", lambda self, server: seen.append(current[-1]))
    monkeypatch.setattr(weights.Server, "call", lambda *_: None)
    weights.NCCLSync(context, Path()).deliver(weights.Server("http://127.0.0.1", 1, None))
    assert seen == [3] and current[-1] == 0


def disagreeing(strategy):
    """On rank 1 alone, a token's log-prob depends on its place in the row."""
    model = tiny_model("llama")
    if os.environ["RANK"] == "1":
        model.model.norm.register_forward_hook(lambda _, args, x: x * (1 + (torch.arange(x.shape[1]) > 100)[:, None]))
    module = fit(model, PromptDataModule(harness.rows(5, 6), batch_size=1), trainer=spread(strategy)).module
    return module.policy.chosen["layout"], module.rollout.describe()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_agree_on_their_paths(strategy, tmp_path):
    first, second = launch.results(disagreeing, tmp_path, strategy)
    assert first[0].startswith("cached (not shared: on rank 1, a token's log-prob depends on its place")
    assert [paths.replace("on rank 1, ", "") for paths in first] == list(second)


def gathers(folder):
    class Count(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.dtypes = []

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "allgather_base" in func.__name__:
                self.dtypes.append(args[0].dtype)
            return func(*args, **kwargs or {})

    def counted(**options):
        def generation(work):
            with count:
                return whole(work)

        class Watch(L.Callback):
            def on_train_start(self, trainer, module):
                nonlocal whole
                whole, module.policy.generation = module.policy.generation, generation

        count, whole = Count(), None
        data = PromptDataModule(harness.rows(5, 6), batch_size=1, shuffle=False)
        run = fit(folder, data, [Watch()], spread("fsdp") | options, sampling=Sampling(4, 6, top_k=3))
        return count.dtypes, [c.ids for group in run.groups[0] for c in group.completions]

    roomy, narrow = counted(), counted(precision="bf16-mixed")
    sizing.free_bytes = lambda *_: 2 << 20
    return roomy, narrow, counted()


@pytest.mark.slow
def test_fsdp_gathers_once_a_rollout_where_that_fits_and_in_the_compute_dtype(tiny_folder, tmp_path):
    for (roomy, samples), (narrow, _), (tight, same) in launch.results(gathers, tmp_path, tiny_folder):
        assert roomy == [torch.float32] * 3  # the root and two layers
        assert narrow == [torch.float32] + [torch.bfloat16] * 2
        assert len(tight) >= 2 * 6 and same == samples
    assert "each token gathers it" in (tmp_path / "rank-0.log").read_text()


def patient(strategy):
    def slow_on_one_rank(completion, completion_ids):
        if os.environ["RANK"] == "1":
            time.sleep(1.5)
        return harness.varied(completion, completion_ids)

    class Impatient(L.Callback):
        def on_train_start(self, *_):
            torch.distributed.barrier()
            torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=4))

    data = PromptDataModule(harness.rows(5, 6), batch_size=1)
    return fit(
        tiny_model("llama"), data, [Impatient()], spread(strategy), rewards=[slow_on_one_rank]
    ).trainer.global_step


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_rank_may_take_longer_than_the_devices_collectives_would_wait(strategy, tmp_path):
    assert launch.results(patient, tmp_path, strategy) == [1, 1]


@pytest.mark.slow
def test_a_plain_run_imports_only_what_it_needs(tiny_folder):
    script = f"""
import sys
sys.modules["jsonargparse"] = None
import lightning as L
from lightning_grpo.update.schedule import adamw
from lightning_grpo import GRPOModule, PromptDataModule, callbacks, rewards
module = GRPOModule({tiny_folder!r}, rewards=[rewards.ExactMatch()], sampling=dict(num_generations=2, max_new_tokens=2))
trainer = L.Trainer(max_steps=1, accelerator="cpu", logger=False, callbacks=[callbacks.MemoryAutotune()])
trainer.fit(module, PromptDataModule([dict(prompt="w5", answer="w6")]))
unwanted = {{"datasets", "jsonschema", "math_verify", "lightning_grpo.rollout.vllm"}} & set(sys.modules)
assert trainer.global_step == 1 and not unwanted, unwanted
del sys.modules["jsonargparse"]
from jsonargparse import ArgumentParser
(parser := ArgumentParser()).add_class_arguments(GRPOModule)
parsed = parser.parse_args(["--model=m", "--rollout=VLLMRollout"])
assert parsed.rollout.class_path == "lightning_grpo.rollout.VLLMRollout"
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
