"""Reads tool calls out of a model's message, in the forms that the common families write them."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from transformers.utils.chat_parsing import parse_response

from lightning_grpo.data.messages import json_or_text, too_deep

ToolCall = dict[str, Any]  # {"name": ..., "arguments": {...}}
Schemas = Sequence[dict[str, Any]]

_GEMMA_CALL = {
    "open_pattern": r"<\|tool_call>call:(?P<name>[^{\s]+)",
    "close": "<tool_call|>",
    "repeats": True,
    "content": "json",
    "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
    "transform": {"name": "{name}", "arguments": "{content}"},
}


def checked(call: Any) -> ToolCall:
    """Only Mistral's models write an id, which the result must repeat."""
    if isinstance(call, dict) and isinstance((call := call.get("function", call)), dict):
        name, arguments = call.get("name"), json_or_text(call.get("arguments", call.get("parameters", {})))
        if isinstance(name, str) and isinstance(arguments, dict) and not too_deep(arguments):
            own_id = {"id": call["id"]} if re.fullmatch("[a-zA-Z0-9]{9}", str(call.get("id"))) else {}
            return {"name": name, "arguments": arguments, **own_id}
    raise ValueError('a call must be JSON like {"name": "...", "arguments": {...}}')


def _typed(text: str, schema: Any) -> Any:
    """A `<parameter>` has no quotes, so only its declared type tells the text 3.10 from a number."""
    choices = [schema, *schema.get("anyOf", ())] if isinstance(schema, dict) else []
    kinds = " ".join(str(choice.get("type")) for choice in choices if isinstance(choice, dict))
    word = text.strip().lower()
    if word in ("none", "null") and ("null" in kinds or (choices and schema.get("nullable"))):
        return None
    if "string" in kinds:
        return text
    return word == "true" if word in ("true", "false") else json_or_text(text)


def _tagged(text: str, tools: Schemas) -> list[Any]:
    def one(body: str) -> Any:
        if not (function := re.match(r"\s*<function=([^>]+)>", body)):
            return json_or_text(body)
        declared = (f for tool in tools if (f := tool.get("function", tool)).get("name") == function[1])
        types = next(((f.get("parameters") or {}).get("properties") for f in declared), None) or {}
        pairs = re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", body, re.DOTALL)
        return {"name": function[1], "arguments": {name: _typed(value, types.get(name)) for name, value in pairs}}

    blocks = text.split("<tool_call>")[1:]
    if not all("</tool_call>" in block for block in blocks):
        raise ValueError("a <tool_call> is not closed")
    return [one(block.partition("</tool_call>")[0]) for block in blocks]


def _gemma(text: str, _: Schemas) -> list[Any]:
    form = {"start_anchor": "<|turn>model\n", "fields": {"calls": _GEMMA_CALL}}
    return parse_response(text, form, prefix="").get("calls") or [None]


def _harmony(text: str, _: Schemas) -> list[Any]:
    found = re.findall(r"to=functions\.([^\s<]+).*?<\|message\|>(.*?)(?:<\|call\|>|<\|end\|>|$)", text, re.DOTALL)
    return [{"name": name, "arguments": arguments} for name, arguments in found] or [None]


def _mistral(text: str, _: Schemas) -> list[Any]:
    calls = []
    for block in text.split("[TOOL_CALLS]")[1:]:
        if named := re.fullmatch(r"\s*([^[\s]+)(?:\[CALL_ID\](\w*))?\[ARGS\](.*)", block, re.DOTALL):
            calls.append(dict(zip(("name", "id", "arguments"), named.groups(), strict=True)))
        else:
            calls += listed if isinstance(listed := json_or_text(block), list) else [listed]
    return calls


def _bare(text: str, _: Schemas) -> list[Any]:
    return [json_or_text(text.strip().removeprefix("<|python_tag|>"))]


# By what begins the first call: Qwen, Gemma 4, gpt-oss, Mistral and Llama 3.
_FORMS: dict[str, Callable[[str, Schemas], list[Any]]] = {
    "<tool_call>": _tagged,
    r"<\|tool_call>": _gemma,
    r"(?:^|<\|start\|>assistant|<\|channel\|>\w+)\s*to=functions\.": _harmony,
    r"\[TOOL_CALLS\]": _mistral,
    r'^\s*(?:<\|python_tag\|>)?\s*\{(?=.*"name"\s*:)(?=.*"(?:arguments|parameters)"\s*:)'
    r'\s*"(?:name|type|arguments|parameters|function)"': _bare,
}


def split_calls(text: str, tools: Schemas = ()) -> tuple[str, list[ToolCall]]:
    """What comes before the first call, and the calls. One inside the model's reasoning is none."""
    answer = re.split(r"</think>|\[/THINK\]|<channel\|>", text)[-1]
    found = [(match.start(), read) for form, read in _FORMS.items() if (match := re.search(form, answer, re.DOTALL))]
    if not found:
        return text, []
    start, read = min(found, key=lambda pair: pair[0])
    try:
        return text[: len(text) - len(answer) + start], list(map(checked, read(answer[start:], tools)))
    except RecursionError as error:
        raise ValueError("its arguments are nested too deeply") from error


def parse_tool_calls(text: str) -> list[ToolCall]:
    """Reads the calls of Qwen, Llama 3, Gemma 4, gpt-oss and Mistral. Raises ValueError for a malformed one."""
    return split_calls(text)[1]
