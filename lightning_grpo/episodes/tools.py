"""Reads tool calls out of a model's message, and runs them."""

import asyncio
import inspect
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from lightning_grpo.data.messages import json_or_text
from lightning_grpo.errors import Blame, RewardError

ToolCall = dict[str, Any]  # {"name": ..., "arguments": {...}}


def _one_call(body: str) -> ToolCall:
    if tagged := re.match(r"\s*<function=([^>]+)>", body):
        pairs = re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", body, re.DOTALL)
        return {"name": tagged[1], "arguments": {name: json_or_text(value) for name, value in pairs}}
    call = json_or_text(body)
    if isinstance(call, dict) and isinstance(call.get("name"), str):
        arguments = call.get("arguments", call.get("parameters", {}))
        arguments = json_or_text(arguments)
        if isinstance(arguments, dict):
            return {"name": call["name"], "arguments": arguments}
    raise ValueError('a call must be JSON like {"name": "...", "arguments": {...}}')


def parse_tool_calls(text: str) -> list[ToolCall]:
    """Reads `<tool_call>` blocks, in JSON or in `<function=...>` form, or a message that is one JSON call.

    Raises ValueError for a malformed call.
    """
    text = text.rpartition("</think>")[2].strip()
    if "<tool_call>" in text:
        blocks = text.split("<tool_call>")[1:]
        if not all("</tool_call>" in block for block in blocks):
            raise ValueError("a <tool_call> is not closed")
        return [_one_call(block.partition("</tool_call>")[0]) for block in blocks]
    bare = text.removeprefix("<|python_tag|>")
    return [_one_call(bare)] if re.match(r'\{\s*"name"', bare) and re.search('"(arguments|parameters)"', bare) else []


def start(culprit: str, work: Callable[[], Any]) -> Future[Any]:
    """Runs a user's code in a daemon thread: one that hangs can be left behind, and does not block the exit."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            with Blame(culprit):
                result = work()
                future.set_result(asyncio.run(result) if inspect.iscoroutine(result) else result)
        except RewardError as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
