"""Whole runs on the device: each precision and kind of model, an exact resume, NCCL, and the command."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import harness
import pytest
import torch
from harness import adapted, error_of, fit
from lightning.pytorch.callbacks import ModelCheckpoint
from pictures import inputs_from, picture_rows
from tiny_models import tiny_model
from tiny_vlms import tiny_vlm

from lightning_grpo import Paths, PromptDataModule, Sampling
from lightning_grpo.callbacks import DtypeAlignment
from lightning_grpo.rollout import TransformersRollout

BF16 = {"precision": "bf16-mixed"}
ROUNDING = 0.08  # of a gradient in half precision, beside float32's
on_cuda = pytest.mark.skipif(harness.DEVICE != "cuda", reason="other tests run this on a CPU")


@on_cuda
def test_fp16_with_a_gradient_scaler():
    run = fit(adapted(tiny_model("qwen3")), callbacks=[DtypeAlignment()], trainer={"precision": "16-mixed"})
    assert error_of(run) < ROUNDING


@on_cuda
def test_4_bit_weights():
    pytest.importorskip("bitsandbytes")
    options = {"quantization_config": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}}
    lora = {"r": 4, "init_lora_weights": False}
    run = fit(harness.save_tiny("base"), model_kwargs=options, lora=lora, trainer=BF16)
    assert run.module.to("cuda").rollout.describe().startswith("shared")
    assert run.logged[0]["train/sampler/gap"] < 0.05
    assert all(gradient.any() for gradient in run.steps[0].gradient.values())


@on_cuda
def test_images():
    model, processor, placeholder = tiny_vlm("qwen3_vl")
    rows = picture_rows(placeholder)
    run = fit(model, rows, processor=processor, trainer=BF16)
    assert error_of(run, lines=harness.lines_of(run.steps[0].groups, inputs=inputs_from(processor, rows))) < ROUNDING


@on_cuda
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-3), ("bf16-mixed", 0.3)])  # rounding reroutes
def test_an_adapter_on_experts(precision, tolerance):
    parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    model = adapted(tiny_model("qwen3_moe"), target_modules=[], target_parameters=parameters, r=8)
    run = fit(model, trainer={"precision": precision})
    assert run.logged[0]["train/sampler/gap"] < 0.05
    assert error_of(run) < tolerance


@on_cuda
def test_a_deterministic_run_with_paused_rows_and_every_kernel_resumes_bit_for_bit(monkeypatch):
    def run(*callbacks, **options):
        model = adapted(tiny_model("qwen3", max_position_embeddings=1024).bfloat16())
        data = PromptDataModule(harness.rows(*range(40, 52)), batch_size=4, seed=0, chat=False)
        trainer = BF16 | {"max_steps": 5, "deterministic": True, "enable_checkpointing": bool(callbacks)}
        options |= dict(rollout=TransformersRollout(compile=True), paths=Paths(compile_layers=True), max_staleness=3)
        options |= dict(sampling=Sampling(8, 200, stop_token_ids=[5, 6]), optimizer=partial(torch.optim.AdamW, lr=1e-3))
        return harness.weights_of(fit(model, data, callbacks, trainer, **options).module.model)

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # the Trainer sets it, and would leave it set
    try:
        whole = run(ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1))
        resumed = run(ckpt_path="saved/step=2.ckpt")
    finally:
        torch.use_deterministic_algorithms(False)
    in_flight = torch.load("saved/step=2.ckpt", weights_only=True)["lightning_grpo"]["in_flight"]
    assert any("paused" in entry for entry in in_flight.values())
    assert all(torch.equal(weight, resumed[name]) for name, weight in whole.items())


FSDP2 = {
    "class_path": "lightning.pytorch.strategies.ModelParallelStrategy",
    "init_args": {"data_parallel_size": 1, "tensor_parallel_size": 1},
}


@on_cuda
@pytest.mark.parametrize("strategy", ["auto", "ddp", FSDP2], ids=["alone", "ddp", "fsdp2"])
def test_the_command_with_its_defaults(strategy):
    """With a strategy, it is one rank of an NCCL group."""
    pytest.importorskip("jsonargparse")
    Path("my_rewards.py").write_text("def varied(completion):\n    return sum(map(ord, completion))\n")
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in harness.rows(*range(5, 17))))
    model = {"model": harness.save_tiny("base", "qwen3"), "rewards": ["my_rewards.varied"], "lora": {"r": 4}}
    job = {
        "model": model | {"sampling": {"max_new_tokens": 80}},
        "data": {"train": "rows.jsonl", "val_size": 4, "batch_size": 4},
        "trainer": {"devices": 1, "strategy": strategy},
    }
    Path("run.yaml").write_text(json.dumps(job))
    command = [sys.executable, "-m", "lightning_grpo", "fit", "--config=run.yaml"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    assert "layers fused" in done.stdout and "captured" in done.stdout, done.stdout
    assert "failed a check" not in done.stdout and "not captured" not in done.stdout, done.stdout
    assert list(Path("lightning_logs").rglob("*.safetensors"))
