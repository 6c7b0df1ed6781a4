"""Checkpoints that are published in a quantised format."""

import json
from pathlib import Path

import harness
import pytest
import stored
import torch
from harness import Scripted, adapted, error_of, fit
from transformers import AutoModelForCausalLM, Mxfp4Config
from transformers.quantizers import AutoHfQuantizer

from lightning_grpo import GRPOModule

IDS = torch.tensor([[5, 60, 7, 80, 9]])
LORA = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}


@pytest.mark.parametrize(
    ("save", "lora", "model_kwargs"),
    [
        (stored.in_mxfp4, LORA, None),
        (stored.in_mxfp4, None, {"quantization_config": {"dequantize": True}}),
        (stored.in_fp8, LORA, {"quantization_config": {"dequantize": True}}),
        (stored.in_fp8, None, None),
    ],
)
def test_it_is_dequantised_trains_and_exports(tmp_path, save, lora, model_kwargs):
    folder, plain = save(tmp_path / "base")
    run = fit(folder, lora=lora, model_kwargs=model_kwargs, rollout=Scripted())
    run.plain = adapted(plain) if lora else plain
    assert error_of(run) < 1e-4
    run.trainer.save_checkpoint("a.ckpt")
    GRPOModule.load_from_checkpoint("a.ckpt").save_pretrained("out", merge=True)
    assert "quantization_config" not in json.loads(Path("out/config.json").read_text())
    exported = AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(exported(IDS).logits, run.module.model(IDS).logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("declared", "given", "message"),
    [
        ({"quant_method": "mxfp4"}, {"dequantize": False}, "through mxfp4 weights.* load it with dequantize=True"),
        ({"quant_method": "mxfp4"}, {"load_in_4bit": True}, "in mxfp4 already"),
        ({"quant_method": "fbgemm_fp8"}, None, "through fbgemm_fp8 weights.* Use the unquantised checkpoint"),
        ({"quant_method": "fbgemm_fp8"}, {"dequantize": True}, "cannot dequantise fbgemm_fp8"),
    ],
)
def test_what_cannot_train_is_refused_before_the_weights_are_read(tmp_path, declared, given, message):
    folder = harness.save_tiny(tmp_path / "base")
    Path(folder, "model.safetensors").unlink()
    stored.set_config(folder, quantization_config=declared)
    with pytest.raises(ValueError, match=message):
        fit(folder, lora=LORA, model_kwargs={"quantization_config": given})


def test_a_loaded_model_that_cannot_train_is_refused(tiny_folder):
    model = AutoModelForCausalLM.from_pretrained(tiny_folder)
    model.hf_quantizer = AutoHfQuantizer.from_config(Mxfp4Config())  # only a GPU would load it so
    with pytest.raises(ValueError, match="No gradient passes through mxfp4"):
        fit(model, lora=LORA)
