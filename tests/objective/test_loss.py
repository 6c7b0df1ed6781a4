import math
from functools import partial

import dense
import harness
import pytest
import torch
from harness import Scripted, adapted, error_of, fit
from tiny_models import tiny_model

from lightning_grpo import GRPOLoss, PromptDataModule, Sampling, Tokens
from lightning_grpo.objective.surrogates import Totals

LOSS_TYPES = ["grpo", "bnpo", "dapo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"]
TWICE = dict(num_iterations=2, rollout=Scripted(), optimizer=partial(torch.optim.SGD, lr=0.1))


@pytest.mark.crossed
@pytest.mark.parametrize("beta", [0.0, 0.3])
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_each_objective_on_and_off_policy(loss_type, beta):
    settings = dict(loss_type=loss_type, beta=beta, epsilon_high=1.1 if loss_type == "cispo" else 0.28)
    options = dict(sampling=Sampling(4, 12, temperature=0.5), micro_batch_tokens=40)
    rate = dict(optimizer=partial(torch.optim.SGD, lr=0.003 if loss_type == "luspo" else 0.02))
    run = fit(tiny_model("llama"), loss=GRPOLoss(**settings), **TWICE | options | rate)
    assert run.trainer.global_step == 1
    assert run.logged[0]["train/clip_ratio"] > 0
    assert error_of(run, 0, temperature=0.5, **settings) < 1e-4
    assert error_of(run, 1, old=0, temperature=0.5, **settings) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        dict(delta=1.05),
        dict(importance_sampling_level="sequence", epsilon=0.01),
        dict(beta=0.5, use_bias_correction_kl=False),
        dict(mask_truncated_completions=True, loss_type="grpo"),
        dict(mask_truncated_completions=True),
        dict(entropy_coef=0.3),
        dict(top_entropy_quantile=0.3, entropy_coef=0.3),
        dict(off_policy_mask_threshold=0.02),
    ],
    ids=str,
)
def test_each_option_off_policy_with_lora_and_a_softcap(settings):
    model = adapted(tiny_model("gemma2"))
    run = fit(model, loss=GRPOLoss(**settings), micro_batch_tokens=30, **TWICE)
    assert error_of(run, 1, old=0, **settings) < 1e-4
    assert error_of(run, 1, old=0) > 1e-3  # the option matters here


@pytest.mark.parametrize("budget", [1, 45, 4096])
@pytest.mark.parametrize("loss_type", ["grpo", "bnpo", "dapo", "dr_grpo"])
def test_the_update_does_not_depend_on_micro_batching(loss_type, budget):
    options = dict(rollout=Scripted(), sampling=Sampling(8, 12), loss=GRPOLoss(loss_type))
    run = fit(tiny_model("llama"), harness.rows(9), micro_batch_tokens=budget, **options)
    assert error_of(run, loss_type=loss_type) < 1e-4


def test_accumulation_is_normalised_over_the_whole_window():
    data = PromptDataModule(harness.rows(), batch_size=1)
    run = fit(tiny_model("llama"), data, trainer={"accumulate_grad_batches": 3})
    assert len(run.steps) == 1
    assert error_of(run, lines=harness.lines_of([group for groups in run.groups for group in groups])) < 1e-4


def test_several_steps_over_parts_of_one_rollout():
    run = fit(tiny_model("llama"), steps_per_generation=2)
    lines = harness.lines_of(run.groups[0])
    assert error_of(run, 0, lines=lines[:6]) < 1e-4
    assert error_of(run, 1, old=0, lines=lines[6:]) < 1e-4


def test_a_reference_that_follows_the_policy():
    loss = GRPOLoss(beta=1.0, sync_ref_model=True, ref_model_sync_steps=1, ref_model_mixup_alpha=0.25)
    run = fit(tiny_model("llama"), loss=loss, trainer={"max_steps": 2})
    first, second = (step.weights for step in run.steps)
    run.steps[0].weights = {name: 0.75 * first[name] + 0.25 * second[name] for name in first}
    assert error_of(run, 1, beta=1.0) < 1e-4


def test_with_lora_the_reference_holds_only_the_adapter():
    run = fit(adapted(tiny_model("llama")), loss=GRPOLoss(beta=0.1))
    assert sum(p.numel() for p in run.module.reference.parameters()) == sum(
        w.numel() for w in run.steps[0].weights.values()
    )


def tokens_with(log_ratio, advantage=-1.0, **more):
    count = len(log_ratio)
    logprobs = torch.zeros(count, requires_grad=True)
    fields = (-log_ratio, torch.full((count,), advantage), torch.zeros(count), torch.zeros(count).long())
    return Tokens(logprobs, *fields, torch.tensor([count]), **more), Totals(1, count, count, count, count)


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_a_log_ratio_of_200_has_a_finite_gradient(loss_type):
    tokens, totals = tokens_with(torch.tensor([200.0, -200.0, 0.0]), ref_logprobs=torch.tensor([200.0, 200.0, 0.0]))
    loss = GRPOLoss(loss_type, beta=0.1, epsilon_high=5.0)(tokens, totals)
    assert loss.isfinite() and torch.autograd.grad(loss, tokens.logprobs)[0].isfinite().all()


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("token_truncate", [2, 0.9]), ("token_mask", [0, 0.9]), ("sequence_truncate", [2, 2]), ("sequence_mask", [0, 0])],
)
def test_the_forms_of_the_samplers_correction(mode, expected):
    tokens, _ = tokens_with(torch.zeros(2), sampler_logprobs=-torch.tensor([3.0, 0.9]).log())
    assert GRPOLoss(vllm_importance_sampling_mode=mode).sampler_weights(tokens).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"])
def test_vespo_counts_the_samplers_correction_once(mode):
    tokens, totals = tokens_with(torch.zeros(3), 1.0, sampler_logprobs=-torch.tensor([1.2, 1.1, 1.25]).log())
    loss = GRPOLoss("vespo", vllm_importance_sampling_mode=mode)(tokens, totals)
    ratio = 1.2 * 1.1 * 1.25
    kernel = ratio**2 * math.exp(3 * (1 - ratio))
    assert torch.autograd.grad(loss, tokens.logprobs)[0].tolist() == pytest.approx([-kernel / 3] * 3)


@pytest.mark.filterwarnings("error")
def test_cispo_caps_the_weight_at_5_unless_it_is_told_otherwise():
    def weights(loss):
        tokens, totals = tokens_with(torch.tensor([1.0, 3.0, 9.0]).log())
        return (3 * torch.autograd.grad(loss(tokens, totals), tokens.logprobs)[0]).tolist()

    resumed = GRPOLoss("cispo")
    assert weights(resumed) == pytest.approx([1, 3, 5])
    assert weights(GRPOLoss("cispo", epsilon_high=2)) == pytest.approx([1, 2, 2])
    resumed.default_cap = 0.2
    assert weights(resumed) == pytest.approx([0.2] * 3)
    assert GRPOLoss().upper_epsilon == 0.2


def test_the_default_correction_keeps_a_long_completion_with_noisy_log_probs():
    noise = torch.randn(8000, generator=torch.Generator().manual_seed(0)) * 0.03 - 0.001
    weights = GRPOLoss().sampler_weights(tokens_with(torch.zeros(8000), sampler_logprobs=noise)[0])
    assert weights.min() > 0.8 and weights.mean() == pytest.approx(1, abs=0.01)


def test_an_engines_log_probs_weight_the_gradient():
    class Separate(Scripted):
        separate_weights, max_gap = True, math.inf

    run = fit(tiny_model("llama"), rollout=Separate())
    lines = harness.lines_of(run.groups[0])
    for line in lines:
        line.sampler = [-5.0] * len(line.ids)
    assert error_of(run, lines=lines) < 1e-4
    assert run.logged[0]["train/sampler/weight_max"] == 2 and run.logged[0]["train/sampler/capped"] > 0


def advantages_for(first, second=None, **settings):
    def a(completions):
        return first

    def b(completions):
        return second

    options = dict(rewards=[a, b][: 1 + bool(second)], rollout=Scripted(), loss=GRPOLoss(**settings))
    run = fit(tiny_model("llama"), harness.rows(4, 5), **options)
    return [value for group in run.groups[0] for value in group.advantages], run.logged[0]


def test_missing_rewards_are_in_no_statistic():
    found, logged = advantages_for([1, None, 1, 1, None, math.nan, math.inf, None])
    assert found == [0] * 8
    assert logged["train/reward"] == 1 and logged["train/missing_rewards"] == 5
    assert advantages_for([1, None, 3, 2] * 2)[0] == pytest.approx(dense.advantages([1, None, 3, 2]) * 2)


@pytest.mark.parametrize(
    ("settings", "factor"),
    [
        (dict(scale_rewards="none"), 1),
        (dict(scale_rewards=False, leave_one_out=True), 4 / 3),
        (dict(scale_rewards="batch"), 1 / (math.sqrt(18 / 7) + 1e-4)),
    ],
)
def test_ways_to_scale_advantages(settings, factor):
    found, _ = advantages_for([0, 0, 2, 2, 1, 1, 1, 5], **settings)
    assert found == pytest.approx([factor * centred for centred in (-1, -1, 1, 1, -1, -1, -1, 3)])


def test_each_reward_can_be_normalised_alone():
    found, _ = advantages_for([0, 0, 1, 1] * 2, [0, 100, 0, 100] * 2, multi_objective_aggregation="normalize_then_sum")
    assert found == pytest.approx([x * math.sqrt(7 / 4) for x in (-1, 0, 0, 1)] * 2, abs=1e-3)


@pytest.mark.parametrize(
    "settings", [{"loss_type": "ppo"}, {"beta": -1}, {"scale_rewards": "all"}, {"sync_ref_model": True}]
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        GRPOLoss(**settings)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda group: [reward**2 for reward in group.rewards], None),
        (
            lambda group: [
                torch.full((len(c.ids),), r**2) for c, r in zip(group.completions, group.rewards, strict=True)
            ],
            None,
        ),
        (lambda group: [1.0], "gave 1 entries"),
        (lambda group: [[1.0] * 99] * 4, "gave a completion 99 advantages"),
        (lambda group: [float("nan")] * 4, "not finite"),
    ],
)
def test_a_subclass_gives_its_own_advantages_or_is_told_what_is_wrong(given, message):
    class Own(GRPOLoss):
        group_advantages = staticmethod(given)

    if message:
        with pytest.raises(ValueError, match=f"On train, row 0, Own.group_advantages.*{message}"):
            fit(tiny_model("llama"), loss=Own(), rollout=harness.Scripted())
        return
    run = fit(tiny_model("llama"), loss=Own(), rollout=harness.Scripted())
    lines = harness.lines_of(run.groups[0])
    for line in lines:
        line.advantage = harness.varied("", line.ids) ** 2
    assert error_of(run, lines=lines) < 1e-4 and run.groups[0][0].advantages == [one.advantage for one in lines[:4]]
