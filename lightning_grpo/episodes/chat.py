"""The two translations in an episode, of sampled ids into a message and of messages into ids, and their checks."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from lightning_grpo.data.encoder import PromptEncoder
from lightning_grpo.data.messages import Schemas, is_image
from lightning_grpo.episodes.tools import CallParser, ToolCall, checked, parse_tool_calls, split_calls
from lightning_grpo.errors import REFUSALS, DataError, require
from lightning_grpo.ops.prefix_tree import common_length
from lightning_grpo.records import Messages, Row

_OWN = "lightning-grpo-own-mark"
_OBSERVED = "lightning-grpo-told-mark-{}-"
_IMAGE = f"lightning-grpo-image-{uuid4().hex}"  # random, so that no text can forge it
_CALL_TAG = re.compile("tool.?call", re.IGNORECASE)  # part of a message, even where it ends a turn
_NAME = "lightning_grpo_tool"
_QUESTION = "lightning-grpo-question"
_ARGUMENTS = {"text": "Hello"}
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Any text."}}}
ANY_TOOL = {"type": "function", "function": {"name": _NAME, "description": "Acts.", "parameters": _PARAMETERS}}


@dataclass(frozen=True, slots=True)
class Reply:
    text: str  # all that the model wrote
    content: str  # without its calls
    calls: list[ToolCall] = field(default_factory=list)
    reasoning: str | None = None
    malformed: str | None = None  # why its calls cannot be read


def _any_of(tokens: Collection[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})"


class Chat:
    def __init__(self, encoder: PromptEncoder, stop_ids: Collection[int], parse_calls: CallParser) -> None:
        self.encoder = encoder
        self.tokenizer = encoder.tokenizer
        self.parse_calls = parse_calls
        added = self.tokenizer.added_tokens_decoder
        marks = {i: t.content for i, t in added.items() if t.special and not _CALL_TAG.search(t.content)}
        self._stop_ids = {*encoder.stop_ids, *stop_ids}
        self._end_ids = self._stop_ids & marks.keys()
        self._special = _any_of(marks.values())
        self.decode = encoder.decoder(self._end_ids)
        template = str(encoder.template.owner.chat_template)
        tags = [t.content for t in added.values() if re.fullmatch(r"<.+>|\[.+\]", t.content)]
        # Gemma has a token for each HTML tag, and those control nothing.
        tags = [tag for tag in tags if tag in template or not re.fullmatch(r"</?[a-z][a-z0-9]*>", tag)]
        special = {t.content for t in added.values() if t.special}
        media = {str(getattr(encoder.processor, f"{kind}_token", None) or "") for kind in ("image", "video", "audio")}
        media = (media - {""}) | {"<image>"} if encoder.sees else set()
        for_tools = {*special, *media, *tags}
        for_users = {*special, *media, *(tag for tag in tags if "think" not in tag.lower())}
        self._placeholder = re.compile(f"(?={_any_of(media)}).")
        self._control = {"tool": re.compile(f"(?={_any_of(for_tools)}).")}
        self._control["user"] = re.compile(f"(?={_any_of(for_users)}).")

    def escape_control_tokens(self, text: str, role: str) -> str:
        """With a space in each control token, which could otherwise end a turn, forge a result or ask for an image."""
        text = text.encode(errors="replace").decode()
        return self._control.get(role, self._placeholder).sub(r"\g<0> ", text)

    def without_placeholders(self, data: Any) -> Any:
        """JSON data, in which no text asks for an image."""
        return json.loads(self._placeholder.sub(r"\g<0> ", json.dumps(data, ensure_ascii=False)))

    def read(self, context: list[int], ids: list[int], tools: Schemas, text: str | None = None) -> Reply:
        """`context` is the end of what came before, where a template may have begun the message. `text` is given
        where the message is not all that its ids say."""
        whole = self.tokenizer.decode(ids) if text is None else text
        text = self.decode(ids) if text is None else text
        try:
            if tools and self.parse_calls is not parse_tool_calls:
                calls = list(map(checked, self.parse_calls(text)))
                return Reply(text, "" if calls else text, calls)
            content, calls, own = self._split(context, text, whole, tools)
        except ValueError as error:
            return Reply(text, text, malformed=str(error))
        reasoning = own.get("reasoning_content") or own.get("thinking")
        if content.startswith("<|channel|>"):  # gpt-oss
            channels = dict(re.findall(r"<\|channel\|>(\w+)<\|message\|>(.*?)(?:<\|end\|>|$)", content, re.DOTALL))
            content = channels.get("final", channels.get("commentary", ""))
            reasoning = channels.get("analysis")
        return Reply(text, content.strip() if calls else content, calls, reasoning)

    def _split(
        self, context: list[int], text: str, whole: str, tools: Schemas
    ) -> tuple[str, list[ToolCall], dict[str, Any]]:
        """The content, the calls, and what the tokenizer's parser found. Raises ValueError for a malformed call.

        The built-in parsers go first, because a tokenizer's looks for its tags inside arguments too.
        """
        fault = None
        try:
            before, calls = split_calls(text, tools) if tools else (text, [])
        except ValueError as error:
            before = text
            calls = []
            fault = error
        own = self._by_tokenizer(context, before if calls else whole, tools)
        if tools and not calls and own.get("tool_calls"):
            return own.get("content", ""), list(map(checked, own["tool_calls"])), own
        if fault is not None:
            raise fault
        return own.get("content", "") if own and "tool_calls" not in own else before, calls, own

    def _by_tokenizer(self, context: list[int], text: str, tools: Schemas) -> dict[str, Any]:
        if getattr(self.tokenizer, "response_template", None) is None:
            return {}
        try:
            return self.tokenizer.parse_response(text, prefix=self.tokenizer.decode(context), tools=list(tools))
        except REFUSALS:  # it knows only the template's spelling; ours says what is wrong
            return {}

    def between(self, row: Row, last_id: int, observation: Messages) -> tuple[str, str]:
        """The text from the end of the model's message to the start of its next.

        Its first part is the end token that the model has sampled already, if any.
        """
        observation = [m | {"content": self._shown(m)} for m in observation]
        said = ""
        row = self.encoder.as_shown(row)
        if isinstance(row.prompt, str):
            text = "".join(f"\n{m['content']}\n" for m in observation)
        else:
            text, closers = self._after_message(row, observation)
            if self._is_said_already(last_id, text.lstrip(), closers):
                _, said, text = re.split(f"({self._special})", text, maxsplit=1)
        return said, text.replace(_IMAGE, self.encoder.placeholder)

    def _shown(self, message: dict[str, Any]) -> str:
        """A message as text, with a mark for each image. Few templates show the image parts of a result."""
        content = message["content"]
        if not isinstance(content, str):
            content = "".join(_IMAGE if is_image(part) else part["text"] for part in content)
        return self.escape_control_tokens(content, message["role"])

    def split_closers(self, message: str) -> tuple[str, str]:
        """A message as the template writes it, and apart from that the special tokens that close it."""
        text, closers = re.split(rf"((?:\s*{self._special})*\s*)$", message, maxsplit=1)[:2]
        return text, closers

    def _after_message(self, row: Row, observation: Messages) -> tuple[str, str]:
        """The template's text, and the tokens with which it closes the model's message.

        A mark stands in for that message: templates rewrite earlier turns, by dropping their reasoning for one.
        """
        assert not isinstance(row.prompt, str)
        render = self.encoder.template.render
        before = row.prompt[:-1] if row.prompt[-1]["role"] == "assistant" else row.prompt
        observation, stand_ins = self._stand_ins(observation)
        marks = {index: _OBSERVED.format(index) for index, m in enumerate(observation) if not m.get("tool_calls")}
        marked = [m | {"content": marks[index]} if index in marks else m for index, m in enumerate(observation)]
        roles = " or ".join(dict.fromkeys(message["role"] for message in observation))
        refusal = DataError(f"This model's chat template drops a {roles} message, or the model's own before it.")
        for stand_in in stand_ins:
            try:
                *earlier, tail = render(row, [*before, stand_in, *marked]).split(_OWN)
            except DataError as error:
                refusal = error
                continue
            if earlier and all(mark in tail for mark in marks.values()):
                tail = render(row, [*before, stand_in, *observation]).split(_OWN, len(earlier))[-1]
                alone = render(row, [*before, stand_in], closed=True).rpartition(_OWN)[2]
                rest_of_call, closers = self.split_closers(alone)
                rest_of_call = rest_of_call[: common_length(rest_of_call, tail)] if "tool_calls" in stand_in else ""
                return tail.removeprefix(rest_of_call), closers.strip()
        raise DataError(f"{refusal} Use a chat template that takes turns and shows them.")

    def _stand_ins(self, observation: Messages) -> tuple[Messages, Messages]:
        """Many templates show a result only after its call, some take one call a message, and Mistral's needs ids."""
        observation = list(observation)
        calls = []
        for index, message in enumerate(observation):
            if message["role"] != "tool":
                break
            name = self.escape_control_tokens(message.get("name", "unknown"), "tool")
            call_id = message.get("tool_call_id")
            observation[index] = message | {"name": name, "tool_call_id": call_id or f"call{index:05d}"}
            function = {"name": name, "arguments": {"text": _OWN}}
            calls.append({"type": "function", "id": observation[index]["tool_call_id"], "function": function})
        with_calls = [{"role": "assistant", "content": "", "tool_calls": some} for some in (calls, calls[-1:]) if some]
        return observation, [*with_calls, {"role": "assistant", "content": _OWN}]

    def _is_said_already(self, last_id: int, text: str, closers: str) -> bool:
        """Whether the text begins with an end token, for which the one that the model sampled stands."""
        if last_id not in self._stop_ids or not (first := re.match(self._special, text)):
            return False
        if first[0] == self.tokenizer.decode([last_id]):
            return True
        # Gemma 4 closes a call with the token that opens its result. A true end has another special token after it.
        opens_nothing = first[0] == self.tokenizer.eos_token or re.match(rf"\s*{self._special}", text[first.end() :])
        return last_id in self._end_ids and bool(closers and opens_nothing)

    def check_shows_tools(self, row: Row) -> None:
        assert not isinstance(row.prompt, str)
        render = self.encoder.template.render
        shown = render(row, row.prompt) != render(row, row.prompt, with_tools=False)
        require(shown, "This model's chat template ignores tools. Use one that shows them, or do without tools.")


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
