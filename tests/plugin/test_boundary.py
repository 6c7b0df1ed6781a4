"""A run that is stopped anywhere resumes to the weights of the run that was left alone."""

import os
import signal
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import harness
import launch
import lightning as L
import pytest
import torch
from harness import Scripted, adapted
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from tiny_models import tiny_model

from lightning_grpo import GRPOLoss, PromptDataModule, RewardError

HOOKS = [
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
    "on_validation_start",
    "on_validation_batch_start",
    "on_validation_batch_end",
    "on_validation_epoch_end",
    "on_validation_end",
    "on_train_epoch_end",
    "on_train_end",
]
VARIANTS = {
    "plain": ({}, {}),
    "accumulating": ({"accumulate_grad_batches": 2}, {}),
    "mini-batches": ({}, {"steps_per_generation": 2}),
    "lagged": ({"accumulate_grad_batches": 2}, {"max_staleness": 2}),
    "the default engine": ({}, {"rollout": None, "paths": None}),
    "the default engine, lagged": ({}, {"rollout": None, "paths": None, "max_staleness": 2}),
}
STEPS = 4


class Stop(L.Callback):
    """Calls `action` at the given one of the places that a run passes: every hook, reward call and forward pass."""

    def __init__(self, at=None, action=None):
        self.at, self.action, self.places = at, action, []
        for hook in HOOKS:
            setattr(self, hook, partial(self.passes, hook))

    def passes(self, name, *_, **__):
        self.places.append(name)
        if (name, self.places.count(name)) == self.at:
            self.action()

    def on_fit_start(self, trainer, module):
        self.trainer = trainer

    def reward(self, completions, completion_ids):
        self.passes("reward")
        return [harness.varied(None, ids) for ids in completion_ids]


def parts(variant, stop, callbacks=(), **more):
    options, arguments = VARIANTS[variant]
    model = adapted(tiny_model("llama", num_hidden_layers=1))
    model.get_input_embeddings().register_forward_hook(lambda *_: stop.passes("forward") if stop.places else None)
    module = harness.module_for(
        model,
        rewards=[stop.reward],
        loss=GRPOLoss(beta=0.1),
        optimizer=partial(torch.optim.AdamW, lr=0.01),
        scheduler=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.8),
        **{"rollout": Scripted(), "paths": {"layout": "padded", "head": "logits"}} | arguments,
    )
    options = {"max_steps": STEPS, "val_check_interval": 2, "enable_checkpointing": bool(callbacks), **options, **more}
    data = PromptDataModule(harness.rows(*range(3, 9)), harness.rows(2), batch_size=2, seed=5)
    return harness.trainer_for(callbacks=[stop, *callbacks], **options), module, data


@cache
def left_alone(variant):
    trainer, module, data = parts(variant, stop := Stop())
    trainer.fit(module, data)
    places = [(name, stop.places[: i + 1].count(name)) for i, name in enumerate(stop.places)]
    return harness.weights_of(module.model), places


def assert_resumes(variant, path):
    trainer, module, data = parts(variant, Stop())
    trainer.fit(module, data, ckpt_path=path)
    expected = left_alone(variant)[0]
    assert all(torch.equal(value, expected[name]) for name, value in harness.weights_of(module.model).items())


def fail():
    raise ZeroDivisionError("on purpose")


def stopped(variant, place, how, folder):
    """Returns the checkpoints that the stop wrote, and what it raised."""
    number = {"SIGTERM": signal.SIGTERM, "SIGINT": signal.SIGINT}.get(how)
    saver = ModelCheckpoint(folder, save_top_k=0, save_on_exception=how != "SIGTERM")
    trainer, module, data = parts(
        variant, Stop(place, partial(signal.raise_signal, number) if number else fail), [saver]
    )
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises((SystemExit, ZeroDivisionError, RewardError)) as raised:
            trainer.fit(module, data)
    finally:
        signal.signal(signal.SIGINT, handler)
    return list(Path(folder).glob("*.ckpt")), raised.value, trainer.global_step


@settings(max_examples=int(os.environ.get("EXAMPLES", "30")), suppress_health_check=list(HealthCheck))
@given(st.sampled_from(list(VARIANTS)), st.sampled_from(["exception", "SIGTERM", "SIGINT"]), st.data())
@pytest.mark.slow
def test_a_run_stopped_at_any_place_resumes_exactly(tmp_path_factory, variant, how, data):
    places = left_alone(variant)[1]
    name = data.draw(st.sampled_from(sorted({name for name, _ in places})))
    place = data.draw(st.sampled_from([place for place in places if place[0] == name]))
    paths, error, steps = stopped(variant, place, how, tmp_path_factory.mktemp("run"))
    if "A step had begun to move" in "".join(getattr(error, "__notes__", ())):
        assert (variant, how, paths) == ("mini-batches", "exception", [])
    elif paths:
        assert_resumes(variant, *paths)
    else:  # ModelCheckpoint sees nothing to save
        assert steps == 0 and how != "SIGTERM"
    assert how != "SIGTERM" or error.code == 143


@pytest.mark.parametrize(
    ("variant", "how"),
    [
        ("the default engine", "exception"),
        pytest.param("the default engine, lagged", "SIGTERM", marks=pytest.mark.slow),
    ],
)
def test_a_run_stopped_in_the_middle_of_decoding_resumes_exactly(variant, how):
    places = left_alone(variant)[1]
    second_batch = places.index(("on_train_batch_start", 2))
    fifth_token = [place for place in places[second_batch:] if place[0] == "forward"][5]
    assert places.index(fifth_token) < places.index(("on_before_backward", 2))
    (path,), _, steps = stopped(variant, fifth_token, how, how)
    assert steps == 1
    assert_resumes(variant, path)


def test_a_signal_waits_for_the_end_of_a_step_that_moves_the_weights():
    for how in ("SIGTERM", "SIGINT"):
        (path,), _, steps = stopped("mini-batches", ("on_before_backward", 4), how, how)
        assert steps == 2
        assert_resumes("mini-batches", path)


def test_an_exception_there_writes_nothing_and_names_the_earlier_checkpoint():
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_on_exception=True)
    trainer, module, data = parts("mini-batches", Stop(("on_before_backward", 4), fail), [saver])
    with pytest.raises(ZeroDivisionError, match=r"Resume from .*step=1.ckpt"):
        trainer.fit(module, data)
    with pytest.raises(RuntimeError, match=r"Resume from .*step=1.ckpt"):
        trainer.save_checkpoint("torn.ckpt")
    assert [path.name for path in Path().glob("*.ckpt")] == ["step=1.ckpt"]
    assert_resumes("mini-batches", "step=1.ckpt")


@pytest.mark.parametrize("place", [("on_train_batch_end", 1), ("on_train_batch_end", 4), ("reward", 2)])
def test_a_save_between_accumulated_batches_is_of_the_last_whole_step(place):
    stop = Stop(place, lambda: stop.trainer.save_checkpoint("a.ckpt"))
    trainer, module, data = parts("accumulating", stop)
    trainer.fit(module, data)
    assert_resumes("accumulating", "a.ckpt")


def test_slurms_signal_in_the_reference_pass_saves_the_policy(monkeypatch, tmp_path):
    Path("scontrol").write_text("#!/bin/sh\necho $@ > requeued\n")
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name, value in dict(JOB_ID=7, NTASKS=1, PROCID=0, LOCALID=0, NODEID=0).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    places = left_alone("plain")[1]
    place = places[places.index(("reward", 2)) + 1]
    stop = Stop(place, partial(signal.raise_signal, signal.SIGUSR1))
    trainer, module, data = parts("plain", stop, plugins=[SLURMEnvironment()])
    trainer.fit(module, data)
    assert place[0] == "forward" and Path("requeued").read_text() == "requeue 7\n"
    assert_resumes("plain", "hpc_ckpt_1.ckpt")


def on_a_rank(strategy, how, ckpt_path=None):
    def act():
        if stop.trainer.global_rank == 1:
            fail() if how == "exception" else signal.raise_signal(signal.SIGTERM)

    stop = Stop(how and ("reward", 3), act)
    saver = ModelCheckpoint("saved", "last", save_top_k=0, save_on_exception=how == "exception")
    trainer, module, data = parts("plain", stop, [saver], **launch.spread(strategy))
    try:
        trainer.fit(module, data, ckpt_path=ckpt_path)
    except (SystemExit, RewardError) as error:
        return type(error).__name__
    return harness.weights_of(module.model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "how", "error"), [("ddp", "exception", "RewardError"), ("fsdp", "SIGTERM", "SIGTERMException")]
)
def test_a_stop_on_one_of_two_ranks_saves_and_resumes_exactly(tmp_path, strategy, how, error):
    whole, _ = launch.results(on_a_rank, tmp_path, strategy, None)
    assert launch.results(on_a_rank, tmp_path, strategy, how) == [error] * 2
    resumed, _ = launch.results(on_a_rank, tmp_path, strategy, None, "saved/last.ckpt")
    assert all(torch.equal(value, resumed[name]) for name, value in whole.items())


@pytest.mark.slow
def test_the_command_saves_on_sigterm_and_its_code_is_not_zero(tiny_folder):
    Path("mine.py").write_text(
        "import os, signal, time\n"
        "def reward(completions, trainer_state):\n"
        "    if trainer_state.global_step == 2:\n"
        "        os.kill(os.getpid(), signal.SIGTERM)\n"
        "        time.sleep(999)\n"
        "    return list(range(len(completions)))\n"
    )
    flags = [*harness.shrink(tiny_folder), "--model.rewards=[mine.reward]", "--trainer.max_steps=9"]
    done = subprocess.run([sys.executable, "-m", "lightning_grpo", "fit", *flags], capture_output=True, timeout=300)
    assert done.returncode == 143, done.stderr.decode()
    assert torch.load(next(Path().rglob("last.ckpt")), weights_only=True)["global_step"] == 2


def test_a_second_fit_takes_the_next_rows():
    trainer, module, data = parts(
        "plain", Stop(), [seen := harness.Recorder()], max_steps=1, enable_checkpointing=False
    )
    trainer.fit(module, data)
    trainer.fit_loop.epoch_loop.max_steps = 2
    trainer.fit(module, data)
    harness.trainer_for(callbacks=[seen]).fit(module, data)
    assert sorted(group.prompt.row.columns["number"] for groups in seen.groups for group in groups) == list(range(6))
