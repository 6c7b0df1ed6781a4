"""Settings that change on a resume, or in the middle of a run."""

from dataclasses import replace
from functools import partial

import harness
import lightning as L
import pytest
import torch
from harness import Scripted, adapted, error_of, fit
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from tiny_models import tiny_model
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR, ExponentialLR, LambdaLR, ReduceLROnPlateau

from lightning_grpo import GRPOLoss, GRPOModule, PromptDataModule, Sampling
from lightning_grpo.cli import GRPOCommand


class Rates(L.Callback):
    def __init__(self):
        self.seen = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.seen.append(optimizer.param_groups[0]["lr"])


def rates(lr=0.01, scheduler=None, resume=False, kind=AdamW, callbacks=()):
    saver = [] if resume else [ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=3)]
    options = dict(optimizer=partial(kind, lr=lr), scheduler=scheduler, rollout=Scripted())
    trainer, path = {"max_steps": 6, "enable_checkpointing": not resume}, "step=3.ckpt" if resume else None
    model = adapted(tiny_model("llama", num_hidden_layers=1))
    fit(model, None, [*callbacks, seen := Rates(), *saver], trainer, path, **options)
    return seen.seen


HALVING, COSINE = partial(ExponentialLR, gamma=0.5), partial(CosineAnnealingLR, T_max=6)
PLATEAU = partial(ReduceLROnPlateau, patience=1, factor=0.5)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({}, {"lr": 0.5}, [0.5] * 3),
        ({"scheduler": HALVING}, {"lr": 0.8, "scheduler": HALVING}, [0.1, 0.05, 0.025]),
        ({"scheduler": COSINE}, {"scheduler": partial(LambdaLR, lr_lambda=lambda n: n)}, [0.03, 0.04, 0.05]),
        ({"scheduler": HALVING}, {}, [0.01] * 3),
        ({}, {"scheduler": HALVING}, [0.01 / 8, 0.01 / 16, 0.01 / 32]),
        (*({"scheduler": partial(LambdaLR, lr_lambda=f)} for f in (lambda n: 1, lambda n: 2)), [0.02] * 3),
    ],
)
def test_new_settings_hold_after_a_resume_and_are_announced(before, after, expected, caplog):
    rates(**before)
    assert rates(resume=True, **after) == pytest.approx(expected)
    assert "settings changed. The new ones hold" in caplog.text


@pytest.mark.parametrize("scheduler", [None, COSINE, PLATEAU, partial(LambdaLR, lr_lambda=lambda n: 1 / (1 + n))])
def test_unchanged_settings_go_on_as_the_straight_run(scheduler, caplog):
    whole = rates(scheduler=scheduler)
    assert rates(scheduler=scheduler, resume=True) == whole[3:] and (scheduler is None or whole[-1] < whole[0])
    assert "settings changed" not in caplog.text


def test_a_rate_that_a_callback_set_survives_a_resume():
    lower = LambdaCallback(on_train_start=lambda trainer, _: trainer.optimizers[0].param_groups[0].update(lr=0.002))
    rates(callbacks=[lower])
    assert rates(resume=True) == [0.002] * 3


def test_another_kind_of_optimizer_is_refused():
    rates(kind=SGD)
    with pytest.raises(ValueError, match="state of SGD, and this run's optimizer is AdamW"):
        rates(resume=True)


@pytest.mark.parametrize(
    "flag", ["--model.val_sampling={temperature: 0.6}", "--model.val_sampling.temperature=0.6", None]
)
def test_what_val_sampling_leaves_out_comes_from_sampling(flag):
    given = ["--model.model=a", "--data.train=a.jsonl", "--model.sampling={max_new_tokens: 9, stop: x}", flag]
    plain = partial(GRPOModule, "a", sampling={"max_new_tokens": 9, "stop": "x"}, val_sampling={"temperature": 0.6})
    module = GRPOCommand(given, run=False).model if flag else plain()
    assert module.val_sampling == Sampling(max_new_tokens=9, stop="x", temperature=0.6)


def changed(change, hook="on_train_batch_end", model="llama", **options):
    callback = LambdaCallback(**{hook: lambda trainer, module, *_, **__: change(module)})
    data = PromptDataModule(harness.rows(), batch_size=3, shuffle=False)
    return fit(tiny_model(model), data, [callback], {"max_steps": 2}, **options)


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_before_backward"])
def test_a_new_temperature_reaches_sampling_and_the_loss_in_the_same_step(hook):
    def cool(module):
        module.sampling = replace(module.sampling, temperature=0.5)

    run = changed(cool, hook)
    assert error_of(run, 0) < 1e-4 and error_of(run, 1, temperature=0.5) < 1e-4 < error_of(run, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda module: setattr(module.loss, "beta", 0.1), "loss.beta was 0 when the run began"),
        (lambda module: setattr(module, "loss", GRPOLoss(beta=0.1)), "loss.beta was 0 when the run began"),
        (lambda module: setattr(module.loss, "router_aux_loss_coef", 0.1), "router_aux_loss_coef was 0"),
        (lambda module: setattr(module, "sampling", Sampling(temperature=0)), "must be above 0"),
        (lambda module: setattr(module, "rollout", Scripted()), "module.rollout cannot be replaced"),
    ],
)
def test_a_change_that_cannot_take_effect_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        changed(change)


@pytest.mark.parametrize("setting", ["target_modules", "modules_to_save"])
def test_a_lora_target_that_matches_nothing_is_named(setting):
    with pytest.raises(ValueError, match=rf"lora.{setting} has 'v_prj'.* v_proj"):
        fit(tiny_model("llama"), lora={"target_modules": ["k_proj"], setting: ["q_proj", "v_prj"]})


def test_a_strict_load_refuses_the_wrong_keys():
    module = harness.module_for(adapted(tiny_model("llama")))
    module.loaded_policy()
    state = module.state_dict()
    module.load_state_dict(state)
    module.load_state_dict({"other": torch.ones(1)}, strict=False)
    for wrong, found in (
        (state | {"other": torch.ones(1)}, "Unexpected keys: .'other'"),
        ({}, "Missing keys: .'policy"),
    ):
        with pytest.raises(RuntimeError, match=found):
            module.load_state_dict(wrong, strict=True)


def logged_rates(trainer, ckpt_path=None, callbacks=(), **options):
    options |= dict(optimizer=None, learning_rate=0.01, rollout=harness.Scripted())
    data = harness.PromptDataModule(harness.rows(3, 4, 5), batch_size=1)
    run = harness.fit(harness.tiny_model("llama", num_hidden_layers=1), data, callbacks, trainer, ckpt_path, **options)
    return [step["train/learning_rate"] * 100 for step in run.logged]


COSINE = [0, 0.5, 1, (1 + 0.5**0.5) / 2, 0.5, (1 - 0.5**0.5) / 2]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1] * 6),
        ({"warmup_steps": 4}, [0, 0.25, 0.5, 0.75, 1, 1]),
        ({"lr_scheduler_type": "cosine", "warmup_steps": 2}, COSINE),
        ({"lr_scheduler_type": "linear", "warmup_steps": 0.3}, [0, 0.5, 1, 0.75, 0.5, 0.25]),
        (
            {"lr_scheduler_type": "cosine_with_min_lr", "warmup_steps": 2, "lr_scheduler_kwargs": {"min_lr_rate": 0.5}},
            [*COSINE[:2], *((1 + rate) / 2 for rate in COSINE[2:])],
        ),
    ],
)
def test_a_named_schedule_gives_the_rates_that_are_logged(options, expected):
    assert logged_rates({"max_steps": 6}, **options) == pytest.approx(expected, abs=1e-6)


def test_a_named_schedule_counts_epochs_and_resumes(caplog):
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=4, save_top_k=-1)
    trainer, options = {"max_steps": -1, "max_epochs": 2}, {"lr_scheduler_type": "cosine", "warmup_steps": 2}
    assert logged_rates(trainer | {"enable_checkpointing": True}, None, [saver], **options) == pytest.approx(
        COSINE, abs=1e-6
    )
    assert logged_rates(trainer, "saved/step=4.ckpt", **options) == pytest.approx(COSINE[4:], abs=1e-6)
    assert "settings changed" not in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr_scheduler_type": "cosin"}, "Choose one of: linear, cosine"),
        ({"warmup_steps": 2.5}, "warmup_steps=2.5"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "refuses its lr_scheduler_kwargs"),
        ({"warmup_steps": 2, "scheduler": lambda optimizer: None}, "either scheduler"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        harness.module_for("no/model", **options)
