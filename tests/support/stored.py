"""Tiny models in the forms in which real ones are published."""

import json
from contextlib import contextmanager
from pathlib import Path

import harness
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


@contextmanager
def weights_in(folder):
    """The tensors in a model's file, which is written again with the changes made to them."""
    path = Path(folder, "model.safetensors")
    weights = {name: value.clone() for name, value in load_file(path).items()}
    yield weights
    save_file(weights, path, {"format": "pt"})


def set_config(folder, **fields):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def in_fp8(folder):
    """A Llama's folder in FP8, and the float32 model that it stands for."""
    folder = harness.save_tiny(folder)
    plain = AutoModelForCausalLM.from_pretrained(folder)
    with weights_in(folder) as weights:
        for name in [name for name in weights if name.endswith("_proj.weight")]:
            rows, columns = weights[name].shape
            weights[name] = (weights[name] * 256).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = torch.full((rows // 16, columns // 16), 1 / 256)
            plain.get_parameter(name).data = weights[name].float() / 256
    set_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    return folder, plain


def in_mxfp4(folder):
    """A gpt-oss's folder with its experts in MXFP4, and the float32 model that it stands for."""
    folder = harness.save_tiny(folder, "gpt_oss")
    plain = AutoModelForCausalLM.from_pretrained(folder)
    generator = torch.Generator().manual_seed(0)
    with weights_in(folder) as weights:
        for name in [name for name in weights if ".experts." in name and name.endswith("_proj")]:
            experts, inputs, outputs = weights.pop(name).shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
            weights[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
            weights[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 5, dtype=torch.uint8)
            plain.get_parameter(name).data = FP4_VALUES[codes].flatten(2).transpose(1, 2).contiguous() / 32
    set_config(folder, quantization_config={"quant_method": "mxfp4"})
    return folder, plain
