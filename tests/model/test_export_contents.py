"""An export computes what the trained model did, whatever was changed on the way from its files."""

import json
from pathlib import Path

import harness
import pytest
import stored
import torch
from harness import Scripted, adapted, fit
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from tiny_models import tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

from lightning_grpo import GRPOModule, cli
from lightning_grpo.model.dtypes import Precision, settle_dtypes
from lightning_grpo.rollout.vllm import weights as for_vllm

LORA = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}
IDS = torch.arange(10, 40)[None]
ROPE = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}}
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
SECRET = "hf_not_a_real_token"


def assert_same(model, module):
    torch.testing.assert_close(model(IDS).logits, module.model(IDS).logits, atol=2e-4, rtol=0)


def assert_exports_match(module, expected):
    module.save_pretrained("adapter")
    module.save_pretrained("merged", merge=True)
    assert_same(AutoPeftModelForCausalLM.from_pretrained("adapter"), expected)
    assert_same(GRPOModule("adapter").model, expected)
    for folder in ("adapter", "merged"):
        assert_same(AutoModelForCausalLM.from_pretrained(folder), expected)


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "merged"])
def test_a_half_precision_export_keeps_what_transformers_holds_in_float32(tmp_path, lora):
    folder = harness.save_tiny(tmp_path / "base", "deepseek_v3")
    with stored.weights_in(folder) as weights:
        weights[BIAS] = 7 + torch.arange(4) / 1000
    module = harness.module_for(folder, lora=lora)
    module.save_pretrained("out", merge=True, dtype=torch.bfloat16)
    loaded = AutoModelForCausalLM.from_pretrained("out").state_dict()
    assert torch.equal(loaded[BIAS], weights[BIAS])
    assert loaded["lm_head.weight"].dtype == torch.bfloat16
    written = load_file("out/model.safetensors")
    assert all(written[name].dtype == loaded[name].dtype for name in written.keys() & loaded.keys())


def test_bf16_true_leaves_a_frozen_weight_that_needs_float32():
    model = adapted(tiny_model("ernie4_5_moe"), target_modules=["q_proj"])
    settle_dtypes(model, Precision.named("bf16-true"))
    assert {w.dtype for name, w in model.named_parameters() if "e_score_correction_bias" in name} == {torch.float32}
    assert model.get_input_embeddings().weight.dtype == torch.bfloat16


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "merged"])
@pytest.mark.parametrize(
    ("family", "count", "name"),
    [
        ("qwen3_5_text", "mtp_num_hidden_layers", "mtp.layers.0.mlp.up_proj.weight"),
        ("deepseek_v3", "num_mtp_layers", "model.layers.4.mlp.experts.0.up_proj.weight"),
    ],
)
def test_layers_for_speculative_decoding_go_along_or_are_no_longer_declared(tmp_path, family, count, name, lora):
    folder = harness.save_tiny(tmp_path / "base", family)
    stored.set_config(folder, **{count: 1})
    with stored.weights_in(folder) as weights:
        weights[name] = torch.randn(32, 64)
    module = harness.module_for(folder, lora=lora)
    module.save_pretrained("out", merge=True)
    assert torch.equal(load_file("out/model.safetensors")[name], weights[name])
    assert getattr(AutoConfig.from_pretrained("out"), count) == 1
    Path(folder).rename("moved")
    module.save_pretrained("out", merge=True)
    exported = AutoModelForCausalLM.from_pretrained("out")
    assert getattr(exported.config, count) == 0
    assert_same(exported, module)


@pytest.mark.parametrize("way", ["model_kwargs", "a config", "loaded"])
def test_a_changed_config_survives_every_export_and_a_checkpoint(tiny_folder, way):
    model, options = tiny_folder, ROPE | {"token": SECRET}
    if way == "a config":
        options = {"config": AutoConfig.from_pretrained(tiny_folder, **ROPE)}
    elif way == "loaded":
        model, options = AutoModelForCausalLM.from_pretrained(tiny_folder, token=SECRET, **ROPE), None
    run = fit(model, lora=LORA, model_kwargs=options, rollout=Scripted())
    assert run.module.model.config.rope_parameters["factor"] == 4
    run.trainer.save_checkpoint("a.ckpt")
    assert_exports_match(run.module, run.module)
    cli.run(["export", "--ckpt_path=a.ckpt", "--output_dir=command", f"--model_kwargs={{token: {SECRET}}}"])
    assert_same(AutoPeftModelForCausalLM.from_pretrained("command"), run.module)
    assert_same(GRPOModule.load_from_checkpoint("a.ckpt").model, run.module)
    assert not [path for path in Path().rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def test_a_start_that_changes_the_base_is_not_repeated_on_the_exports_own(tiny_folder):
    module = harness.module_for(tiny_folder, lora=LORA | {"init_lora_weights": "pissa"}, model_kwargs=ROPE)
    assert_exports_match(module, module)


def test_edited_frozen_weights_go_into_the_export_and_a_checkpoint_asks_for_them(tiny_folder):
    model = adapted(AutoModelForCausalLM.from_pretrained(tiny_folder), target_modules=["up_proj"]).merge_and_unload()
    run = fit(model, lora=LORA, rollout=Scripted())
    assert_exports_match(run.module, run.module)
    run.trainer.save_checkpoint("a.ckpt")
    with pytest.raises(ValueError, match="trained on frozen weights that differ"):
        GRPOModule.load_from_checkpoint("a.ckpt")
    assert_same(GRPOModule.load_from_checkpoint("a.ckpt", model="adapter/base_model").model, run.module)


def test_an_adapter_on_the_files_own_model_stays_small_and_names_its_revision(tiny_folder):
    model = AutoModelForCausalLM.from_pretrained(tiny_folder, dtype=torch.bfloat16, use_cache=False, pad_token_id=7)
    harness.module_for(model, lora=LORA).save_pretrained("loaded")
    harness.module_for(tiny_folder, lora=LORA, model_kwargs={"revision": "v2"}).save_pretrained("named")
    assert not list(Path().glob("*/base_model"))
    assert json.loads(Path("named/adapter_config.json").read_text())["revision"] == "v2"


def test_a_changed_generation_config_survives_even_with_a_setting_that_has_no_effect(tiny_folder):
    model = AutoModelForCausalLM.from_pretrained(tiny_folder)
    model.generation_config.eos_token_id = [2, 9]
    model.generation_config.temperature = 0.6
    fit(model, lora=LORA, rollout=Scripted()).trainer.save_checkpoint("a.ckpt")
    for merge in (False, True):
        GRPOModule.load_from_checkpoint("a.ckpt").save_pretrained("out", merge=merge)
        found = GRPOModule("out").model.generation_config
        assert (found.eos_token_id, found.temperature) == ([2, 9], 0.6)


@pytest.mark.parametrize("change", ["none", "a weight", "the config", "the vocabulary"])
def test_vllm_reads_the_files_only_if_they_hold_the_model(tiny_folder, change):
    model = AutoModelForCausalLM.from_pretrained(tiny_folder, **ROPE if change == "the config" else {})
    if change == "a weight":
        model.model.layers[0].self_attn.k_proj.weight.data[5, 6] += 0.5
    if change == "the vocabulary":
        model.resize_token_embeddings(170, mean_resizing=False)
    expected = model(IDS).logits
    model = adapted(model)
    assert for_vllm.engine_can_read_files(model, {}) == (change == "none")
    for_vllm.write_base_model(model, harness.tokenizer(), Path("own"))
    parts = {name: value for path in Path("own").glob("*.safetensors") for name, value in load_file(path).items()}
    engine = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("own"))
    engine.load_state_dict(parts)
    torch.testing.assert_close(engine(IDS).logits, expected)
