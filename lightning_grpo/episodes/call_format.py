"""How a chat template writes a tool call: whether that can be read, and the tokens that open one."""

from collections.abc import Sequence
from typing import Any

from lightning_grpo.episodes.chat import Chat
from lightning_grpo.episodes.tools import parse_tool_calls
from lightning_grpo.errors import DataError, require
from lightning_grpo.ops.prefix_tree import common_length
from lightning_grpo.records import Row

_NAME = "lightning_grpo_tool"
_QUESTION = "lightning-grpo-question"
_ARGUMENTS = {"text": "Hello"}
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Any text."}}}
ANY_TOOL = {"type": "function", "function": {"name": _NAME, "description": "Acts.", "parameters": _PARAMETERS}}


def _example(chat: Chat, row: Row, arguments: dict[str, Any], call_id: str) -> tuple[str, str | None]:
    """A prompt, and a call as the model would write it there. The call is None if the template writes no calls."""
    asked = [{"role": "user", "content": _QUESTION}]
    row = Row(row.where, asked, format=row.format, tools=[ANY_TOOL])
    call = {"type": "function", "id": call_id, "function": {"name": _NAME, "arguments": arguments}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    prompt = chat.encoder.template.render(row, asked)
    try:
        whole = chat.encoder.template.render(row, [*asked, reply], closed=True)
    except DataError:
        return prompt, None
    opened = prompt.rpartition(_QUESTION)[2]
    written = whole.rpartition(_QUESTION)[2]
    start = common_length(opened, written)
    if start < len(opened):  # the prompt begins the reasoning with a tag that a finished message lacks
        start = max(0, written.rfind("<", 0, start + 1))
    written = written[start:]
    if opened.rstrip().endswith("<think>") and "</think>" not in written:
        written = "</think>" + written
    return prompt, written if _NAME in written else None


def check_reads_calls(chat: Chat, row: Row) -> None:
    """Refuses a template whose calls would be taken for answers, or called malformed."""
    prompt, written = _example(chat, row, _ARGUMENTS, "call00000")
    if written is None or chat.parse_calls is not parse_tool_calls:
        return
    context = chat.encoder.ids_of(prompt, row)
    replies = (chat.read(context, [], [ANY_TOOL], text) for text in (chat.split_closers(written)[0], written))
    require(
        any([(call["name"], call["arguments"]) for call in reply.calls] == [(_NAME, _ARGUMENTS)] for reply in replies),
        f"This model writes a tool call as {written.replace(_NAME, 'name')!r:.300}, and no built-in parser reads that. "
        "Pass Episodes(parse_calls=...), or give the tokenizer a response_template.",
    )


def opening_ids(chat: Chat, row: Row, names: Sequence[str]) -> list[int]:
    """The tokens that all calls to these tools begin with. After them, the model can only go on with a call."""
    examples = [_example(chat, row, _ARGUMENTS, "call00000")[1], _example(chat, row, {}, "123456789")[1]]
    texts = list(map(str, examples)) if all(examples) else _usual_examples(chat)
    first, *others = (chat.encoder.ids_of(text.replace(_NAME, name), row) for name in names for text in texts)
    return first[: min(common_length(first, other) for other in others)]


def _usual_examples(chat: Chat) -> list[str]:
    """For a template that leaves it to the model to write a call in the message's text."""
    require(
        chat.parse_calls is parse_tool_calls,
        "A forced tool_choice needs a chat template that writes tool_calls, to show how a call begins. Send 'auto'.",
    )
    markup = " ".join([str(chat.encoder.template.owner.chat_template), *chat.tokenizer.get_added_vocab()])
    if "<|tool_call_start|>" in markup or "<|tool_list_start|>" in markup:  # LFM2
        return [f"<|tool_call_start|>[{_NAME}({rest}" for rest in (")", "text=")]
    tag = "<|tool_call|>[" if "<|tool_call|>" in markup else "<tool_call>"
    return [f'{tag}{{"name": "{_NAME}", "arguments": {{{rest}' for rest in ("}", '"text"')]
