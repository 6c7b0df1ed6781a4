"""A model's chat template, and what it does to the messages."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jinja2
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from lightning_grpo.data.messages import Schemas, as_chat, is_image, parts_of, text_of
from lightning_grpo.errors import DataError
from lightning_grpo.model.anatomy import tokenizer_of
from lightning_grpo.records import Messages, Row

Processor: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin


def _as_parts(content: str | list[dict[str, Any]], has_images: bool) -> list[dict[str, Any]]:
    """A message's content as a list of parts. In a row with images, each `<image>` in a text becomes a part."""
    if not isinstance(content, str):
        return [{"type": "image"} if is_image(part) else part for part in content]
    first, *others = content.split("<image>") if has_images else [content]
    parts = [{"type": "text", "text": first}]
    for text in others:
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    nonempty = [part for part in parts if part.get("text") != ""]
    return nonempty or parts


def _with_arguments_as_text(message: dict[str, Any]) -> dict[str, Any]:
    """The message with the arguments of its tool calls as JSON text."""
    calls = message.get("tool_calls") or ()
    functions = [call["function"] for call in calls if "function" in call]
    if not calls or len(functions) < len(calls):
        return message
    texts = [function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)} for function in functions]
    return message | {"tool_calls": [call | {"function": text} for call, text in zip(calls, texts, strict=True)]}


@dataclass(frozen=True, slots=True)
class Markup:
    """What a chat template writes around a user's message."""

    tokens: tuple[str, ...]  # its control tokens
    opening: str  # the word before the message, for a template that closes it without a control token
    closing: re.Pattern[str] | None  # from the message's end to where the model begins

    def is_in(self, text: str) -> bool:
        """Whether the template has been applied to a text. One that only mentions a control token has not had it."""
        if text.lstrip().startswith(self.tokens):
            return True
        return self.closing is not None and self.opening in text and self.closing.search(text) is not None


class ChatTemplate:
    """Renders messages with a model's chat template, and checks that the model will see all of them."""

    def __init__(self, processor: Processor, image_token: str, tools: Schemas) -> None:
        self.tokenizer = tokenizer_of(processor)
        self.owner = processor if processor.chat_template else self.tokenizer
        self.image_token = image_token
        self.tools = list(tools)
        self._checked: set[tuple[object, ...]] = set()  # the shapes of the chats that have passed `check`
        self._markup: Markup | None = None

    def render(self, row: Row, messages: Messages, with_tools: bool = True, closed: bool = False) -> str:
        """The text for these messages, ready for the model to go on unless they are `closed`."""
        if not self.owner.chat_template:
            raise DataError(
                f"{row.where} is a chat, but the tokenizer has no chat template. Use string prompts without "
                "system_prompt or chat, or set the tokenizer's chat_template."
            )
        tools = {tool.get("function", tool).get("name"): tool for tool in (*row.tools, *self.tools)}
        has_prefill = messages[-1]["role"] == "assistant"
        options = dict(row.format.chat_template_kwargs)
        if tools and with_tools:
            options["tools"] = list(tools.values())
        options["tokenize"] = False
        options["add_generation_prompt"] = not has_prefill
        options["continue_final_message"] = has_prefill and not closed
        if self.owner is not self.tokenizer or row.images:
            messages = self._in_parts(messages, len(row.images))
        elif any(is_image(part) for message in messages for part in parts_of(message)):
            raise DataError(f"{row.where} has an image part in a message, but no image. Add one, or drop the part.")
        else:
            messages = [message | {"content": text_of(message)} for message in messages]
        try:
            try:
                return self.owner.apply_chat_template(messages, **options)
            except TypeError:  # DeepSeek's templates join a call's arguments to a string
                return self.owner.apply_chat_template(list(map(_with_arguments_as_text, messages)), **options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise DataError(f"{row.where}: the model's chat template refuses these messages: {error}") from error

    def _in_parts(self, messages: Messages, image_count: int) -> Messages:
        """The messages in parts, as processors' templates expect them. Images without a placeholder get one."""
        has_images = image_count > 0
        messages = [message | {"content": _as_parts(message.get("content", ""), has_images)} for message in messages]
        parts = [part for message in messages for part in message["content"]]
        if has_images and not any(is_image(part) or self.image_token in part.get("text", "") for part in parts):
            first = next((message for message in messages if message["role"] == "user"), messages[0])
            first["content"] = [{"type": "image"}] * image_count + first["content"]
        return messages

    def holds_markup(self, row: Row, text: str) -> bool:
        """Whether this template has already been applied to a text."""
        if self._markup is None:
            self._markup = self._find_markup(replace(row, images=()))
        return self._markup.is_in(text)

    def _find_markup(self, row: Row) -> Markup:
        """Finds what the template writes around a user's message, by rendering a marker as one."""
        mark = "lightning-grpo-mark"
        text = self.render(row, as_chat(mark), with_tools=False)
        before, _, after = text.partition(mark)
        added = self.tokenizer.added_tokens_decoder.values()
        tags = [token.content for token in added if token.special or re.fullmatch(r"<.+>|\[.+\]", token.content)]
        tokens = tuple(tag for tag in tags if tag in text)
        closing = re.compile(r"\s*".join(map(re.escape, after.split()))) if after.strip() else None
        if any(token in after for token in tokens):
            return Markup(tokens, "", closing)
        for token in tokens:
            before = before.replace(token, " ")
        return Markup(tokens, "".join(before.split()[-1:]), closing)

    def check(self, row: Row, messages: Messages) -> None:
        """Refuses a chat that the model would not see as it is meant."""
        # Many templates write a call in place of its message's text.
        has_text = tuple(bool(text_of(message).strip()) and not message.get("tool_calls") for message in messages)
        roles = tuple(message["role"] for message in messages)
        shape = (roles, has_text, bool(row.tools), bool(row.images))
        if shape not in self._checked:
            self._check_shown(row, messages, has_text)
            self._checked.add(shape)
        user_texts = (text_of(message) for message in messages if message["role"] == "user")
        if any(self.holds_markup(row, text) for text in user_texts):
            raise DataError(
                f"{row.where} already holds the chat template's markup, and would get it a second time. Remove the "
                "markup, or give the prompt as a string, without chat=True, system_prompt or tools."
            )

    def _check_shown(self, row: Row, messages: Messages, has_text: tuple[bool, ...]) -> None:
        """Refuses a chat whose text or tools the template drops. It may trim or quote a text, so marks stand in."""
        marks = {index: f"lightning-grpo-mark-{index}-" for index in range(len(messages)) if has_text[index]}
        marked = list(messages)
        for index, mark in marks.items():
            marked[index] = messages[index] | {"content": mark}
        text = self.render(row, marked)
        for index, mark in marks.items():
            if mark not in text or f"'{mark}'" in text:  # quoted, it is in the repr of a list of parts
                raise DataError(
                    f"{row.where}: the model's chat template drops the text of message {index + 1}, whose role is "
                    f"{messages[index]['role']}. Move that text into another message, or use another template."
                )
        if row.tools and text == self.render(row, marked, with_tools=False):
            raise DataError(
                f"{row.where} has tools, but the model's chat template ignores tools. Use a template that shows them. "
                "If the tools column is for the rewards alone, rename it."
            )
