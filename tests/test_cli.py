import shutil
import sys
from pathlib import Path

import harness
import launch
import pytest
import torch
import yaml
from pictures import noise
from tiny_vlms import tiny_vlm

from lightning_grpo import EngineError, cli

ROOT = Path(__file__).parents[1]
SMALLER = {
    "eight_gpus.yaml": ["--trainer.devices=2", "--trainer.strategy.data_parallel_size=2"],
    "slurm.yaml": ["--trainer.devices=1", "--ckpt_path=last"],
}


def run_example(name, *more):
    sys.argv = sys.argv[:1]
    command = cli.run(["fit", f"--config={ROOT / 'examples' / name}", *more])
    return command.trainer.global_step, float(command.trainer.callback_metrics["val/reward"])


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "examples").glob("*.yaml")))
def test_every_example_yaml_runs_with_a_tiny_model(name, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    words = harness.shrink(tiny_folder)
    if name == "vlm.yaml":
        model, processor, placeholder = tiny_vlm("qwen3_vl")
        processor.chat_template = harness.CHAT_TEMPLATE.replace("IMAGE", placeholder)
        model.save_pretrained("vlm")
        processor.save_pretrained("vlm")
        noise((24, 24)).save("a.png")
        words = harness.shrink("vlm", image="a.png")
    if name == "vllm_server.yaml":  # tests/vllm_engine runs it against a real server
        with pytest.raises(EngineError, match="does not answer"):
            address = f"--model.rollout.url=http://127.0.0.1:{launch.free_port()}"
            run_example(name, *words, address, "--model.rollout.retries=0")
    elif name in SMALLER:
        nodes = 2 if name == "slurm.yaml" else 1
        assert launch.results(run_example, tmp_path, name, *words, *SMALLER[name], nodes=nodes)[0][0] == 2
    else:
        assert run_example(name, *words)[0] == 2


@pytest.fixture
def config(tiny_folder, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["lightning-grpo"])
    monkeypatch.delitem(sys.modules, "my_rewards", raising=False)
    Path("my_rewards.py").write_text("def correct(completion):\n    return len(completion)\n")
    Path("rows.csv").write_text("prompt\nw5 w6\nw7\n")
    Path("run.yaml").write_text(f"""
model:
  model: {tiny_folder}
  rewards: [my_rewards.correct]
  lora: {{r: 4, target_modules: all-linear}}
  loss: {{loss_type: dapo, epsilon_high: 0.28}}
  sampling: {{num_generations: 4, max_new_tokens: 5}}
  optimizer: {{class_path: torch.optim.Adam, init_args: {{lr: 0.05}}}}
  scheduler: {{class_path: torch.optim.lr_scheduler.ExponentialLR, init_args: {{gamma: 0.5}}}}
data: {{train: rows.csv, val: rows.csv, batch_size: 16}}
trainer: {{max_steps: 2, accelerator: cpu}}
seed_everything: 0
""")
    return "--config=run.yaml"


def test_fit_resume_and_validate(config):
    base = cli.run(["validate", config]).trainer.callback_metrics["val/reward"]
    trainer = cli.run(["fit", config]).trainer
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.0125
    checkpoint = f"--ckpt_path={trainer.checkpoint_callback.best_model_path}"
    assert (
        cli.run(["validate", config, checkpoint]).trainer.callback_metrics["val/reward"]
        == trainer.callback_metrics["val/reward"]
        != base
    )
    resumed = cli.run(["fit", config, checkpoint, "--trainer.max_steps=3", "--model.sampling.num_generations=3"])
    assert resumed.trainer.global_step == 3 and len(resumed.model.groups[0].completions) == 3
    assert torch.load(resumed.trainer.checkpoint_callback.best_model_path, weights_only=True)["global_step"] == 3


def test_a_config_that_the_first_release_saved_runs_unchanged(config):
    saved = Path(__file__).parent / "training" / "format_1"
    shutil.copytree(saved / "model", "model")
    Path("job.py").write_text((saved / "job.py").read_text())
    Path("rows.jsonl").write_text("".join(f'{{"prompt": "w1{n} w20", "answer": "{n}"}}\n' for n in range(5)))
    command = cli.run(["fit", f"--config={saved / 'config.yaml'}"])
    assert command.trainer.global_step == 2 and command.model.sizes.gradient_checkpointing
    assert {"train/kl", "train/episode/turns", "val/rewards/regex_match"} <= command.trainer.callback_metrics.keys()


def test_the_printed_config_runs(config, capsys):
    with pytest.raises(SystemExit):
        cli.run(["fit", config, "--print_config"])
    Path("run.yaml").write_text(printed := capsys.readouterr().out)
    assert yaml.safe_load(printed)["trainer"]["log_every_n_steps"] == 1
    assert cli.run(["fit", config]).model.loss.epsilon_high == 0.28


@pytest.mark.parametrize("setting", ["model.loss.epsilon_hi", "model.sampling.top_q", "data.batchsize"])
def test_an_unknown_setting_is_named(config, setting, capsys):
    with pytest.raises(SystemExit):
        cli.run(["fit", config, f"--{setting}_x=1"])
    assert setting.rpartition(".")[2] in capsys.readouterr().err


def test_a_data_error_is_one_line_without_a_traceback(config):
    sys.argv += ["fit", config, "--data.prompt_column=question"]
    with pytest.raises(SystemExit, match=r"Error: rows.csv has no column 'question'"):
        cli.main()
