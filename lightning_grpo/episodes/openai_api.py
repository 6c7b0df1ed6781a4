"""OpenAI's chat completions as data: what a request may hold, and the shapes of a reply."""

import inspect
import json
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from lightning_grpo.data.messages import Schemas, is_image, normal_form, parts_of, too_deep
from lightning_grpo.episodes.episode import Refusal, Turn
from lightning_grpo.errors import require, require_counts
from lightning_grpo.records import Messages

MODEL = "policy"
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_LABELS = ("name", "tool_call_id", "reasoning_content")
# Templates and their checks take time that grows with the square of some of these.
MAX_COUNTS = {"messages": 2048, "tool calls": 2048, "tools": 1024, "images": 512, "stop strings": 64}
MAX_STOP_BYTES = 1024
# These would steer transformers, and not the template.
_NO_SWITCHES = {"messages", *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters} - {"documents"}

# A field that is in none of these is refused, unless it is empty.
_HONOURED = {"messages", "tools", "tool_choice", "max_tokens", "max_completion_tokens", "stop", "stream", "n"}
_HONOURED |= {"stream_options", "chat_template_kwargs", "reasoning_effort"}
_HONOURED_IN_MESSAGE = {"role", "content", "tool_calls", "reasoning", *_LABELS}
_ONLY_VALUES = {"response_format": {"type": "text"}, "modalities": ["text"], "parallel_tool_calls": True}
# The trainer's own sampling holds, or the gradient would be wrong.
_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "seed", "logprobs", "top_logprobs"}
_SAMPLING |= {"frequency_penalty", "presence_penalty", "repetition_penalty"}
# These are for a provider's or a client's records, and change no reply.
_RECORDS = {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "id", "annotations", "parsed"}
_RECORDS |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control"}
_RECORDS |= {"provider_specific_fields"}


@dataclass(frozen=True, slots=True)
class ChatRequest:
    messages: Messages  # in normal form
    tools: Schemas
    may_call: bool
    must_call: list[str]  # the names of the tools of which it must call one
    template_kwargs: dict[str, Any]
    max_tokens: float
    stop: list[str]
    stream: bool
    with_usage: bool  # in a stream


def _is_function(item: Any) -> bool:
    function = item.get("function") if isinstance(item, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str) and "function" not in function


def _require_few(what: str, count: int) -> None:
    require(count <= MAX_COUNTS[what], f"A request may have {MAX_COUNTS[what]} {what}, and this has {count}.")


def _require_known(fields: dict[str, Any], known: set[str], where: str) -> None:
    for name, value in fields.items():
        asks_nothing = value in (None, "", [], {}, _ONLY_VALUES.get(name))
        if not (asks_nothing or name in known or name in _RECORDS):
            raise Refusal(f"{where}: {name:.80}={json.dumps(value):.80} is not supported in training. Leave it out.")


def image_urls(message: dict[str, Any]) -> list[Any]:
    urls = [part.get("image_url") for part in parts_of(message) if is_image(part)]
    return [url.get("url") if isinstance(url, dict) else url for url in urls]


def _part(part: dict[str, Any]) -> dict[str, Any]:
    """Text or an image's address, and nothing else that a processor might act on."""
    if part.get("type") == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    url = part.get("image_url")
    return {"type": "image_url", "image_url": {"url": url.get("url") if isinstance(url, dict) else url}}


def _message(raw: dict[str, Any], where: str) -> dict[str, Any]:
    _require_known(raw, _HONOURED_IN_MESSAGE, where)
    raw = raw | {"reasoning_content": raw.get("reasoning_content") or raw.get("reasoning")}
    calls = raw.get("tool_calls") or []
    require(str(raw.get("role")) in _ROLES, f"{where} needs one of the roles {', '.join(_ROLES)}.")
    require(isinstance(calls, list) and all(map(_is_function, calls)), f"{where} has a call without a function.")
    texts = [*map(raw.get, _LABELS), *(call.get("id") for call in calls)]
    are_texts = all(isinstance(text, str | None) for text in texts)
    require(are_texts, f"{where} has a name, an id or reasoning that is not text.")
    arguments = [call["function"].get("arguments") for call in calls]
    require(all(isinstance(some, str | dict | None) for some in arguments), f"{where} has arguments that are not JSON.")
    kept = {name: raw[name] for name in ("content", "tool_calls", *_LABELS) if raw.get(name)}
    (message,) = normal_form([{"role": _ROLES[raw["role"]], "content": ""} | kept], where)
    if isinstance(message["content"], list):
        message["content"] = list(map(_part, message["content"]))
    return message


def _pair_results(messages: Messages, start: int) -> None:
    """Puts the results of the message at `start` in the order of its calls, since most templates show no ids."""
    calls = messages[start]["tool_calls"]
    ids = [call.get("id") for call in calls]
    order = {call_id: number for number, call_id in enumerate(ids)}
    places = []
    for index in range(start + 1, len(messages)):
        if messages[index]["role"] == "assistant" or "tool_calls" in messages[index]:
            break
        if messages[index]["role"] == "tool":
            places.append(index)
    results = [messages[index] for index in places]
    answered = {result.get("tool_call_id") for result in results}
    if len(order) < len(ids) or None in order:  # only their order can pair them
        for call, result in zip(calls, results, strict=False):
            result["name"] = call["function"]["name"]
        return
    if not answered <= order.keys():
        return
    skipped = [call_id for call_id in ids[: len(answered)] if call_id not in answered]
    require(not skipped, f"The calls {skipped} of messages[{start}] have no result. Send a tool message for each.")
    for index, result in zip(places, sorted(results, key=lambda one: order[one["tool_call_id"]]), strict=True):
        messages[index] = result


def _messages(given: Any) -> Messages:
    listed = isinstance(given, list) and bool(given) and all(isinstance(message, dict) for message in given)
    require(listed, 'messages must be a list like [{"role": "user", "content": "..."}]. For `prompt`, set chat=True.')
    _require_few("messages", len(given))
    messages = [_message(raw, f"messages[{index}]") for index, raw in enumerate(given)]
    _require_few("tool calls", sum(len(message.get("tool_calls", ())) for message in messages))
    _require_few("images", sum(len(image_urls(message)) for message in messages))
    require(not too_deep(messages), "A call's arguments are nested too deeply.")
    names: dict[str | None, str] = {}  # of the tools, by the ids of their calls
    for message in messages:
        names |= {call.get("id"): call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool" and message.get("tool_call_id") in names:
            message["name"] = names[message.get("tool_call_id")]
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            _pair_results(messages, index)
    return messages


def _tools(given: Any) -> Schemas:
    require(isinstance(given, list) and all(map(_is_function, given)), "Each of the tools needs one named function.")
    _require_few("tools", len(given))
    for tool in given:
        parameters = tool["function"].get("parameters") or {}
        described = isinstance(parameters, dict) and isinstance(parameters.get("properties") or {}, dict)
        require(described, f"The parameters of {tool['function']['name']} must be a JSON schema.")
    return given


def _must_call(choice: Any, tools: Schemas) -> list[str]:
    if choice in (None, "auto", "none"):
        return []
    require(choice == "required" or _is_function(choice), "tool_choice must be auto, none, required or a function.")
    names = [tool["function"]["name"] for tool in tools]
    names = [name for name in names if choice == "required" or name == choice["function"]["name"]]
    require(bool(names), "tool_choice asks for a function that is not among the request's tools.")
    return names


def _stops(given: Any) -> list[str]:
    stops = given if isinstance(given, list) else [given]
    _require_few("stop strings", len(stops))
    require(all(isinstance(text, str) and text for text in stops), "stop must be text, or a list of texts.")
    short = all(len(text.encode()) <= MAX_STOP_BYTES for text in stops)
    require(short, f"A stop string may have {MAX_STOP_BYTES} bytes.")
    return stops


def _template_kwargs(body: dict[str, Any]) -> dict[str, Any]:
    """As in vLLM's server, an effort also turns thinking on or off, for templates that have only that switch."""
    given = body.get("chat_template_kwargs") or {}
    require(isinstance(given, dict), "chat_template_kwargs must be a JSON object.")
    refused = sorted(given.keys() & _NO_SWITCHES)
    require(not refused, f"chat_template_kwargs must not set {', '.join(refused)}.")
    effort = body.get("reasoning_effort")
    require(isinstance(effort, str | None), "reasoning_effort must be text.")
    return given if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"} | given


def chat_request(body: bytes) -> ChatRequest:
    """Raises Refusal for a body that is malformed, or asks for what the endpoint does not do."""
    try:
        return _checked(json.loads(body))
    except (ValueError, RecursionError) as error:
        raise Refusal(str(error)) from error


def _checked(body: Any) -> ChatRequest:
    require(isinstance(body, dict) and not too_deep(body), "The body must be a JSON object, and not nested so deeply.")
    require(body.get("n") in (None, 1), "n above 1 is not supported in training. Send a request for each reply.")
    moot = set() if body.get("tools") else {"parallel_tool_calls"}
    _require_known(body, _HONOURED | _SAMPLING | moot, "The request")
    limits = {name: body.get(name) for name in ("max_tokens", "max_completion_tokens")}
    require_counts(1, **limits)
    messages = _messages(body.get("messages"))
    tools = _tools(body.get("tools") or [])
    must_call = _must_call(body.get("tool_choice"), tools)
    begun = messages[-1]["role"] == "assistant"
    require(not (must_call and begun), "A forced tool_choice begins the reply, so the last message must not.")
    return ChatRequest(
        messages=messages,
        tools=tools,
        may_call=body.get("tool_choice") != "none",
        must_call=must_call,
        template_kwargs=_template_kwargs(body),
        max_tokens=min(filter(None, limits.values()), default=math.inf),
        stop=_stops(body.get("stop") or []),
        stream=bool(body.get("stream")),
        with_usage=isinstance(options := body.get("stream_options"), dict) and bool(options.get("include_usage")),
    )


def completion(turn: Turn) -> dict[str, Any]:
    """Calls' ids come from the seed, since a template may show them to the model. Mistral's takes nine characters."""
    reply = turn.reply
    read = turn.context_length
    written = len(turn.sampled.ids)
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
