import datasets
import harness
import launch
import pytest
import torch
from harness import Scripted, fit
from lightning.pytorch.callbacks import ModelCheckpoint
from tiny_models import tiny_model

from lightning_grpo import PromptDataModule, RewardError, Sampling
from lightning_grpo.callbacks import Curriculum


def rows(numbers):
    return [{"prompt": f"w{10 + number} w9", "number": number} for number in numbers]


def a_quarter(completion, completion_ids, number):
    """Of the others, some are too easy and some too hard."""
    return len(completion_ids) if number % 4 == 0 else number % 2


def train(steps, data=None, callbacks=(), trainer=None, curriculum=True, batch_size=8, **options):
    options = dict(rewards=[a_quarter], rollout=Scripted([1, 2]), sampling=Sampling(2, 4)) | options
    data = data or PromptDataModule(rows(range(48)), batch_size=batch_size, seed=3)
    model, callbacks = tiny_model("llama", num_hidden_layers=1), [*callbacks, *[Curriculum()] * curriculum]
    run = fit(model, data, callbacks, {"max_steps": steps, **(trainer or {})}, **options)
    run.drawn = [sorted(group.prompt.row.columns["number"] for group in groups) for groups in run.groups]
    return run


@pytest.mark.slow
def test_most_groups_come_to_have_signal_and_prompts_that_gain_it_later_are_found_again():
    def reward(completion, completion_ids, number, trainer_state):
        return a_quarter(
            completion, completion_ids, 0 if number % 4 == 1 and trainer_state.global_step >= 36 else number
        )

    run = train(72, rewards=[reward])
    assert run.drawn[:6] == train(6, curriculum=False).drawn and all(len(batch) == 8 for batch in run.drawn)
    fifth_and_sixth = [number for batch in run.drawn[24:36] for number in batch]
    assert sum(number % 4 == 0 for number in fifth_and_sixth) >= 0.6 * len(fifth_and_sixth)
    last_two = [number for batch in run.drawn[60:] for number in batch]
    assert all(last_two.count(number) >= 2 for number in range(1, 48, 4))
    assert {number for batch in run.drawn[36:] for number in batch} == set(range(48))
    assert [run.logged[step]["train/curriculum/resting"] for step in (35, 71)] == [0.75, 0.5]
    assert run.logged[0]["train/curriculum/skipped"] == 0 < run.logged[35]["train/curriculum/skipped"]


def mixed():
    sources = {"a": rows(range(9)), "b": rows(range(20, 27))}
    return PromptDataModule(sources, train_weights={"a": 1, "b": 3}, batch_size=4, seed=3)


def small():
    return PromptDataModule(rows(range(10)), batch_size=4, seed=3)


CASES = {
    "plain": (small, {}),
    "overlap and dynamic sampling": (small, {"max_staleness": 2, "dynamic_sampling_rounds": 1}),
    "sources and overlap": (mixed, {"max_staleness": 1}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resume_is_bit_for_bit(case):
    (data, options), saver = CASES[case], ModelCheckpoint("saved", "{step}", every_n_train_steps=7, save_top_k=-1)
    whole = train(13, data(), [saver], {"enable_checkpointing": True}, rollout=None, **options)
    resumed = train(13, data(), ckpt_path="saved/step=7.ckpt", rollout=None, **options)
    assert resumed.drawn == whole.drawn[7:] != train(13, data(), curriculum=False, **options).drawn[7:]
    weights = harness.weights_of(whole.module.model)
    assert all(weight.equal(weights[name]) for name, weight in harness.weights_of(resumed.module.model).items())
    remembered = torch.load("saved/step=7.ckpt", weights_only=True)["PromptDataModule"]["curriculum"].values()
    assert sum(part["flat_runs"].nbytes for part in remembered) <= 16 and all(
        len(part["chosen"]) <= 16 for part in remembered
    )


def test_a_checkpoint_from_inside_a_step_holds_the_choices_of_the_last_whole_one():
    def fails(completion, completion_ids, number, trainer_state):
        return a_quarter(completion, completion_ids, number) + 0 / (trainer_state.global_step - 7)

    saver = ModelCheckpoint("saved", "stopped", save_on_exception=True)
    with pytest.raises(RewardError):
        train(12, small(), [saver], {"enable_checkpointing": True}, rewards=[fails])
    assert train(12, small(), ckpt_path=saver.best_model_path).drawn == train(12, small()).drawn[7:]


@pytest.mark.parametrize("lag", [0, 2])
def test_a_step_is_chosen_from_the_steps_before_its_draw(lag):
    def flat_at_first(completion, completion_ids, number, trainer_state):
        return len(completion_ids) * (trainer_state.global_step > 0 or number < 4)

    run = train(4, PromptDataModule(rows(range(8)), batch_size=8, seed=3), rewards=[flat_at_first], max_staleness=lag)
    assert [batch == list(range(8)) for batch in run.drawn[: lag + 2]] == [True] * (lag + 1) + [False]


def spread(strategy):
    return train(
        20, trainer=launch.spread(strategy), batch_size=8 if strategy == "single" else 4, dynamic_sampling_rounds=1
    ).drawn


@pytest.mark.slow
def test_two_ranks_make_the_choices_of_one(tmp_path):
    first, second = launch.results(spread, tmp_path, "ddp")
    assert [sorted(a + b) for a, b in zip(first, second, strict=True)] == spread("single")


def test_it_says_where_it_cannot_help():
    with pytest.warns(UserWarning, match="its 2 steps end within one pass"):
        train(2)
    stream = datasets.Dataset.from_list(rows(range(8))).to_iterable_dataset()
    with pytest.warns(UserWarning, match="it is a stream"):
        assert len(train(2, PromptDataModule(stream)).drawn) == 2
