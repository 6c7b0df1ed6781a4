"""Reads tool calls that are written as Python, as LFM2 and Olmo 3 write them. Nothing is evaluated."""

import ast
import re
from typing import Any

_NOT_PYTHON = 'a call must be like name(argument="..."), with a name for each argument'
_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_JSON_WORDS = {"true": True, "false": False, "null": None}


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
