"""What a run says of its held-out scores: in the report, in the line on the best model, and in the model card."""

import json
import re
from pathlib import Path

import harness
import lightning as L
import tiny_models
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from lightning_grpo import PromptDataModule, cli, compare
from lightning_grpo.callbacks import CompletionLogger, ExportModel
from lightning_grpo.reporting.model_card import render_card
from lightning_grpo.reporting.results import Results, Validation
from lightning_grpo.reporting.scores import ScoreTable

MOVES = [0, 0, 0, 0.5, 0, -0.25, 0, 1]  # of each held-out row, in each step


def moving(completion, completion_ids, move, trainer_state):
    return harness.varied(completion, completion_ids) if move is None else move * trainer_state.global_step


def fit(folder, callbacks, steps=2, moves=MOVES, ckpt_path=None, **options):
    train = [row | {"move": None} for row in harness.rows()]
    val = [{"prompt": f"w{10 + n}", "move": move} for n, move in enumerate(moves)]
    data = PromptDataModule(train, val, val_batch_size=3, system_prompt="w7 ```\n<b>w8</b>")
    trainer = {"max_steps": steps, "num_sanity_val_steps": -1}
    options |= {"rewards": [moving], "rollout": harness.Scripted(), "lora": {"r": 2}}
    return harness.fit(folder, data, callbacks, trainer, ckpt_path, **options)


def test_the_report_is_there_after_each_validation_with_what_still_fails(tiny_folder):
    pages = []

    class Reads(L.Callback):
        def on_train_batch_start(self, *_):
            pages.append(Path("log/report.html").read_text())

    first = fit(tiny_folder, [CompletionLogger("log", terminal=False), Reads()], model_kwargs={"token": "hf_hunter2"})
    assert "Held-out reward: 0 at step 0." in pages[0] and "0 (step 0), 0.156 (step 1)." in pages[1]
    first.trainer.save_checkpoint("a.ckpt")
    fit(tiny_folder, [CompletionLogger("again", terminal=False)], steps=4, ckpt_path="a.ckpt")
    page = Path("again/report.html").read_text()
    assert re.findall(r"Mean reward (\S+) · val, row (\d)", page)[::6] == [("-1", "5"), ("2", "3")]
    assert json.loads(Path("again/failing.jsonl").read_text().splitlines()[0]) == {"prompt": "w15", "move": -0.25}
    assert re.search(r"From step 0 to step 4: \+0.625 .*within noise", page)
    assert "num_generations: 4" in page and "<b>" not in page and 'class="error"' in page
    assert "hunter" not in pages[1]


def test_the_best_model_gets_no_verdict_from_the_rows_that_chose_it(tiny_folder, caplog, capsys):
    run = fit(tiny_folder, [ExportModel("out", monitor="val/reward")], moves=[1, 2] * 4)
    assert re.search(
        r"best model, of step 2 with val/reward 3 ± [\d.]+ on the rows that chose it, is in out", caplog.text
    )
    compare(run.module, run.trainer.datamodule, [tiny_folder, "out"], autotune=False)
    for text in (Path("out/README.md").read_text(), capsys.readouterr().out):
        assert "chosen" in text and " noise" not in text


def test_an_export_has_a_card_that_follows_it_until_the_user_edits_it(tiny_folder):
    run = fit(tiny_folder, [ExportModel("out")], model_kwargs={"token": "hf_hunter2"})
    card = ModelCard.load("out/README.md")
    assert (card.data.library_name, card.data.base_model) == ("peft", None)
    assert "| reward | 0 ± 0 | 0.312 ± 0.28 |" in card.text and "- moving" in card.text and "within noise" in card.text
    assert "max_new_tokens: 12" in card.text and "hunter" not in card.text
    assert str(Path(tiny_folder).parent) not in card.text

    run.trainer.save_checkpoint("a.ckpt")
    cli.run(["export", "--ckpt_path=a.ckpt", "--output_dir=later"])
    assert Path("later/README.md").read_text() == Path("out/README.md").read_text()
    run.module.save_pretrained("out", merge=True)
    assert ModelCard.load("out/README.md").data.library_name == "transformers"
    edited = Path("out/README.md").read_text().replace("fine-tuned", "my own")
    Path("out/README.md").write_text(edited)
    run.module.save_pretrained("out")
    assert Path("out/README.md").read_text() == edited


def test_text_stays_text_in_a_card():
    hostile = "<img src=x> [a](http://b) *c* _d_ | ```\n```\n# e\x1b[2J"
    settings = {"data": {"system_prompt": hostile, "train": ["https://me:hunter2@host/a.jsonl?sig=hunter3"]}}
    table = ScoreTable({hostile: {1: [0.5, 1, 0], 2: [1.0, 1, 0]}}, {hostile: [(0.5, ""), (1.0, "")]})
    results = Results(validation=Validation(3, {}, table), settings=settings)
    results.verdict = lambda quotes: [hostile]
    model = tiny_models.tiny_model("llama")
    model.name_or_path = "org/base"
    text = render_card(model, False, 4, [hostile], results)
    card = ModelCard(text)
    html = MarkdownIt("commonmark").enable("table").render(card.text)
    tags = set(re.findall(r"<(\w+)", html))
    assert tags == {"h1", "h2", "p", "ul", "li", "table", "thead", "tbody", "tr", "th", "td", "pre", "code"}
    assert html.count("<h1") == 1 and html.count("<td") == 2 and "step 4, which was not scored" in html
    assert card.data.base_model == "org/base" and "hunter" not in text and "\x1b" not in text
