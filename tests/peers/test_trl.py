"""Our gradient beside that of TRL's GRPOTrainer, on the same model, completions and rewards."""

import inspect
from functools import partial
from pathlib import Path

import datasets
import dense
import harness
import pytest
import torch
import transformers
from tiny_models import tiny_model
from trl import GRPOConfig, GRPOTrainer

from lightning_grpo import GRPOLoss, Sampling

LOSS_TYPES = ["grpo", "bnpo", "dapo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"]
ROWS, RATE, TEMPERATURE = harness.rows(9, 9, 9), 0.02, 0.7


def first(completion_ids, **_):
    return [harness.varied("", ids) for ids in completion_ids]


def second(completion_ids, **_):
    return [None if len(ids) == 7 else float(len(ids)) for ids in completion_ids]


class Finished(harness.Scripted):
    """TRL knows a finished completion by its last token."""

    def generate(self, requests, sampling):
        groups = super().generate(requests, sampling)
        for completion in (completion for group in groups for completion in group if not completion.truncated):
            completion.ids[-1] = 2
        return groups


def both(folder, rows_a_pass=12, rewards=(first,), **settings):
    """The gradients of two updates on one rollout: on policy, then off."""
    rate = RATE / 8 if settings.get("loss_type") == "luspo" else RATE
    options = dict(
        num_iterations=2, optimizer=partial(torch.optim.SGD, lr=rate), micro_batch_tokens=50, rewards=rewards
    )
    sampling = Sampling(4, 12, temperature=TEMPERATURE)
    ours = harness.fit(folder, ROWS, rollout=Finished(), loss=GRPOLoss(**settings), sampling=sampling, **options)
    groups = {group.prompt.row.prompt: group for group in ours.groups[0]}

    def replay(prompts, trainer):
        ids = [groups[prompt].completions[i % 4].ids for i, prompt in enumerate(prompts)]
        return {
            "prompt_ids": [groups[prompt].prompt.ids for prompt in prompts],
            "completion_ids": ids,
            "logprobs": None,
        }

    theirs = []

    class Record(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            theirs.append({name: weight.grad.clone() for name, weight in model.named_parameters()})

    config = GRPOConfig(
        "out", use_cpu=True, bf16=False, report_to="none", save_strategy="no", disable_tqdm=True, max_steps=2,
        optim="sgd", learning_rate=rate, lr_scheduler_type="constant", max_grad_norm=0, num_iterations=2,
        num_generations=4, max_completion_length=12, temperature=TEMPERATURE, gradient_checkpointing=False,
        per_device_train_batch_size=rows_a_pass, gradient_accumulation_steps=12 // rows_a_pass,
        model_init_kwargs={"dtype": "float32"}, **settings,
    )  # fmt: skip
    dataset = datasets.Dataset.from_list(ROWS)
    GRPOTrainer(folder, list(rewards), config, dataset, callbacks=[Record()], rollout_func=replay).train()
    errors = [dense.relative_error(step.gradient, other) for step, other in zip(ours.steps, theirs, strict=True)]
    print(f"errors {errors[0]:.1e} {errors[1]:.1e}")
    ours.plain = tiny_model("llama")
    return errors, ours


@pytest.mark.parametrize("beta", [0.0, 0.2])
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_each_loss_type_on_and_off_policy(tiny_folder, loss_type, beta):
    errors, run = both(tiny_folder, loss_type=loss_type, beta=beta, epsilon_high=1.1 if loss_type == "cispo" else 0.28)
    assert max(errors) < 1e-4 and run.logged[0]["train/clip_ratio"] > 0


@pytest.mark.parametrize(
    "settings",
    [
        dict(importance_sampling_level="sequence", loss_type="grpo", epsilon=0.01),
        dict(delta=1.05),
        dict(beta=0.2, use_bias_correction_kl=False),
        dict(scale_rewards="batch"),
        dict(scale_rewards="none"),
        dict(mask_truncated_completions=True),
        dict(entropy_coef=0.2, top_entropy_quantile=0.4),
        dict(off_policy_mask_threshold=0.02),
        dict(rewards=(first, second)),
        dict(rewards=(second,)),
        dict(rewards=(first, second), multi_objective_aggregation="normalize_then_sum"),
        dict(rows_a_pass=4),
    ],
    ids=lambda settings: " ".join(settings),
)
def test_other_settings(tiny_folder, settings):
    assert max(both(tiny_folder, **settings)[0]) < 1e-4


@pytest.mark.parametrize(
    "settings", [dict(loss_type="bnpo"), dict(top_entropy_quantile=0.4), dict(entropy_coef=1.0)], ids=str
)
def test_where_trl_depends_on_its_micro_batches_and_we_do_not(tiny_folder, settings):
    errors, run = both(tiny_folder, rows_a_pass=4, **settings)
    assert errors[0] > 1e-3
    assert harness.error_of(run, temperature=TEMPERATURE, **settings) < 1e-4


def test_the_defaults_that_differ_on_purpose():
    ours, theirs = vars(GRPOLoss()), vars(GRPOConfig("out", use_cpu=True, bf16=False))
    differing = {name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]}
    assert differing == {"router_aux_loss_coef", "vllm_importance_sampling_mode", "vllm_importance_sampling_clip_max"}


def test_the_docs_name_every_setting_of_trls():
    page = (Path(__file__).parents[2] / "docs" / "trl.md").read_text()
    own = inspect.get_annotations(GRPOConfig)
    assert [name for name in own if not name.startswith("_") and f"`{name}`" not in page] == []
