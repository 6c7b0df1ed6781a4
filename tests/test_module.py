import copy
import pickle
import warnings
from functools import partial

import dense
import harness
import lightning as L
import pytest
import torch
from harness import Scripted, adapted, error_of, fit
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, TQDMProgressBar
from tiny_models import tiny_model
from torch.utils.data import DataLoader

from lightning_grpo import DataError, EngineError, GRPOLoss, NonFiniteError, PromptDataModule, Sampling
from lightning_grpo.rollout import Rollout


def unchanged(run):
    return all(torch.equal(value, run.steps[0].weights[k]) for k, value in harness.weights_of(run.module.model).items())


def test_clipping_and_the_scheduler_work_as_in_any_module():
    options = dict(scheduler=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5))
    run = fit(tiny_model("llama"), trainer={"max_steps": 3, "gradient_clip_val": 0.1}, **options)
    for step, rate in enumerate((0.05, 0.025)):
        before, after = run.steps[step].weights, run.steps[step + 1].weights
        assert torch.cat([(after[k] - before[k]).flatten() for k in after]).norm() == pytest.approx(
            rate * 0.1, rel=1e-3
        )
    assert error_of(run, 2) < 1e-4


def test_the_logged_values():
    run = fit(tiny_model("llama"), rollout=Scripted(), loss=GRPOLoss(beta=0.1), reward_weights=[2.0])
    logged, lines = run.logged[0], harness.lines_of(run.groups[0])
    mean = sum(harness.varied("", line.ids) for line in lines) / 12
    entropy = torch.cat([dense.scores(run.plain, line)[1] for line in lines]).mean().item()
    expected = {"reward": 2 * mean, "rewards/varied": mean, "completion_length": 23 / 4, "truncated": 0.25, "kl": 0}
    expected |= {"entropy": entropy, "clip_ratio": 0, "frac_reward_zero_std": 0, "tokens": 69}
    assert {name: logged[f"train/{name}"] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert all(
        logged[f"train/{name}"] > 0 for name in ("tokens_per_second", "time/rollout", "time/reward", "time/update")
    )


def test_a_tiny_model_learns():
    def low(completion, completion_ids):
        return sum(token < 40 for token in completion_ids) / len(completion_ids)

    options = dict(optimizer=None, learning_rate=3e-3, sampling=Sampling(8, 4), trainer={"max_steps": 30})
    run = fit(tiny_model("llama"), rewards=[low], **options)
    assert run.logged[0]["train/reward"] < 0.4 and run.logged[-1]["train/reward"] > 0.8


def test_the_progress_bar_moves_during_a_rollout_and_shows_the_reward(capsys):
    fit(tiny_model("llama"), callbacks=[TQDMProgressBar()], trainer={"enable_progress_bar": True})
    shown = capsys.readouterr().out
    assert "sampled=" in shown and "train/reward=" in shown


def test_validation_has_its_own_sampling_metrics_and_pass_at_k():
    def first_is_right(completions):
        return [1.0, 0.0, 0.0, 0.0] * (len(completions) // 4)

    def length(completion, completion_ids):
        return len(completion_ids)

    options = dict(rewards=[first_is_right], val_metrics=[length], rollout=Scripted(), val_sampling=Sampling(4, 12))
    module = harness.module_for(tiny_model("llama"), sampling=Sampling(2, 3), **options)
    (found,) = harness.trainer_for().validate(module, PromptDataModule(val=harness.rows(), batch_size=2), verbose=False)
    expected = {"reward": 0.25, "pass@1": 0.25, "pass@2": 0.5, "pass@4": 1, "metrics/length": 23 / 4}
    assert {name: found[f"val/{name}"] for name in expected} == expected


def test_checkpoints_and_early_stopping_follow_the_validation_reward():
    def falling(completion, trainer_state):
        return len(completion) / 1000 - trainer_state.global_step

    best = ModelCheckpoint(monitor="val/reward", mode="max")
    callbacks = [best, EarlyStopping("val/reward", patience=1, mode="max")]
    data = PromptDataModule(harness.rows(), harness.rows(), batch_size=3)
    options = {"max_steps": 9, "enable_checkpointing": True, "num_sanity_val_steps": 1}
    run = fit(tiny_model("llama"), data, callbacks, options, rewards=[falling])
    assert run.trainer.global_step == 2 and best.best_model_path.endswith("step=1.ckpt")


def test_when_everything_is_truncated_and_masked_nothing_moves():
    options = dict(rollout=Scripted([12]), loss=GRPOLoss(mask_truncated_completions=True))
    with pytest.warns(UserWarning, match="truncated and masked"):
        run = fit(tiny_model("llama"), optimizer=partial(torch.optim.AdamW, lr=1.0), **options)
    assert unchanged(run) and torch.tensor(list(run.logged[0].values())).isfinite().all()


class Poisoned(GRPOLoss):
    calls, bad = 0, range(1, 2)

    def token_loss(self, tokens):
        self.calls += 1
        return super().token_loss(tokens) * (torch.nan if self.calls in self.bad else 1)


def test_a_non_finite_step_is_skipped_and_counted():
    run = fit(tiny_model("llama"), loss=Poisoned(), trainer={"max_steps": 2, "gradient_clip_val": 1.0})
    assert all(torch.equal(value, run.steps[0].weights[name]) for name, value in run.steps[1].weights.items())
    assert run.logged[1]["train/non_finite_steps"] == 1 and error_of(run, 1) < 1e-4


def test_a_run_of_non_finite_steps_stops_with_the_likely_cause():
    (loss := Poisoned()).bad = range(100)
    with pytest.raises(NonFiniteError, match=r"5 steps in a row.*learning rate"):
        fit(tiny_model("llama"), loss=loss, trainer={"max_steps": 9})


def test_a_run_that_cannot_learn_is_warned_once_each():
    def constant(completion):
        return 1.0

    model = tiny_model("llama")
    model.lm_head.weight.data *= 1e4
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(model, rewards=[constant], sampling=Sampling(2, 2), trainer={"max_steps": 6})
    for finding in ("reward constant never varies", "Most groups have no signal", "are truncated", "has collapsed"):
        assert sum(finding in str(warning.message) for warning in caught) == 1


def test_dynamic_sampling_replaces_flat_groups_up_to_a_limit():
    def odd_rows_vary(completion, completion_ids, number):
        return harness.varied(completion, completion_ids) * (number % 2)

    def numbers(rounds):
        data = PromptDataModule(harness.rows(*[5] * 12), batch_size=4, shuffle=False)
        run = fit(tiny_model("llama"), data, rewards=[odd_rows_vary], dynamic_sampling_rounds=rounds)
        return sorted(group.prompt.row.columns["number"] for group in run.groups[0]), run

    assert numbers(1)[0] == [1, 3, 4, 5]
    found, run = numbers(5)
    assert found == [1, 3, 5, 7] and run.logged[0]["train/resampled_prompts"] == 4
    assert error_of(run) < 1e-4


def test_the_guard_stops_an_engine_whose_gap_widens_before_it_trains_on_it():
    class Stale(Rollout):
        separate_weights = True

        def sync(self):
            self.frozen = getattr(self, "frozen", None) or copy.deepcopy(self.context.policy.model).cpu()

        def generate(self, requests, sampling):
            groups = Scripted().generate(requests, sampling)
            for request, completion in ((r, c) for r, group in zip(requests, groups, strict=True) for c in group):
                line = dense.Line(request.ids, completion.ids, 0)
                completion.logprobs = dense.scores(self.frozen, line)[0].tolist()
            return groups

    model = tiny_model("llama")
    with pytest.raises(EngineError, match=r"weights may be stale.*max_gap"):
        fit(model, rollout=Stale(), trainer={"max_steps": 3})
    after_one_step = fit(tiny_model("llama"), rollout=Stale()).module.model
    torch.testing.assert_close(harness.weights_of(model), harness.weights_of(after_one_step), rtol=0, atol=0)


def test_a_loaded_module_can_be_pickled_for_spawned_ranks(tiny_folder):
    module = harness.module_for(tiny_folder, lora={"r": 2, "target_modules": ["q_proj"]})
    weights = harness.weights_of(module.model)
    harness.trainer_for().fit(twin := pickle.loads(pickle.dumps(module)), PromptDataModule(harness.rows()))
    assert harness.weights_of(twin.model).keys() == weights.keys() and twin.logged["grad_norm"] > 0


def test_a_users_own_data_loader():
    module = harness.module_for(adapted(tiny_model("llama")))
    harness.trainer_for().fit(module, DataLoader(harness.rows(), batch_size=2, collate_fn=list))
    assert len(module.groups) == 2
    with pytest.raises(DataError, match="collate_fn=list"):
        harness.trainer_for().fit(module, DataLoader(harness.rows(), batch_size=2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(sampling=Sampling(num_generations=1)), "num_generations must be at least 2"),
        (dict(sampling=Sampling(temperature=0)), "Greedy is for val_sampling"),
        (dict(rewards=[]), "There is no reward"),
        (dict(rewards=["nowhere.reward"]), "Cannot import 'nowhere.reward'"),
        (dict(reward_weights=[1, 2]), "2 entries for 1 rewards"),
        (dict(lora={"rank": 4}), "lora has no setting rank"),
        (dict(micro_batch_tokens=0), "micro_batch_tokens=0"),
    ],
)
def test_bad_settings_are_refused_before_the_model_loads(arguments, message):
    with pytest.raises(ValueError, match=message):
        fit("never/loaded", **arguments)


def test_training_draws_nothing_from_the_global_generators():
    model = tiny_model("llama")
    L.seed_everything(3)
    state = torch.get_rng_state()
    fit(model)
    assert torch.equal(state, torch.get_rng_state())
