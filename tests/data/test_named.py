from collections import Counter
from itertools import chain, islice

import datasets
import harness
import launch
import pytest
from harness import Scripted, fit
from lightning.pytorch.callbacks import ModelCheckpoint
from tiny_models import tiny_model

from lightning_grpo import DataError, PromptDataModule


def rows(count, first, **columns):
    return [{"prompt": f"w{first + n} w9", "number": first + n, **columns} for n in range(count)]


def stream(records):
    return datasets.Dataset.from_list(records).to_iterable_dataset()


def drawn(data, count):
    data.setup()
    batches = chain.from_iterable(iter(data.train_dataloader, None))
    return list(islice((row for batch in batches for row in batch.rows), count))


@pytest.mark.parametrize("kind", [list, stream])
def test_a_weight_is_a_share_whatever_the_size_and_each_source_goes_through_whole_passes(kind):
    sources = {"big": rows(40, 10), "small": kind(rows(3, 60)), "unused": rows(2, 70)}
    found = drawn(PromptDataModule(sources, train_weights={"big": 1, "small": 3, "unused": 0}, seed=0), 160)
    assert all(Counter(row.source for row in found[n : n + 8]) == {"big": 2, "small": 6} for n in range(152))
    numbers = {name: [row.columns["number"] for row in found if row.source == name] for name in sources}
    assert sorted(numbers["big"]) == list(range(10, 50)) != numbers["big"]
    assert all(sorted(numbers["small"][n : n + 3]) == [60, 61, 62] for n in range(0, 120, 3))


def test_without_weights_every_row_is_drawn_once_a_pass():
    found = drawn(PromptDataModule({"big": rows(9, 10), "small": rows(2, 60)}), 11)
    assert sorted(row.columns["number"] for row in found) == [*range(10, 19), 60, 61]


@pytest.mark.parametrize("weights", [None, {"a": 1, "b": 1}])
def test_val_size_holds_out_rows_that_are_never_drawn(weights):
    data = PromptDataModule({"a": rows(20, 10), "b": rows(10, 60)}, val_size=9, train_weights=weights)
    trained = {row.columns["number"] for row in drawn(data, 100)}
    held = {row.columns["number"]: row.source for batch in data.val_dataloader() for row in batch.rows}
    assert len(trained) == 21 and not trained & held.keys() and all(held[n] == "ab"[n >= 60] for n in held)


def test_rewards_get_the_source_and_none_for_a_missing_column_and_each_source_is_logged():
    def reward(completion, source, tests):
        assert (tests is None) == (source != "code")
        return {"sums": 1, "code": 2, "easy": 3, "hard": 7}[source]

    val = {"easy": rows(3, 30), "hard": stream(rows(1, 40))}
    data = PromptDataModule({"sums": rows(2, 10), "code": rows(2, 20, tests="x")}, val, batch_size=4)
    run = fit(tiny_model("llama"), data, rewards=[reward], rollout=Scripted())
    logged = {name: float(value) for name, value in run.trainer.callback_metrics.items()}
    expected = {"train/sums/reward": 1, "train/code/rewards/reward": 2, "train/reward": 1.5, "train/code/prompts": 2}
    assert logged.items() >= (expected | {"val/easy/reward": 3, "val/hard/reward": 7, "val/reward": 4}).items()
    again = PromptDataModule(data.train, val)
    assert harness.trainer_for().validate(run.module, again, verbose=False)[0]["val/hard/pass@1"] == 1


def test_beside_named_sources_a_plain_one_has_no_name_and_a_name_may_be_a_columns():
    data = PromptDataModule({"code": [{"code": "w1"}]}, [{"code": "w2"}], prompt_template="{code}")
    assert [row.columns["source"] for row in (*drawn(data, 1), *next(iter(data.val_dataloader())).rows)] == [
        "code",
        None,
    ]


def test_a_column_named_source_keeps_its_values():
    (row,) = drawn(PromptDataModule({"sums": rows(1, 10, source="olympiad")}), 1)
    assert (row.columns["source"], row.columns["source_name"]) == ("olympiad", "sums")


def test_a_dataset_dict_still_means_splits():
    splits = datasets.DatasetDict(
        {name: datasets.Dataset.from_list(rows(2, n)) for name, n in (("train", 10), ("test", 20))}
    )
    assert {(row.columns["number"], row.source) for row in drawn(PromptDataModule(splits), 4)} == {
        (10, None),
        (11, None),
    }


@pytest.mark.parametrize(
    ("train", "weights", "message"),
    [
        ({"prompt": ["a"], "answer": ["b"]}, None, "dict of columns"),
        ({"a": ["x"], "b": ["y"]}, {"a": 1, "c": 1}, "one weight for each"),
        ({"a": ["x"]}, {"a": -1}, "0 or more"),
        (["x"], {"a": 1}, "needs named sources"),
        ({"time": ["x"]}, None, "named 'time'"),
        ({"a": ["x"], "b": [{"question": "y"}]}, None, "b, row 0 has no column 'prompt'"),
        ({"a": stream(rows(1, 10))}, None, "Set train_weights"),
    ],
)
def test_what_cannot_be_mixed_is_refused(train, weights, message):
    with pytest.raises((ValueError, DataError), match=message):
        PromptDataModule(train, train_weights=weights).setup()


def mixed_run(strategy="single", kind="list", ckpt_path=None, **options):
    sources = {"a": rows(5, 10), "b": (stream if kind == "stream" else list)(rows(3, 60))}
    data = PromptDataModule(
        sources, train_weights={"a": 0.3, "b": 0.7}, batch_size=4 if strategy == "single" else 2, seed=1
    )
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=3, save_top_k=-1)
    trainer = launch.spread(strategy) | {"max_steps": 7, "enable_checkpointing": True}
    run = fit(tiny_model("llama", num_hidden_layers=1), data, [saver], trainer, ckpt_path, **options)
    return [sorted(g.prompt.row.columns["number"] for g in some) for some in run.groups], harness.weights_of(
        run.module.model
    )


@pytest.mark.parametrize(("kind", "lag"), [("list", 0), ("list", 2), ("stream", 1)])
def test_a_resume_is_exact(kind, lag):
    order, weights = mixed_run(kind=kind, max_staleness=lag)
    later, again = mixed_run(kind=kind, max_staleness=lag, ckpt_path="saved/step=3.ckpt")
    assert later == order[3:] and all(weight.equal(again[name]) for name, weight in weights.items())


@pytest.mark.slow
def test_two_ranks_go_on_with_the_rows_that_one_would_draw(tmp_path):
    order, _ = mixed_run()
    (first, _), (second, _) = launch.results(mixed_run, tmp_path, "ddp", "list", "saved/step=3.ckpt")
    assert [sorted(a + b) for a, b in zip(first, second, strict=True)] == order[3:]
