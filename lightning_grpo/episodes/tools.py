"""Reads tool calls out of a model's message, in the forms that the common families write them.

The message is read from left to right, and each call to its end, so that a tag inside an argument stays text.
"""

import ast
import json
import re
from collections.abc import Callable
from typing import Any

from lightning_grpo.data.messages import Schemas, json_or_text, too_deep

_NOT_PYTHON = 'a call must be like name(argument="..."), with a name for each argument'
_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_JSON_WORDS = {"true": True, "false": False, "null": None}
ToolCall = dict[str, Any]  # {"name": ..., "arguments": {...}}
CallParser = Callable[[str], list[ToolCall]]
# Takes the text after a form's opening. Returns its calls and the text after them, or raises ValueError.
Reader = Callable[[str, Schemas], tuple[list[Any], str]]

_NOT_JSON = 'a call must be JSON like {"name": "...", "arguments": {...}}'
_GEMMA_TEXT = r'<\|"\|>(.*?)<\|"\|>'
_QWEN_PAIR = r"\s*<parameter=([^>]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>|</tool_call>))"
_GLM_PAIR = r"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>))"


def _as_python(piece: re.Match[str]) -> str:
    """A tool's name may hold a hyphen, and a model's string a line break or a lone backslash. Python's may not."""
    if piece["name"]:
        return repr(piece["name"])
    escaped = re.sub(r"""(\\[\\'"bfnrtu])|\\""", lambda escape: escape[1] or r"\\", piece[0])
    return escaped.replace("\n", r"\n").replace("\r", r"\r")


def _value(node: ast.expr | None) -> Any:
    """Takes only what JSON can hold."""
    match node:
        case ast.Constant(str() | int() | float() | None as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.Name(word) if word in _JSON_WORDS:
            return _JSON_WORDS[word]
        case ast.List(items) | ast.Tuple(items):
            return list(map(_value, items))
        case ast.Dict(keys, values):
            return {str(_value(key)): _value(item) for key, item in zip(keys, values, strict=True)}
    raise ValueError(_NOT_PYTHON)


def _calls(node: ast.AST) -> list[Any]:
    match node:
        case ast.Module(items) | ast.Expr(ast.List(items) | ast.Tuple(items)):
            return [call for item in items for call in _calls(item)]
        case ast.Expr(inner):
            return _calls(inner)
        case ast.Call(ast.Constant(str(name)), [], keywords) if all(keyword.arg for keyword in keywords):
            return [{"name": name, "arguments": {keyword.arg: _value(keyword.value) for keyword in keywords}}]
        case ast.Dict():
            return [_value(node)]
    raise ValueError(_NOT_PYTHON)


def split_at_closer(text: str, closer: str, string: str) -> tuple[str, str]:
    """The text before and after the first closing tag that is in no string. `string` is the pattern of one."""
    for piece in re.finditer(f"{string}|{re.escape(closer)}", text, re.DOTALL):
        if piece[0] == closer:
            return text[: piece.start()], text[piece.end() :]
    raise ValueError(f"a call must end with {closer}, after the end of its last string")


def python_calls(text: str, closer: str) -> tuple[list[Any], str]:
    """The calls before the closing tag, and the text after it. Raises ValueError for a malformed one."""
    block, rest = split_at_closer(text, closer, _TEXT)
    source = re.sub(rf"{_TEXT}|(?P<name>[\w.-]+)(?=\()", _as_python, block.strip(), flags=re.DOTALL)
    try:
        return _calls(ast.parse(source)), rest
    except (SyntaxError, RecursionError, MemoryError) as error:  # the parser has the last two for deep nesting
        raise ValueError(_NOT_PYTHON) from error


def checked(call: Any) -> ToolCall:
    """Only Mistral's models write an id, which the result must repeat."""
    if isinstance(call, dict) and isinstance((call := call.get("function", call)), dict):
        name = call.get("name")
        arguments = json_or_text(call.get("arguments", call.get("parameters", {})))
        if isinstance(name, str) and isinstance(arguments, dict) and not too_deep(arguments):
            own_id = {"id": call["id"]} if re.fullmatch("[a-zA-Z0-9]{9}", str(call.get("id"))) else {}
            return {"name": name, "arguments": arguments, **own_id}
    raise ValueError(_NOT_JSON)


def _leading_json(text: str) -> tuple[Any, str]:
    """The JSON value that the text begins with, and what follows it."""
    text = text.lstrip()
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(_NOT_JSON) from error
    return value, text[end:]


def _typed(text: str, schema: Any) -> Any:
    """A value between tags has no quotes, so only its declared type tells the text 3.10 from a number."""
    schema = schema if isinstance(schema, dict) else {}
    choices = [schema, *schema["anyOf"]] if isinstance(schema.get("anyOf"), list) else [schema]
    kinds = " ".join(str(choice.get("type")) for choice in choices if isinstance(choice, dict))
    word = text.strip().lower()
    if word in ("none", "null") and ("null" in kinds or schema.get("nullable")):
        return None
    if "string" in kinds:
        return text
    return word == "true" if word in ("true", "false") else json_or_text(text)


def _tagged_arguments(name: str, text: str, pair: str, tools: Schemas) -> tuple[ToolCall, str]:
    declared = (f for tool in tools if (f := tool.get("function", tool)).get("name") == name)
    types = next(((f.get("parameters") or {}).get("properties") for f in declared), None) or {}
    arguments = {}
    while found := re.match(pair, text, re.DOTALL):
        arguments[found[1]] = _typed(found[2], types.get(found[1]))
        text = text[found.end() :]
    return {"name": name, "arguments": arguments}, text


def _tagged(text: str, tools: Schemas) -> tuple[list[Any], str]:
    """JSON as Qwen3 writes it, or the tags of Qwen3.5 or of GLM."""
    if named := re.match(r"\s*<function=([^>]+)>", text):
        call, rest = _tagged_arguments(named[1], text[named.end() :], _QWEN_PAIR, tools)
    elif named := re.match(r"\s*([\w.-]+)(?=\s*(?:<arg_key>|</tool_call>))", text):
        call, rest = _tagged_arguments(named[1], text[named.end() :], _GLM_PAIR, tools)
    else:
        call, rest = _leading_json(text)
    if not (closed := re.match(r"\s*(?:</function>)?\s*</tool_call>", rest)):
        raise ValueError("a <tool_call> is not closed where its arguments end")
    return [call], rest[closed.end() :]


def _gemma(text: str, _: Schemas) -> tuple[list[Any], str]:
    """JSON with bare keys, and with a token for its quotes."""

    def as_json(piece: re.Match[str]) -> str:
        content = piece[1] if piece[2] is None else piece[2]
        return piece[0] if content is None else json.dumps(content)

    block, rest = split_at_closer(text, "<tool_call|>", _GEMMA_TEXT)
    if not (call := re.fullmatch(r"call:([^{\s]+)(.*)", block, re.DOTALL)):
        raise ValueError("a call must be like <|tool_call>call:name{...}<tool_call|>")
    pieces = rf'{_GEMMA_TEXT}|"(?:[^"\\]|\\.)*"|([\w$.-]+)(?=\s*:)'
    return [{"name": call[1], "arguments": re.sub(pieces, as_json, call[2], flags=re.DOTALL)}], rest


def _harmony(text: str, _: Schemas) -> tuple[list[Any], str]:
    if not (named := re.match(r"([^\s<]+).*?<\|message\|>", text, re.DOTALL)):
        raise ValueError(_NOT_JSON)
    arguments, rest = _leading_json(text[named.end() :])
    return [{"name": named[1], "arguments": arguments}], rest


def _listed(text: str, _: Schemas) -> tuple[list[Any], str]:
    calls, rest = _leading_json(text)
    return calls if isinstance(calls, list) else [calls], rest


def _mistral(text: str, tools: Schemas) -> tuple[list[Any], str]:
    if not (named := re.match(r"\s*([^[\s]+)(?:\[CALL_ID\](\w*))?\[ARGS\]", text)):
        return _listed(text, tools)
    arguments, rest = _leading_json(text[named.end() :])
    return [{"name": named[1], "id": named[2], "arguments": arguments}], rest


def _bare(text: str, _: Schemas) -> tuple[list[Any], str]:
    call, rest = _leading_json(text)
    if rest.strip():
        raise ValueError(_NOT_JSON)
    return [call], ""


# By what opens a call: Qwen and GLM, Gemma 4, gpt-oss, Mistral, Granite 3, LFM2, Olmo 3 and Llama 3.
_FORMS: dict[str, Reader] = {
    "<tool_call>": _tagged,
    r"<\|tool_call>": _gemma,
    r"(?:^|<\|start\|>assistant|<\|channel\|>\w+)\s*to=functions\.": _harmony,
    r"\[TOOL_CALLS\]": _mistral,
    r"<\|tool_call\|>": _listed,
    r"<\|tool_call_start\|>": lambda text, _: python_calls(text, "<|tool_call_end|>"),
    r"<function_calls>(?=\s*[\w.-]+\()": lambda text, _: python_calls(text, "</function_calls>"),
    r'^\s*(?:<\|python_tag\|>)?\s*(?=\{\s*"(?:name|type|arguments|parameters|function)")'
    r'(?=.*"name"\s*:)(?=.*"(?:arguments|parameters)"\s*:)': _bare,
}
_READERS = list(_FORMS.values())
_REASONING_END = r"</think>|\[/THINK\]|<channel\|>"
_REASONING = re.compile(rf"\s*(?:<think>|\[THINK\]|<\|channel>).*?(?:{_REASONING_END})", re.DOTALL)
_TAG = re.compile("|".join([*(f"({form})" for form in _FORMS), _REASONING_END]), re.DOTALL)


def split_calls(text: str, tools: Schemas = ()) -> tuple[str, list[ToolCall]]:
    """What comes before the first call, and the calls. One inside the model's reasoning is none."""
    before = text
    calls: list[ToolCall] = []
    fault: ValueError | None = None
    reasoning = _REASONING.match(text)
    answer = text[reasoning.end() :] if reasoning else text
    position = 0
    while tag := _TAG.search(answer, position):
        rest = answer[tag.end() :]
        if tag.lastindex is None:  # all so far was reasoning, which the prompt may have opened
            before = text
            calls = []
            fault = None
            answer = rest
            position = 0
            continue
        if not calls:
            before = text[: len(text) - len(answer) + tag.start()]
        try:
            found, rest = _READERS[tag.lastindex - 1](rest, tools)
            calls += map(checked, found)
        except ValueError as error:
            fault = fault or error
        position = max(len(answer) - len(rest), tag.start() + 1)
    if fault is not None:
        raise fault
    return before if calls else text, calls


def parse_tool_calls(text: str) -> list[ToolCall]:
    """Reads the calls of the common model families. Raises ValueError for a malformed one."""
    return split_calls(text)[1]
