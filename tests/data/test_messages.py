"""Chats as people write them down, and prompts that are too large."""

import json
import subprocess
import sys
from pathlib import Path

import datasets
import harness
import pytest
from harness import Scripted, fit
from PIL import Image
from tiny_models import tiny_model

from lightning_grpo import DataError, PromptDataModule


def user(content):
    return {"role": "user", "content": content}


def said(text):
    return {"role": "assistant", "content": text}


def call(arguments):
    return {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": arguments}}],
    }


def rows_of(source, **options):
    (data := PromptDataModule(source, shuffle=False, **options)).setup()
    return [row for batch in data.train_dataloader() for row in batch.rows]


def encoded(data, template=harness.CHAT_TEMPLATE, **options):
    tokenizer = harness.tokenizer()
    tokenizer.chat_template = template
    data = PromptDataModule(data, shuffle=False, **options)
    return [
        group.prompt.ids for group in fit(tiny_model("llama"), data, processor=tokenizer, rollout=Scripted()).groups[0]
    ]


@pytest.mark.parametrize("content", ["{{ m.content }}", "{{ m.content if m.content is string }}"])
def test_text_parts_reach_a_template_that_knows_only_strings(content):
    chat = [user([{"type": "text", "text": "w20 "}, {"type": "text", "text": "w21"}])]
    assert encoded([{"prompt": chat}], "{% for m in messages %} w5 " + content + " {% endfor %}") == [[5, 20, 21]]


def test_a_template_that_drops_a_text_is_an_error():
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    with pytest.raises(DataError, match="drops the text of message 1, whose role is system"):
        encoded([{"prompt": "w20"}], template, system_prompt="w21")


def test_a_list_of_files_gives_their_rows():
    Path("a.jsonl").write_text('{"prompt": "one"}\n{"prompt": "two"}\n')
    Path("b.csv").write_text("prompt\nthree\n")
    assert [row.prompt for row in rows_of(["a.jsonl", Path("b.csv")])] == ["one", "two", "three"]
    assert [row.prompt for row in rows_of(["Open a.jsonl", "Hello"])] == ["Open a.jsonl", "Hello"]
    with pytest.raises(DataError, match=r"c\.jsonl"):
        rows_of(["a.jsonl", "c.jsonl"])


@pytest.mark.parametrize("kind", ["dataset", "stream", "parquet", "text"])
def test_an_earlier_call_has_its_own_arguments_as_an_object(kind):
    arguments = [{"city": "Oslo"}, {"amount": 3}]
    chats = [{"prompt": [user("a"), call(json.dumps(one) if kind == "text" else one), user("b")]} for one in arguments]
    (table := datasets.Dataset.from_list(chats)).to_parquet("a.parquet")
    source = {"dataset": table, "stream": table.to_iterable_dataset(), "parquet": "a.parquet", "text": chats}[kind]
    assert [row.prompt[1]["tool_calls"][0]["function"]["arguments"] for row in rows_of(source)] == arguments


@pytest.mark.parametrize("spell", [list, json.dumps])
def test_a_tools_column_reaches_the_template(spell):
    tools = spell([{"type": "function", "function": {"name": "w33"}}])
    template = "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}{{ messages[0].content }}"
    assert encoded([{"prompt": [user("w20")], "tools": tools}, {"prompt": [user("w21")]}], template) == [[33, 20], [21]]


@pytest.mark.parametrize("kind", ["list", "files", "named", "stream"])
def test_one_chat_that_ends_with_a_reply_is_refused_before_any_row_is_drawn(kind):
    rows = [{"prompt": [user(f"a question that is longer, number {n}")]} for n in range(10 if kind == "stream" else 99)]
    rows.append({"prompt": [user("2+2"), said("4")]})
    Path("a.jsonl").write_text(json.dumps(rows[0]))
    Path("b.json").write_text(json.dumps(rows))
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset()
    source = {"list": rows, "files": ["a.jsonl", "b.json"], "named": {"a": ["b"], "c": rows}, "stream": stream}[kind]
    for data in (PromptDataModule(source), PromptDataModule(["other"], val=source)):
        with pytest.raises(DataError, match=r"reply_column.*continue_final_message"):
            data.setup()


def test_a_last_reply_is_the_answer_or_is_continued():
    chats = [{"prompt": [user("w20"), said("w21")]}, {"prompt": [user("w22")]}]
    rows = rows_of(chats, reply_column="answer")
    assert [(row.prompt, row.columns["answer"]) for row in rows] == [([user("w20")], "w21"), ([user("w22")], None)]
    assert encoded(chats, continue_final_message=True) == [[1, 5, 20, 2, 6, 21], [1, 5, 22, 2, 6]]
    with pytest.raises(DataError, match="continue_final_message"):
        encoded(chats)
    with pytest.raises(DataError, match="does not take off"):
        rows_of([{"prompt": [user("a"), said("b"), said("c")]}], reply_column="answer")


@pytest.mark.parametrize("options", [{"chat": True}, {"system_prompt": "w11"}])
def test_markup_is_never_doubled(options):
    with pytest.raises(DataError, match="already holds the chat template's markup"):
        encoded([{"prompt": "<s> w5 w20 </s> w6"}], **options)


def test_tools_that_the_template_ignores_are_refused():
    with pytest.raises(DataError, match="ignores tools"):
        encoded([{"prompt": [user("w20")], "tools": [{"name": "f"}]}], "{{ messages[0].content }}")


def test_sharegpts_system_column_bare_tools_and_last_call():
    called = {"name": "w33", "arguments": {"city": "Tromsø"}}
    turns = [{"from": "human", "value": "w20"}, {"from": "function_call", "value": json.dumps(called)}]
    record = {"conversations": turns, "system": "w11", "tools": json.dumps([{"name": "w33", "parameters": {}}])}
    template = "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}" + harness.CHAT_TEMPLATE
    assert encoded([record], template, reply_column="answer") == [[33, 1, 9, 4, 11, 2, 5, 20, 2, 6]]

    both = [turns[0], {"from": "function_call", "value": json.dumps([called, called])}]
    own_system = [{"from": "system", "value": "own"}, *turns]
    records = [record, {"conversations": both, "system": ""}, {"conversations": own_system, "system": "w11"}]
    rows = rows_of(records, reply_column="answer", system_prompt="general")
    assert [json.loads(row.columns["answer"]) for row in rows] == [called, [called, called], called]
    assert [row.prompt[0]["content"] for row in rows] == ["w11", "general", "own"]


@pytest.mark.parametrize(
    ("column", "cell"), [("videos", ["a.mp4"]), ("Video", "a.mp4"), ("audios", [{"path": "a.wav"}])]
)
def test_media_that_would_not_be_shown_is_refused(column, cell):
    assert len(rows_of([{"prompt": "a", column: []}, {"prompt": "b", column: None}])) == 2
    with pytest.raises(DataError, match=f"row 1 has video or audio in the column '{column}'"):
        rows_of([{"prompt": "a"}, {"prompt": "b", column: cell}])


def test_a_datasets_audio_is_refused_under_any_name():
    table = datasets.Dataset.from_list([{"prompt": "a", "speech": {"bytes": b"", "path": "a.wav"}}])
    table.info.features["speech"] = datasets.Audio()
    with pytest.raises(DataError, match="audio in the column 'speech'"):
        rows_of(table)


@pytest.mark.parametrize("options", [{}, {"prompt_column": "conversations"}])
def test_sharegpt_loads(options):
    turns = [{"from": "system", "value": "s"}, {"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
    (row,) = rows_of([{"conversations": turns}], reply_column="answer", **options)
    assert (row.prompt, row.columns["answer"]) == ([{"role": "system", "content": "s"}, user("q")], "a")


def test_an_error_shows_a_terminal_escape_as_text():
    with pytest.raises(DataError) as raised:
        rows_of([{"\x1b[2Jquestion": "a"}])
    assert "\x1b" not in str(raised.value) and r"\x1b[2Jquestion" in str(raised.value)


def test_a_token_that_the_model_lacks_is_an_error_with_the_way_out():
    tokenizer = harness.tokenizer()
    tokenizer.add_tokens([f"<new{n}>" for n in range(50)])
    with pytest.raises(ValueError, match="resize_token_embeddings"):
        fit(tiny_model("llama"), [{"prompt": "w20 <new49>"}], processor=tokenizer)


OVERSIZED = """
import resource, datasets, harness, psutil, pytest, tiny_models, tiny_vlms
from lightning_grpo import DataError, PromptDataModule
huge, long = "w20 " * 2_600_000, "w20 " * 1_900_000
table = datasets.Dataset.from_list([{"prompt": huge}])
open("huge.jsonl", "w").write('{"prompt": "%s"}' % huge)
resource.setrlimit(resource.RLIMIT_DATA, [psutil.Process().memory_info().data + 2**29] * 2)
sources = [{"prompt": huge}], [{"prompt": [{"role": "user", "content": huge}]}], table, table.to_iterable_dataset()
for source in (*sources, "huge.jsonl", [{"prompt": long}], [{"prompt": "w20", "image": "thin.png"}]):
    with pytest.raises(DataError) as raised:
        harness.fit(tiny_models.tiny_model("llama"), PromptDataModule(source))
    print("refused:", raised.value)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the limit on data is Linux's")
def test_what_is_too_large_is_refused_in_little_memory(monkeypatch):
    Image.new("RGB", (1, 1_000_000)).save("thin.png")
    monkeypatch.setenv("PYTHONPATH", str(Path(harness.__file__).parent), prepend=":")
    done = subprocess.run([sys.executable, "-c", OVERSIZED], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-2000:]
    causes = [*["characters"] * 5, "tokens", "times as long"]
    assert all(cause in line for cause, line in zip(causes, done.stdout.split("refused:")[1:], strict=True)), (
        done.stdout
    )
