"""`teacher="self"` and `teacher_hint`, against plain forward passes of the first model."""

import copy
from dataclasses import replace

import dense
import harness
import launch
import pytest
import torch
from harness import adapted, fit
from lightning.pytorch.callbacks import ModelCheckpoint
from tiny_models import tiny_model

from lightning_grpo import DataError, GRPOLoss, GRPOModule, PromptDataModule
from lightning_grpo.data.hints import _with_hint
from lightning_grpo.records import Row

SOLUTIONS = ["w30 w31 w32", None, "w33"]
ROWS = [row | {"solution": solution} for row, solution in zip(harness.rows(), SOLUTIONS, strict=True)]
HINT_IDS = [[8, 30, 31, 32], [], [8, 33]]  # a row without a solution gets no hint
SELF = {"teacher": "self", "teacher_hint": "w8 {solution}"}


def error_of(run, step, teacher=None, tail=0, first=None, **settings):
    """`tail` is how many of the template's tokens follow the user's text."""
    teacher = teacher or dense.with_weights(run.plain, first or run.steps[0].weights)
    student = dense.with_weights(run.plain, run.steps[step].weights)
    lines = []
    for group in run.steps[step].groups:
        cut = len(group.prompt.ids) - tail
        hinted = group.prompt.ids[:cut] + HINT_IDS[group.prompt.row.columns["number"]] + group.prompt.ids[cut:]
        for line in harness.lines_of([group]):
            with torch.no_grad():
                line.advantage += (
                    dense.scores(teacher, replace(line, prompt=hinted))[0] - dense.scores(student, line)[0]
                )
            lines.append(line)
    every = [line for some in run.module.ranks.gather(lines) for line in some]
    return harness.error_of(run, step, lines=every, **settings)


def test_under_lora_the_first_adapter_grades_with_the_hint_and_is_the_only_copy():
    data = PromptDataModule(ROWS, ROWS, max_prompt_length=25)  # which the longest prompt passes only without its hint
    run = fit(adapted(tiny_model("llama")), data, trainer={"max_steps": 2}, loss=GRPOLoss(beta=0.2), **SELF)
    assert error_of(run, 1, tail=2, beta=0.2) < 1e-4
    extra = sum(map(torch.numel, run.module.parameters())) - sum(map(torch.numel, run.plain.parameters()))
    assert extra == sum(map(torch.numel, run.steps[0].weights.values()))
    assert run.trainer.callback_metrics["val/teacher_kl"].isfinite()


def test_the_teacher_stays_while_the_reference_follows_and_a_resume_keeps_it():
    loss = GRPOLoss(beta=1e-9, sync_ref_model=True, ref_model_sync_steps=1)
    saver = ModelCheckpoint("saved")
    began = fit(tiny_model("llama"), ROWS, [saver], {"enable_checkpointing": True}, loss=loss, **SELF)
    other = tiny_model("llama")
    other.load_state_dict(began.module.model.state_dict())
    run = fit(other, ROWS, trainer={"max_steps": 2}, ckpt_path=saver.best_model_path, loss=loss, **SELF)
    assert error_of(run, 0, first=began.steps[0].weights) < 1e-4


def test_another_model_can_read_the_hint():
    teacher = tiny_model("qwen3").eval()
    run = fit(tiny_model("llama"), ROWS, **SELF | {"teacher": copy.deepcopy(teacher)})
    assert error_of(run, 0, teacher) < 1e-4


def test_the_hint_follows_the_last_users_message_after_a_blank_line():
    chat = [{"role": role, "content": role} for role in ("user", "assistant", "user", "tool")]
    assert [one["content"] for one in _with_hint(Row("", chat), "h").prompt] == [
        "user",
        "assistant",
        "user\n\nh",
        "tool",
    ]
    assert _with_hint(Row("", "text"), "h").prompt == "text\n\nh"
    assert chat[2]["content"] == "user"


def test_a_wrong_hint_is_refused_before_training(tiny_folder):
    with pytest.raises(ValueError, match="needs a teacher"):
        GRPOModule(tiny_folder, teacher_hint="{solution}")
    with pytest.raises(ValueError, match="knows no more than the policy"):
        GRPOModule(tiny_folder, teacher="self")
    module = harness.module_for(tiny_folder, teacher="self", teacher_hint="{soluton}")
    with pytest.raises(DataError, match=r"'soluton', which .* lacks"):
        harness.trainer_for().fit(module, PromptDataModule(ROWS))
    assert module.policy is None
    late = [*ROWS * 30, {"prompt": "w10", "solution": harness.words(100)}]
    with pytest.raises(DataError, match=r"With teacher_hint added, .*row 90: the prompt is too long"):
        fit(tiny_model("llama", max_position_embeddings=64), PromptDataModule(late, shuffle=False), **SELF)


def on_ranks(strategy):
    data = PromptDataModule(ROWS, batch_size=2, shuffle=False, chat=False)
    models = tiny_model("llama"), adapted(tiny_model("llama"))
    runs = [fit(model, data, trainer=launch.spread(strategy) | {"max_steps": 2}, **SELF) for model in models]
    return [error_of(run, 1) for run in runs]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_gradient_on_two_ranks(strategy, tmp_path):
    assert max(launch.results(on_ranks, tmp_path, strategy)[0]) < 1e-4
