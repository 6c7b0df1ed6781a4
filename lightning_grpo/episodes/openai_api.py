"""OpenAI's chat completions as data: what a request may hold, and the shapes of a reply."""

import json
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning_grpo.data.messages import normal_form, too_deep
from lightning_grpo.episodes.episode import Refusal, Turn
from lightning_grpo.episodes.tools import Schemas
from lightning_grpo.errors import require, require_counts
from lightning_grpo.records import Messages

MODEL = "policy"
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_FIELDS = ("content", "name", "tool_calls", "tool_call_id", "reasoning_content")
_UNTRAINABLE = "is not supported: training needs replies that the model samples freely, one a request."


@dataclass(frozen=True, slots=True)
class ChatRequest:
    messages: Messages  # in normal form
    tools: Schemas
    may_call: bool
    max_tokens: float
    stop: list[str]
    stream: bool
    with_usage: bool  # in a stream


def _is_function(item: Any) -> bool:
    function = item.get("function") if isinstance(item, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _messages(given: Any) -> Messages:
    listed = isinstance(given, list) and bool(given) and all(isinstance(message, dict) for message in given)
    require(listed, 'messages must be a list like [{"role": "user", "content": "..."}]. For `prompt`, set chat=True.')
    messages: Messages = []
    names: dict[str | None, str] = {}  # of the tools, by the ids of their calls
    for index, raw in enumerate(given):
        where, calls = f"messages[{index}]", raw.get("tool_calls") or []
        require(str(raw.get("role")) in _ROLES, f"{where} needs one of the roles {', '.join(_ROLES)}.")
        require(isinstance(calls, list) and all(map(_is_function, calls)), f"{where} has a call without a function.")
        texts = [raw.get(name) for name in _FIELDS[1:] if name != "tool_calls"] + [call.get("id") for call in calls]
        require(all(isinstance(text, str | None) for text in texts), f"{where} has a name or an id that is not text.")
        kept = {"role": _ROLES[raw["role"]], "content": ""} | {name: raw[name] for name in _FIELDS if raw.get(name)}
        (message,) = normal_form([kept], where)
        names |= {call.get("id"): call["function"]["name"] for call in calls}
        if message["role"] == "tool" and message.get("tool_call_id") in names:
            message["name"] = names[message.get("tool_call_id")]
        messages.append(message)
    return messages


def chat_request(body: bytes) -> ChatRequest:
    """Sampling settings in the body are ignored: the trainer's hold."""
    try:
        return _checked(json.loads(body))
    except (ValueError, RecursionError) as error:
        raise Refusal(str(error)) from error


def _checked(body: Any) -> ChatRequest:
    require(isinstance(body, dict) and not too_deep(body), "The body must be a JSON object, and not nested so deeply.")
    require(body.get("n") in (None, 1), f"n above 1 {_UNTRAINABLE}")
    require(body.get("tool_choice") in (None, "auto", "none"), f"A forced tool_choice {_UNTRAINABLE}")
    require(body.get("response_format") in (None, {"type": "text"}), f"response_format {_UNTRAINABLE}")
    require(not body.get("functions"), "functions is not supported. Send them as tools.")
    tools, stop = body.get("tools") or [], body.get("stop") or []
    require(isinstance(tools, list) and all(map(_is_function, tools)), "Each of the tools needs a named function.")
    for tool in tools:
        parameters = tool["function"].get("parameters") or {}
        described = isinstance(parameters, dict) and isinstance(parameters.get("properties") or {}, dict)
        require(described, f"The parameters of {tool['function']['name']} must be a JSON schema.")
    stop = stop if isinstance(stop, list) else [stop]
    require(all(isinstance(text, str) and text for text in stop), "stop must be text, or a list of texts.")
    limits = {name: body.get(name) for name in ("max_tokens", "max_completion_tokens")}
    require_counts(1, **limits)
    most = min(filter(None, limits.values()), default=math.inf)
    messages = _messages(body.get("messages"))
    require(not too_deep(messages), "A call's arguments are nested too deeply.")
    with_usage = isinstance(options := body.get("stream_options"), dict) and bool(options.get("include_usage"))
    return ChatRequest(
        messages, tools, body.get("tool_choice") != "none", most, stop, bool(body.get("stream")), with_usage
    )


def completion(turn: Turn) -> dict[str, Any]:
    """Calls' ids come from the seed, since a template may show them to the model. Mistral's takes nine characters."""
    reply, read, written = turn.reply, len(turn.prompt.ids) + len(turn.prefix), len(turn.sampled.ids)
    message: dict[str, Any] = {"role": "assistant", "content": reply.content or (None if reply.calls else "")}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    for index, call in enumerate(reply.calls):
        function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
        call_id = call.get("id", f"{(turn.seed + index) % 16**9:09x}")
        message.setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
    finish = "length" if turn.sampled.truncated else "tool_calls" if reply.calls else "stop"
    return {
        "id": f"chatcmpl-{turn.seed:012x}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": MODEL,
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": finish}],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def chunks(whole: dict[str, Any], with_usage: bool) -> Iterator[dict[str, Any]]:
    """A finished completion as a stream."""
    frame = {name: whole[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    (choice,) = whole["choices"]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
    yield frame | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield frame | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if with_usage:
        yield frame | {"choices": [], "usage": whole["usage"]}


def error(message: str, code: str) -> dict[str, Any]:
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}
