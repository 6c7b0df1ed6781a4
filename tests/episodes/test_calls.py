"""Reading calls out of a message."""

import json

import pytest

from lightning_grpo.episodes.tools import parse_tool_calls, split_calls

FORMS = {
    "qwen3": lambda text: f'<tool_call>\n{{"name": "save", "arguments": {{"text": {json.dumps(text)}}}}}\n</tool_call>',
    "qwen3.5": lambda text: f"<tool_call><function=save><parameter=text>\n{text}\n</parameter></function></tool_call>",
    "glm": lambda text: f"<tool_call>save\n<arg_key>text</arg_key>\n<arg_value>{text}</arg_value>\n</tool_call>",
    "gemma": lambda text: f'<|tool_call>call:save{{text:<|"|>{text}<|"|>}}<tool_call|>',
    "gpt-oss": lambda text: f'<|channel|>commentary to=functions.save json<|message|>{{"text": {json.dumps(text)}}}',
    "mistral": lambda text: f'[TOOL_CALLS]save[ARGS]{{"text": {json.dumps(text)}}}',
    "granite": lambda text: f'<|tool_call|>[{{"name": "save", "arguments": {{"text": {json.dumps(text)}}}}}]',
    "lfm2": lambda text: f"<|tool_call_start|>[save(text={text!r})]<|tool_call_end|>",
    "olmo": lambda text: f"<function_calls>save(text={json.dumps(text)})</function_calls>",
    "llama": lambda text: f'{{"name": "save", "parameters": {{"text": {json.dumps(text)}}}}}',
}
TAGS = ["</think>", "<think>", "[/THINK]", "<channel|>", "<tool_call>", "</tool_call>", "</parameter>", "</function>"]
TAGS += ["</arg_value>", "<tool_call|>", "<|tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|end|>", "<|call|>"]
TAGS += ["<|tool_call_end|>", "</function_calls>", "{a:1,b:'\"}", "f(x=1)", "\\n\n"]


@pytest.mark.parametrize("form", FORMS)
def test_a_tag_inside_an_argument_is_text(form):
    for text in (f"split on {tag} first" for tag in TAGS):
        written, call = FORMS[form](text), {"name": "save", "arguments": {"text": text}}
        for reasoning in ("", "<think>Hm.</think>", f"Perhaps {FORMS[form]('draft')} or <tool_call>?</think>"):
            assert split_calls(reasoning + written) == (reasoning, [call])
        assert form == "llama" or parse_tool_calls(written * 2) == [call] * 2
        assert parse_tool_calls(f"{written}</think>No need.") == []


def test_calls_in_python_keep_their_types():
    text = "[get-weather(days=-3, hot=False, at={\"x\": [1.5, null]}, note='a\nb \\d'), a.b()]"
    arguments = {"days": -3, "hot": False, "at": {"x": [1.5, None]}, "note": "a\nb \\d"}
    calls = [{"name": "get-weather", "arguments": arguments}, {"name": "a.b", "arguments": {}}]
    assert parse_tool_calls(f"<|tool_call_start|>{text}<|tool_call_end|>") == calls


@pytest.mark.parametrize("call", ["f(1)", "f(x=open('a'))", "f(**x)", "f(x=b'')", "f(x=", "f(x=" + "[" * 900 + ")"])
def test_python_that_is_no_plain_call_is_malformed(call):
    with pytest.raises(ValueError, match="a name for each argument"):
        parse_tool_calls(f"<|tool_call_start|>[{call}]<|tool_call_end|>")


def test_an_odd_schema_does_not_keep_a_call_from_being_read():
    tool = {"name": "save", "parameters": {"properties": {"text": {"anyOf": 5}}}}
    assert split_calls(FORMS["glm"]("3"), [tool])[1] == [{"name": "save", "arguments": {"text": 3}}]
