import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import harness
import launch
import pytest
import torch
import yaml
from pictures import noise
from tiny_vlms import tiny_vlm

from lightning_grpo import EngineError, RewardError, cli
from lightning_grpo.errors import SettingError
from lightning_grpo.plugin import last_checkpoint

ROOT = Path(__file__).parents[1]
SMALLER = {
    "eight_gpus.yaml": ["--trainer.devices=2", "--trainer.strategy.data_parallel_size=2"],
    "slurm.yaml": ["--trainer.devices=1", "--ckpt_path=last"],
}


def run_example(name, *more):
    sys.argv = sys.argv[:1]
    command = cli.run(["fit", f"--config={ROOT / 'examples' / name}", *more])
    return command.trainer.global_step, float(command.trainer.callback_metrics["val/reward"])


@pytest.mark.parametrize(
    "name", sorted({path.name for path in (ROOT / "examples").glob("*.yaml")} - {"two_tasks.yaml"})
)
@pytest.mark.slow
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
    if name == "dates.yaml":
        words = [*harness.shrink(tiny_folder, date="w10"), f"--warm_start.train={ROOT / 'examples/dates/worked.csv'}"]
    if name == "code.yaml":
        words = harness.shrink(tiny_folder, test="assert f() == 1", canonical_solution="def f(): return 1")
    if name == "vllm_server.yaml":  # tests/vllm_engine runs it against a real server
        with pytest.raises(EngineError, match="does not answer"):
            address = f"--model.rollout.url=http://127.0.0.1:{launch.free_port()}"
            run_example(name, *words, address, "--model.rollout.retries=0")
    elif name in SMALLER:
        nodes = 2 if name == "slurm.yaml" else 1
        assert launch.results(run_example, tmp_path, name, *words, *SMALLER[name], nodes=nodes)[0][0] == 2
    else:
        assert run_example(name, *words)[0] == 2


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


def test_a_config_that_the_first_release_saved_runs_after_the_changelogs_step(config):
    saved = Path(__file__).parent / "checkpoint" / "format_1"
    shutil.copytree(saved / "model", "model")
    Path("job.py").write_text((saved / "job.py").read_text())
    Path("rows.jsonl").write_text("".join(f'{{"prompt": "w1{n} w20", "answer": "{n}"}}\n' for n in range(5)))
    Path("saved.yaml").write_text(re.sub(r" *parse_calls: .*\n", "", (saved / "config.yaml").read_text()))
    command = cli.run(["fit", "--config=saved.yaml"])
    assert command.trainer.global_step == 2 and command.model.sizes.gradient_checkpointing
    assert {"train/kl", "train/episode/turns", "val/rewards/regex_match"} <= command.trainer.callback_metrics.keys()


def test_the_printed_config_runs(config, capsys):
    with pytest.raises(SystemExit):
        cli.run(["fit", config, "--print_config"])
    Path("run.yaml").write_text(printed := capsys.readouterr().out)
    assert yaml.safe_load(printed)["trainer"]["log_every_n_steps"] == 1
    assert cli.run(["fit", config]).model.loss.epsilon_high == 0.28


def test_the_printed_config_holds_no_secret(config, capsys):
    server = ["--model.rollout=VLLMServerRollout", "--model.rollout.api_key=sk-second"]
    with pytest.raises(SystemExit):
        cli.run(["fit", config, "--model.model_kwargs={token: hf_first, revision: v2}", *server, "--print_config"])
    printed = capsys.readouterr().out
    assert "hf_first" not in printed and "sk-second" not in printed
    assert yaml.safe_load(printed)["model"]["model_kwargs"] == {"token": None, "revision": "v2"}


@pytest.mark.parametrize(
    ("mistake", "hint"),
    [
        ("model: {beta: 0.1}", "model.beta is not a setting. Did you mean model.loss.beta?"),
        ("max_completion_length: 9", "Did you mean model.sampling.max_new_tokens?"),
        ("model: {sampling: {max_completion_length: 9}}", "Did you mean model.sampling.max_new_tokens?"),
        ("model: {loss: {epsilon_hi: 0.3}}", "Did you mean model.loss.epsilon_high?"),
        ("trainer: {learning_rate: 0.1}", "Did you mean model.learning_rate?"),
        ("trainer: {callbacks: [{class_path: lightning_grpo.callbacks.ExportModle}]}", "callbacks.ExportModel?"),
        ("trainer: {callbacks: [{class_path: lightning_grpo.callbacks.ExportModel, init_args: {merg: 1}}]}", "merge?"),
        ("trainer: {callbacks: [{class_path: lightning_grpo.callbacks.ExportModel, merge: true}]}", "under init_args"),
        ("--data.batchsize=1", "Did you mean data.batch_size?"),
        ("model: {sampling: {temperature: hot}}", "Expected a float. Got value: hot"),
        ("model: {sampling: {temperature: -1}}", "temperature=-1.0 must be a finite number, at least 0"),
        ("model: {rewards: [my_rewards.corect]}", "corect"),
        ("model: {lora: {rank: 4}}", "rank"),
        ("model: {val_sampling: {temprature: 0}}", "temperature"),
        ("model: {loss: [1", "at line 1, column 15"),
        ("model:\n  seed: 1\n rewards: []", "at line 3"),
        ("model: {lr: 0.1}", "Did you mean model.learning_rate?"),
        ("trainer: {gradient_accumulation_steps: 4}", "data.batch_size is the prompts of a whole step"),
        ("--model.load_in_4bit=true", "{quantization_config: {load_in_4bit: true}}"),
        ("export: {merg: true}", "Did you mean export.merge?"),
        ("model: {learning_rate: -1e-4}", "learning_rate=-0.0001 must be"),
        ("model: {learning_rate: .nan}", "learning_rate=nan must be"),
    ],
)
def test_a_mistake_gets_a_few_lines_and_the_nearest_name(config, mistake, hint, capsys):
    Path("more.yaml").write_text(mistake)
    with pytest.raises((SystemExit, SettingError)) as stop:
        cli.run(["fit", config, mistake if mistake.startswith("--") else "--config=more.yaml"])
    shown = capsys.readouterr().err if stop.type is SystemExit else str(stop.value)
    assert hint in shown and len(shown.splitlines()) <= 9


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"model: {loss: [1", "at line 1"),
        ("model: {seed: 1}".encode("utf-16"), "not utf-8"),
        ("# café".encode("cp1252"), "not utf-8"),
    ],
)
def test_a_config_that_cannot_be_read_is_named(config, content, cause, capsys):
    Path("more.yaml").write_bytes(content)
    with pytest.raises(SystemExit):
        cli.run(["fit", config, "--config=more.yaml"])
    shown = capsys.readouterr().err
    assert shown.startswith("Error in more.yaml: ") and cause in shown


def test_a_data_error_is_one_line_without_a_traceback(config, monkeypatch):
    monkeypatch.setattr(cli, "silence", lambda: None)
    sys.argv += ["fit", config, "--data.prompt_column=question"]
    with pytest.raises(SystemExit, match=r"Error: rows.csv has no column 'question'"):
        cli.main()


@pytest.mark.slow
def test_a_run_that_fails_is_saved_and_last_finds_it_for_fit_and_validate(config, monkeypatch, capsys):
    def run(verb, *more):
        return cli.run([verb, config, "--trainer.max_steps=4", "--ckpt_path=last", *more])

    monkeypatch.setattr(last_checkpoint, "WORK_FOR_A_SAVE", 10**6)
    whole = harness.weights_of(run("fit", "--trainer.default_root_dir=whole").model.model)
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith(("step", "held out"))]
    assert [line.split(" | ")[0] for line in lines[:3]] == ["held out at step 0", "step 1/4", "held out at step 1"]
    Path("flaky.py").write_text(
        "def correct(completion, trainer_state):\n"
        "    return sum(map(ord, completion)) + 0 / (trainer_state.global_step - 3)\n"
    )
    with pytest.raises(RewardError):
        run("fit", "--model.rewards=[flaky.correct]", "--trainer.limit_val_batches=0")
    validated = run("validate")
    written = json.loads(Path(validated.trainer.log_dir, "validation-step-3.json").read_text())
    text = "".join(entry["completion"] for entry in written["completions"])
    assert written["metrics"]["val/reward"] == sum(map(ord, text)) / 8
    resumed = harness.weights_of(run("fit").model.model)
    assert all(weight.equal(resumed[name]) for name, weight in whole.items())
    assert re.findall(r"^step (\d)", capsys.readouterr().out, re.MULTILINE) == ["1", "2", "3", "4"]


@pytest.mark.slow
def test_a_finished_run_can_be_extended_from_last(config):
    def weights(*more):
        words = ["--data.batch_size=1", "--trainer.limit_val_batches=0", "--ckpt_path=last", *more]
        return harness.weights_of(cli.run(["fit", config, *words]).model.model)

    whole = weights("--trainer.max_steps=6", "--trainer.default_root_dir=whole")
    extended = [weights(f"--trainer.max_steps={steps}") for steps in (1, 4, 4, 6)][-1]
    assert all(weight.equal(extended[name]) for name, weight in whole.items())


FAILS_ONCE = """
import os

def correct(completion, trainer_state, held_out):
    if os.path.exists(flag := f"fail-{'val' if held_out else 'train'}-{trainer_state.global_step}"):
        os.remove(flag)
        raise OSError
    return len(completion) + 99 * (trainer_state.global_step == 2)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "failures"),
    [("max_epochs", ["train-2", "train-3"]), ("max_epochs", ["val-2", "val-4"]), ("max_steps", ["val-2", "val-4"])],
)
def test_after_any_failures_the_same_command_ends_as_an_unbroken_run(config, limit, failures, monkeypatch):
    def run(root):
        exports = [
            {"class_path": "ExportModel", "init_args": {"dirpath": f"{root}/{m}", "monitor": m}}
            for m in ("val/reward", None)
        ]
        words = [f"--trainer.callbacks={json.dumps(exports)}", f"--trainer.default_root_dir={root}", "--ckpt_path=last"]
        length = (
            ["--trainer.max_steps=4"] if limit == "max_steps" else ["--trainer.max_steps=-1", "--trainer.max_epochs=2"]
        )
        data = ["--data.batch_size=1", "--data.train=a.csv", "--data.val=b.csv", "--model.rewards=[once.correct]"]
        assert cli.run(["fit", config, *words, *length, *data]).trainer.global_step == 4
        return [Path(root, name, "adapter_model.safetensors").read_bytes() for name in ("val/reward", "None")]

    monkeypatch.delitem(sys.modules, "once", raising=False)
    Path("once.py").write_text(FAILS_ONCE)
    Path("a.csv").write_text("prompt,held_out\nw5 w6,\nw7,\n")
    Path("b.csv").write_text("prompt,held_out\nw8,yes\n")
    for failure in failures:
        Path(f"fail-{failure}").touch()
        with pytest.raises(RewardError):
            run("broken")
    assert run("broken") == run("whole") and json.loads(Path("broken/val/reward/best.json").read_text())["step"] == 2


def test_a_run_that_stopped_in_mid_epoch_finishes_that_epoch(config):
    words = [
        "fit",
        config,
        "--data.batch_size=1",
        "--trainer.limit_val_batches=0",
        "--trainer.max_epochs=1",
        "--ckpt_path=last",
    ]
    assert [cli.run([*words, f"--trainer.max_steps={most}"]).trainer.global_step for most in (1, -1)] == [1, 2]


@pytest.mark.slow
def test_last_leaves_a_run_of_another_name_alone(config):
    def resumed_from(version, steps):
        logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "logs", "version": version}}
        words = [f"--trainer.logger={json.dumps(logger)}", f"--trainer.max_steps={steps}", "--ckpt_path=last"]
        return cli.run(["fit", config, *words]).trainer.ckpt_path

    assert [bool(resumed_from(*run)) for run in (("a", 1), ("b", 2), ("a", 2))] == [False, False, True]


PEAKS_AT_STEP_2 = """
import os, signal

def correct(completion_ids, completion, trainer_state):
    if trainer_state.global_step == 5 and os.path.exists("kill"):
        os.remove("kill")
        os.kill(os.getpid(), signal.SIGKILL)
    return sum(completion_ids) % 7 / 7 + 9 * (trainer_state.global_step == 2)
"""


@pytest.mark.slow
def test_one_yaml_mixes_sources_warms_up_survives_a_kill_and_exports_its_best_step(tiny_folder):
    shutil.copytree(ROOT / "examples" / "two_tasks", "examples/two_tasks")
    Path("peaks.py").write_text(PEAKS_AT_STEP_2)
    settings = yaml.safe_load((ROOT / "examples" / "two_tasks.yaml").read_text())
    settings["model"]["model"], settings["model"]["rewards"][0] = tiny_folder, "peaks.correct"
    settings["trainer"] |= {"max_steps": 8, "val_check_interval": 2, "accelerator": "cpu"}
    settings["trainer"]["callbacks"][1]["init_args"]["every_n_steps"] = 2
    Path("run.yaml").write_text(yaml.safe_dump(settings))

    def command(*more):
        words = [sys.executable, "-m", "lightning_grpo", "fit", "--config=run.yaml", *more]
        return subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)

    whole = command("--trainer.default_root_dir=whole")
    Path("kill").touch()
    killed, again = command(), command()
    assert (whole.returncode, killed.returncode, again.returncode) == (0, -9, 0), again.stdout
    assert "Going on from" in again.stdout and "step 1/8" not in again.stdout
    assert re.search(r"held out at step 0 \| reward .* \| products .* \| sums ", killed.stdout)
    assert not re.search("\x1b|\r|Epoch|TPU|Tip|Loading weights|LeafSpec|Seed set", whole.stdout + again.stdout)
    folder = Path(re.search(r"The best model, of step 2 with val/reward .* is in (.*)\.", again.stdout)[1])
    for ours, expected in ((folder, "step-2"), (folder / "step-8", "step-8")):
        expected = Path("whole/lightning_logs/version_0/export", expected, "adapter_model.safetensors")
        assert (ours / "adapter_model.safetensors").read_bytes() == expected.read_bytes()
    page = Path("runs/two_tasks/lightning_logs/version_0/report.html").read_text()
    assert all(text in page for text in ("From step 0", "Reward on sums", "Score of length_penalty", "Seconds by"))


def test_a_yaml_names_an_environments_class(config):
    assert (
        cli.GRPOCommand(
            [config, "--model.episodes={environment: harness.Counter}"], run=False
        ).model.episodes.environment
        is harness.Counter
    )


WITHOUT_TENSORBOARD = """
from lightning.pytorch.trainer.connectors.logger_connector import logger_connector
from lightning_grpo import cli

logger_connector._TENSORBOARD_AVAILABLE = logger_connector._TENSORBOARDX_AVAILABLE = False
cli.main()
"""


@pytest.mark.slow
def test_without_tensorboard_the_values_go_to_a_csv_file_and_nothing_warns_of_it(config):
    words = [sys.executable, "-c", WITHOUT_TENSORBOARD, "fit", config, "--trainer.max_steps=1"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "tensorboardX" not in done.stderr
    assert "train/reward" in Path("lightning_logs/version_0/metrics.csv").read_text()
