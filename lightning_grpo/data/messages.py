"""The normal form of a chat, whichever way it was written down, and of the marks around a model's reasoning."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_grpo.errors import DataError
from lightning_grpo.records import Messages

Schemas = Sequence[dict[str, Any]]  # of tools
MAX_DEPTH = 64  # far below what templates, copies and logs can recurse through
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_PROMPT_HINT = 'A prompt is a string, or a list of messages like {"role": "user", "content": "..."}.'
# Each opening with its closing. After the first: Magistral, Gemma 4, Seed-OSS, Command A, Kimi-VL, Apertus and gpt-oss.
TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "◁think▷": "◁/think▷",
    "<|inner_prefix|>": "<|inner_suffix|>",
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
}
# Muse and Inkling reason in a message of its own, which ends as any other does.
_OWN_MESSAGE = re.compile(
    r"(?: ?to=self<\|message\|>|<\|content_thinking\|>)(.*?)(<\|eom\|>|<\|end_message\|>|\Z)", re.DOTALL
)
_AROUND_A_REPLY = re.compile(
    r"<\|(?:START_RESPONSE|END_RESPONSE|message_model|content_text|end_message)\|>"
    r"|(?:<\|start\|>assistant)? ?to=user<\|message\|>|<\|turn>model\n"
)
# gpt-oss writes messages to channels, and only the final channel holds its answer.
_CHANNEL = re.compile(r"<\|channel\|>(\w*)(?:[^<]|<\|constrain\|>)*(?:<\|message\|>)?")
_BETWEEN_CHANNELS = re.compile(r"<\|start\|>assistant|<\|end\|>|<\|return\|>|</?think>")


def json_or_text(text: Any) -> Any:
    """The value that a JSON text holds. Anything else is returned as it is."""
    try:
        return json.loads(text) if isinstance(text, str) else text
    except (ValueError, RecursionError):
        return text


def too_deep(value: object, levels: int = MAX_DEPTH) -> bool:
    """Whether more than so many lists and objects stand inside each other. It does not recurse."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(levels):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    return bool(level)


def without_nulls(value: Any) -> Any:
    """The value without keys that are None. Arrow gives each object of a column every key that any of them has."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def is_image(part: dict[str, Any]) -> bool:
    return part.get("type") in ("image", "image_url")


def parts_of(message: dict[str, Any]) -> list[dict[str, Any]]:
    """The parts of a message's content. Content that is a string has none."""
    content = message.get("content")
    return content if isinstance(content, list) else []


def text_of(message: dict[str, Any]) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(str(part.get("text", "")) for part in content)


def ends_with_reply(prompt: str | Messages) -> bool:
    return not isinstance(prompt, str) and prompt[-1]["role"] == "assistant"


def reply_text(message: dict[str, Any]) -> str:
    """A message's text, and then its call as JSON. Several calls make a JSON list."""
    calls = message.get("tool_calls")
    if not calls:
        return text_of(message)
    if isinstance(calls, list):
        functions = [call.get("function", call) if isinstance(call, Mapping) else call for call in calls]
        calls = functions[0] if len(functions) == 1 else functions
    written = calls if isinstance(calls, str) else json.dumps(calls, ensure_ascii=False, default=str)
    return "\n".join(filter(None, (text_of(message), written)))


def _normal_call(call: Any) -> Any:
    """A tool call with its arguments as an object, as chat templates want them. OpenAI's API has them as text."""
    if not isinstance(call, Mapping):
        return call
    if "function" in call:
        return {**call, "function": _normal_call(call["function"])}
    arguments = json_or_text(call.get("arguments") or {})
    return {**call, "arguments": arguments} if isinstance(arguments, dict) else call


def _normal_part(part: Any, where: str) -> dict[str, Any]:
    part = without_nulls(part) if isinstance(part, Mapping) else {"text": part}
    if isinstance(part.get("text"), str) and not is_image(part):
        return part | {"type": "text"}
    if not (is_image(part) or "image" in part):
        raise DataError(f'{where}: {part!r:.80} is neither text nor an image. Write {{"type": "text", "text": "..."}}.')
    return part


def _from_sharegpt(speaker: str, value: object) -> dict[str, Any]:
    """The message for a ShareGPT turn's `from` and `value`."""
    role = _SHAREGPT_ROLES.get(speaker, speaker)
    if speaker != "function_call":
        return {"role": role, "content": value}
    called = json_or_text(value)
    functions = called if isinstance(called, list) else [called]
    calls = [{"type": "function", "function": function} for function in functions]
    return {"role": role, "content": "", "tool_calls": calls}


def _normal_message(given: object, where: str) -> dict[str, Any]:
    message = {}
    if isinstance(given, Mapping):
        message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message:
        speaker = message.pop("from", None)
        if isinstance(speaker, str):
            message |= _from_sharegpt(speaker, message.pop("value", None))
    if isinstance(message.get("content"), list):
        message["content"] = [_normal_part(part, where) for part in message["content"]]
    calls = json_or_text(message.get("tool_calls"))
    if isinstance(calls, list) and calls:
        message["tool_calls"] = list(map(_normal_call, calls))
    content = message.get("content", "" if calls else None)  # a message with calls needs no content
    if not message.get("role") or not isinstance(content, str | list):
        raise DataError(f"{where}: {given!r:.80} is not a message. {_PROMPT_HINT}")
    return message


def normal_form(prompt: object, where: str) -> Messages:
    """A chat in the form of transformers, from that form, OpenAI's or ShareGPT's."""
    if not isinstance(prompt, list | tuple):
        raise DataError(f"{where}: the prompt is a {type(prompt).__name__}. {_PROMPT_HINT}")
    return [_normal_message(message, where) for message in prompt]


def tool_schemas(cell: object) -> list[dict[str, Any]]:
    """The schemas in a `tools` cell, as objects or as JSON. A cell that holds anything else has none."""
    listed = json_or_text(cell)
    if not isinstance(listed, list | tuple):
        return []
    tools = list(map(json_or_text, listed))
    are_schemas = all(isinstance(tool, dict) and tool.keys() & {"function", "name"} for tool in tools)
    return list(map(_wrapped_tool, tools)) if are_schemas else []


def _wrapped_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool's schema in the form that chat templates expect. ShareGPT lists bare functions."""
    if "function" in tool:
        return {"type": "function"} | tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def as_chat(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def with_think_tags(text: str) -> str:
    """The text, with any model's marks for reasoning replaced by `<think>` and `</think>`."""
    if "<|channel|>" in text:
        text = _BETWEEN_CHANNELS.sub("", text)
        return _CHANNEL.sub(lambda header: "</think>" if header[1] == "final" else "<think>", text)
    for opening, closing in TAGS.items():
        text = text.replace(opening, "<think>").replace(closing, "</think>")
    text = _OWN_MESSAGE.sub(lambda message: f"<think>{message[1]}{message[2] and '</think>'}", text)
    return _AROUND_A_REPLY.sub("", text)


def opened_reasoning(prompt: str) -> str:
    """The end of a prompt whose template has opened the model's reasoning, or else nothing."""
    for opening in TAGS:
        if prompt.rstrip().endswith(opening):
            return prompt[prompt.rfind(opening) :]
    return ""


def after_reasoning(completion: str, prefill: object = "") -> str:
    """What follows the reasoning: nothing, while that is still open. The prefill may have opened it."""
    _, closed, answer = with_think_tags(completion).rpartition("</think>")
    opened_by_prefill = "<think>" in with_think_tags(str(prefill)).rpartition("</think>")[2]
    if "<think>" in answer or (opened_by_prefill and not closed):
        return ""
    return answer
