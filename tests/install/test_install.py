"""The command, installed outside the checkout. Dependencies come from the environment that runs the test."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_command_trains_a_step(source, tiny_folder, tmp_path):
    def run(*words):
        done = subprocess.run(words, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    venv.create("env", with_pip=True)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    run(
        "env/bin/pip",
        "install",
        "--no-deps",
        next(Path("dist").glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}",
    )
    # A folder named in a .pth file has its own .pth files ignored, so the checkout's editable install stays out.
    packages = next(Path("env").glob("lib/*/site-packages"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert str(tmp_path) in run(
        "env/bin/python", "-c", "import importlib.util as u; print(u.find_spec('lightning_grpo'))"
    )
    assert (packages / "lightning_grpo" / "py.typed").exists() and not (packages / "callbacks").exists()

    Path("my_rewards.py").write_text("def length(completion):\n    return len(completion)\n")
    Path("rows.csv").write_text("prompt\nw5 w6\n")
    settings = "--model.rewards=[my_rewards.length] --model.sampling.max_new_tokens=4 --data.train=rows.csv"
    settings += " --trainer.max_steps=1 --trainer.callbacks=[lightning_grpo.callbacks.CompletionLogger]"
    run("env/bin/lightning-grpo", "fit", f"--model.model={tiny_folder}", *settings.split())
    assert list(Path().rglob("*step=1.ckpt")) and list(Path("lightning_logs").rglob("report.html"))
