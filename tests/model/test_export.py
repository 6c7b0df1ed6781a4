import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import harness
import pytest
import torch
from harness import fit
from pictures import picture_rows
from safetensors.torch import load_file
from tiny_models import tiny_model
from tiny_vlms import tiny_vlm, word_tokenizer
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText, AutoProcessor

from lightning_grpo import GRPOModule, cli
from lightning_grpo.callbacks import ExportModel

LORA = {"r": 4, "target_modules": "all-linear"}
IDS = [[5, 60, 7, 80, 9]]
READER = f"""
import json, os, sys, peft, torch, transformers
found = {{}}
for folder in sys.argv[1:]:
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template
    is_adapter = os.path.exists(folder + "/adapter_config.json")
    model = (peft.AutoPeftModelForCausalLM if is_adapter else transformers.AutoModelForCausalLM).from_pretrained(folder)
    found[folder] = model(torch.tensor({IDS})).logits.log_softmax(-1).tolist()
assert "lightning_grpo" not in sys.modules
print(json.dumps(found))
"""


@pytest.mark.slow
def test_exports_open_without_this_package_and_leave_the_model_alone(tmp_path):
    base = harness.save_tiny(tmp_path / "base", tie_word_embeddings=True)
    variants = {
        "full": {},
        "lora": dict(lora=LORA),
        "tied-head-saved": dict(lora=LORA | {"modules_to_save": ["lm_head"]}),
        "tied-head-adapted": dict(lora={"r": 4, "target_modules": ["q_proj", "lm_head"]}),
    }
    expected = {}
    for name, options in variants.items():
        callback = ExportModel(f"{name}/callback", every_n_steps=2)
        options |= dict(optimizer=partial(torch.optim.Adam, lr=0.01), trainer={"max_steps": 2})
        run = fit(base, callbacks=[callback], **options)
        before = {key: value.clone() for key, value in run.module.model.state_dict().items()}
        run.module.save_pretrained(f"{name}/merged", merge=True)
        run.trainer.save_checkpoint(f"{name}.ckpt")
        cli.run(["export", "--ckpt_path", f"{name}.ckpt", "--output_dir", f"{name}/command", "--merge"])
        torch.testing.assert_close(run.module.model.state_dict(), before, rtol=0, atol=0)
        logprobs = run.module.model(torch.tensor(IDS)).logits.log_softmax(-1)
        expected |= {f"{name}/{way}": logprobs for way in ("callback", "callback/step-2", "merged", "command")}
    reader = subprocess.run([sys.executable, "-c", READER, *expected], capture_output=True, text=True)
    assert reader.returncode == 0, reader.stderr
    found = {folder: torch.tensor(values) for folder, values in json.loads(reader.stdout.splitlines()[-1]).items()}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_merged_vision_language_model_comes_with_its_processor():
    model, processor, placeholder = tiny_vlm("llava")
    rows = picture_rows(placeholder)
    run = fit(model, rows, [ExportModel("out", merge=True)], processor=processor, lora=LORA)
    inputs = AutoProcessor.from_pretrained("out")(text=rows[1]["prompt"], images=rows[1]["images"], return_tensors="pt")
    exported = AutoModelForImageTextToText.from_pretrained("out")
    torch.testing.assert_close(exported(**inputs).logits, run.module.model(**inputs).logits, atol=1e-4, rtol=0)


@pytest.mark.skipif("exaone" not in CONFIG_MAPPING, reason="this transformers lacks it")
@pytest.mark.parametrize("lora", [None, LORA])
@pytest.mark.parametrize(("family", "named"), [("exaone", "ExaoneForCausalLM"), ("llama", "LlamaForCausalLM")])
def test_an_export_names_the_architecture_whose_weights_it_holds(family, named, lora):
    tiny_model(family).save_pretrained("base")
    word_tokenizer().save_pretrained("base")
    config = json.loads(Path("base/config.json").read_text())
    Path("base/config.json").write_text(json.dumps(config | {"architectures": [named]}))
    GRPOModule("base", lora=lora).save_pretrained("out", merge=True)
    assert json.loads(Path("out/config.json").read_text())["architectures"] == [named]
    assert load_file("out/model.safetensors").keys() == load_file("base/model.safetensors").keys()


def test_a_merged_qlora_model_is_dequantised(tiny_folder):
    four_bit = {"quantization_config": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}}
    run = fit(tiny_folder, callbacks=[ExportModel("out", merge=True)], lora=LORA, model_kwargs=four_bit)
    exported, ids = harness.module_for("out").model, torch.tensor(IDS)
    torch.testing.assert_close(exported(ids).logits, run.module.model.train()(ids).logits, atol=1e-3, rtol=0)


def test_an_exported_adapter_trains_on(tiny_folder):
    first = fit(tiny_folder, callbacks=[ExportModel("out")], lora=LORA)
    second = fit("out", loss={"beta": 0.1})
    torch.testing.assert_close(second.steps[0].weights, harness.weights_of(first.module.model))
    assert second.logged[0]["train/kl"] == 0


def test_a_folder_that_cannot_be_written_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="Cannot write to"):
        fit("never/loaded", callbacks=[ExportModel("file/out")])
