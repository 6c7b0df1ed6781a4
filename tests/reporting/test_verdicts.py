"""Verdicts that a user could be misled by."""

import json
import logging
from pathlib import Path

import harness
import pytest

from lightning_grpo import GRPOModule, PromptDataModule, compare, make_trainer
from lightning_grpo.errors import SettingError
from lightning_grpo.records import Completion, Group, Prompt, Row
from lightning_grpo.reporting.diagnostics import advice_for
from lightning_grpo.reporting.evidence import Attempt, Evidence, GroupFacts
from lightning_grpo.reporting.scores import ScoreTable, gains, gaming
from lightning_grpo.rollout import Rollout

NAN = float("nan")


def table_of(*prompts, key=lambda place: place):
    """Each prompt gives each reward's scores, with None for a time-out."""
    table = ScoreTable()
    for place, prompt in enumerate(prompts):
        scores = {name: [NAN if score is None else score for score in own] for name, own in prompt.items()}
        failed = {name: [i for i, score in enumerate(own) if score is None] for name, own in prompt.items()}
        completions = [Completion([1], [0.0], False, text=f"text {score}") for score in next(iter(scores.values()))]
        table.add(
            key(place), Group(Prompt(Row("", ""), []), completions, scores, failed=failed), dict.fromkeys(prompt, 1)
        )
    return table


def test_a_repeated_prompt_counts_once():
    def repeated(first):
        return table_of(*[{"a": [first if n % 30 == 0 else 0]} for n in range(960)], key=lambda place: place % 30)

    gain = gains(repeated(0), repeated(1), {"a": 1})["reward"]
    assert gain.difference == pytest.approx(1 / 30) and not gain.is_sure


@pytest.mark.parametrize(("right", "wrong", "weight"), [(1, 0, 1), (-1, -9, 1), (1, 9, -1)])
def test_a_failure_counts_as_the_worst(right, wrong, weight):
    slow = table_of(*[{"a": [right if n < 9 else None]} for n in range(16)])
    better = table_of(*[{"a": [right if n < 13 else wrong]} for n in range(16)])
    assert gains(slow, better, {"a": weight})["reward"].difference == pytest.approx(abs(right - wrong) / 4)
    assert table_of({"a": [1, None, None, None]}).logged({"a": 1}, False)["reward"] == 0.25


def test_new_weights_apply_to_the_baseline_too():
    same = [{"a": [n % 2], "b": [1]} for n in range(12)]
    assert gains(table_of(*same), table_of(*same), {"a": 1, "b": 7})["reward"].difference == 0


def test_a_fall_is_named_only_where_the_sum_rises():
    before, after = (table_of(*[{"form": [form], "long": [length]}] * 8) for form, length in ((1, 0), (0, 3)))
    lines = gaming(before, after, {"form": 1, "long": 1})
    assert "form went from 1 to 0" in lines[0] and "'text 1'" in lines[1] and "'text 0'" in lines[2]
    assert not gaming(before, after, {"form": 9, "long": 1}) and not gaming(before, after, {"form": -1, "long": 1})


class Rambles(Rollout):
    """Writes more with each change of the weights, and soon loses the form."""

    def generate(self, requests, sampling):
        moved = sum(
            float(w.abs().sum()) for name, w in harness.weights_of(self.context.policy.model).items() if "_B" in name
        )
        self.calls = getattr(self, "calls", 0) + 1
        length = 2 if not moved or (sampling.temperature and self.calls < 5) else 9
        return [
            [Completion([20] * (length + n % 2), [-1.0] * (length + n % 2), False) for n in range(len(r.seeds))]
            for r in requests
        ]


def form(completion_ids, completion):
    return float(len(completion_ids) < 5)


def length(completion_ids, completion):
    return float(len(completion_ids))


def job(folder, val=None, **data):
    sampling = {"num_generations": 2, "max_new_tokens": 12}
    options = dict(rewards=[form, length], lora={"r": 2}, rollout=Rambles(), sampling=sampling)
    train = [{"prompt": f"w{n}"} for n in range(10, 18)]
    val = val or [{"prompt": f"w{n}", "topic": "odd" if n % 2 else "even"} for n in range(30, 40)]
    module = GRPOModule(folder, **options, val_sampling={"temperature": 0})
    return module, PromptDataModule(train, val, batch_size=8, val_batch_size=16, **data)


def test_a_gamed_reward_is_named_everywhere(tiny_folder, caplog, capsys):
    module, data = job(tiny_folder)
    trainer = make_trainer(
        name="a", max_steps=7, check_val_every_n_epoch=9, autotune=False, report={"by_column": "topic"}
    )
    with (
        pytest.warns(UserWarning, match="may be gamed: it rises, while form has fallen"),
        caplog.at_level(logging.INFO),
    ):
        trainer.fit(module, data)
    capsys.readouterr()
    figures = compare(module, data, output="report.json", autotune=False)
    folder = Path("lightning_logs/a")
    pages = [Path("report.html"), folder / "report.html", folder / "export/README.md"]
    for text in (caplog.text, capsys.readouterr().out, *(page.read_text() for page in pages)):
        assert text.index("it rose while form went from 1 to 0") < text.index("beyond noise")
    assert figures["models"][1]["scores"]["form"]["difference"] == -1 and figures["models"][1]["unscored"] == 0
    assert "Held-out scores by topic" in pages[1].read_text() and "w20 w20" not in pages[2].read_text()
    assert json.loads((folder / "failing.jsonl").read_text().splitlines()[0]).keys() == {"prompt", "topic"}


@pytest.mark.parametrize("model", ["last", "last.ckpt", "lightning_logs/a/export"])
def test_trained_rows_are_left_out_and_counted(tiny_folder, model, capsys):
    module, data = job(tiny_folder)
    make_trainer(name="a", max_steps=1, autotune=False, limit_val_batches=0).fit(module, data)
    module, overlapping = job(tiny_folder, val=[{"prompt": f"w{n}"} for n in range(14, 24)])
    assert compare(module, overlapping, [tiny_folder, model], name="a", autotune=False)["trained_prompts"] == 4
    assert "Held-out prompts: 6." in capsys.readouterr().out


def test_a_new_run_on_an_export_does_not_score_what_that_trained_on(tiny_folder):
    module, data = job(tiny_folder)
    make_trainer(name="a", max_steps=1, autotune=False, limit_val_batches=0).fit(module, data)
    rows = [{"prompt": f"w{n}", "number": n} for n in range(14, 24)]
    options = dict(rewards=[lambda completion, number: number], rollout=Rambles(), sampling={"max_new_tokens": 12})
    again = GRPOModule("lightning_logs/a/export", **options)
    (logged,) = harness.trainer_for().validate(again, PromptDataModule(val=rows), verbose=False)
    assert logged["val/reward"] == sum(range(18, 24)) / 6


def test_each_checkpoint_gets_its_own_prompts_and_the_best_is_named(tiny_folder, capsys):
    for name, chat in (("plain", False), ("chat", None)):
        make_trainer(name=name, max_steps=1, autotune=False, limit_val_batches=0).fit(*job(tiny_folder, chat=chat))
    module, data = job(tiny_folder)
    seen = []
    module.rollout = type(
        "Notes",
        (Rambles,),
        {"generate": lambda self, *given: (seen.append(len(given[0][0].ids)), Rambles.generate(self, *given))[1]},
    )()
    Path("report.html").write_text("mine")
    compare(module, data, [tiny_folder, "lightning_logs/plain", "lightning_logs/chat"], "report.json", autotune=False)
    assert seen[1] < seen[2]
    assert "These cannot be told from it: lightning_logs/chat." in capsys.readouterr().out
    assert Path("report.html").read_text() == "mine" and Path("report.compare.html").exists()
    Path("rows.json").write_text("[]")
    with pytest.raises(SettingError, match="holds something else"):
        compare(module, data, [tiny_folder], "rows.json")


@pytest.mark.parametrize(("pay", "cause"), [(1, "length"), (-1, "tokens")])
def test_no_advice_asks_for_more_tokens_where_length_is_paid(pay, cause):
    attempts = [Attempt({"a": pay * size}, True, size, "", []) for size in (10, 14, 30)]
    groups = [GroupFacts(attempts, True, False, False, False, [])] * 4
    assert advice_for(Evidence(groups, {"a": 1}, 8, False)).cause == cause
