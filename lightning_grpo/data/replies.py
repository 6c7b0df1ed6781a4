"""Makes a worked example's token ids: each reply as a completion of the prompt that GRPO would make before it."""

import json
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lightning_grpo.data.encoder import MAX_TOKENS, PromptEncoder
from lightning_grpo.data.messages import ends_with_reply, is_image, normal_form, parts_of, text_of
from lightning_grpo.data.rows import AnsweredRow
from lightning_grpo.errors import DataError
from lightning_grpo.records import Messages, Row, Sample

_MARK = "lightning-grpo-reply"
_CONTEXT_CHARACTERS = 200  # of the prompt's end, after which a reply is tokenised


def _is_message(value: object) -> bool:
    """A reply may also be a JSON object, which has other keys."""
    forms = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
    return isinstance(value, dict) and any(value.keys() >= form for form in forms)


def replies_of(row: Row) -> Messages:
    """The messages that follow the row's prompt. Refuses a row that has nothing to learn from."""
    reply: Any = row.reply if isinstance(row, AnsweredRow) else None
    if reply is None:
        columns = ", ".join(row.columns) or "no others"
        raise DataError(
            f"{row.where} has no reply to train on. Set reply_column to the column that holds it (the row has: "
            f"{columns}), or give chats that end with a message of the assistant's."
        )
    if _is_message(reply):
        reply = [reply]
    if isinstance(reply, list) and reply and all(map(_is_message, reply)):
        messages = normal_form(reply, row.where)
    else:
        is_json = isinstance(reply, dict | list)
        text = json.dumps(reply, ensure_ascii=False, default=str) if is_json else str(reply)
        messages = [{"role": "assistant", "content": text}]
    last = messages[-1]
    if last["role"] != "assistant" or not (text_of(last).strip() or last.get("tool_calls")):
        raise DataError(f"{row.where}: the reply is empty, or is not the assistant's. Fill or remove that row.")
    return messages


def example_size(row: Row) -> int:
    """A rough size, by which to find the longest examples."""
    return len(str(row.prompt)) + len(str(replies_of(row)))


class ReplyEncoder:
    """Turns a `Row` into samples whose targets are the assistant's tokens, each turn's end token included."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self.encoder = encoder

    def __call__(self, row: Row) -> list[Sample]:
        """One sample, or more where the template rewrites an earlier turn. A row that is skipped has none."""
        samples: list[Sample] = []
        for before, message in self._turns(row):
            ids = self._reply_ids(before, message)
            prompt = None if ids is None else self.encoder(before, len(ids), is_reply=True)
            if prompt is None or ids is None:
                return []
            last = samples[-1] if samples else Sample(prompt, [], [])
            so_far = last.prompt.ids + last.ids
            if prompt.ids[: len(so_far)] != so_far or len(before.images) != len(last.prompt.row.images):
                last = Sample(prompt, [], [])
            if not last.targets:
                samples.append(last)
            last.ids = prompt.ids[len(last.prompt.ids) :] + ids
            last.targets += range(len(last.ids) - len(ids), len(last.ids))
        return samples

    def _turns(self, row: Row) -> Iterator[tuple[Row, dict[str, Any]]]:
        """Each message with loss, after the row whose prompt is all that comes before it."""
        replies = replies_of(row)
        shown = self.encoder.as_shown(row)
        if isinstance(shown.prompt, str):
            if len(replies) > 1 or replies[0].get("tool_calls"):
                raise DataError(f"{row.where} has turns or tool calls, which need a chat template. Set chat=True.")
            yield row, replies[0]
            return
        chat = [*shown.prompt, *replies]
        is_whole_chat = isinstance(row, AnsweredRow) and row.ends_chat
        for index in range(1 if is_whole_chat else len(shown.prompt), len(chat)):
            if chat[index]["role"] != "assistant":
                continue
            if chat[index - 1]["role"] == "assistant" and (is_whole_chat or index > len(shown.prompt)):
                raise DataError(f"{row.where} has two messages of the assistant's in a row. Join them into one.")
            later_images = self._placeholders(chat[index:]) if row.images else 0
            images = row.images[: len(row.images) - later_images]
            yield replace(shown, prompt=chat[:index], images=images), chat[index]

    def _placeholders(self, messages: Messages) -> int:
        marks = {"<image>", self.encoder.image_token} - {""}
        in_text = sum(text_of(message).count(mark) for message in messages for mark in marks)
        return in_text + sum(is_image(part) for message in messages for part in parts_of(message))

    def _reply_ids(self, before: Row, message: dict[str, Any]) -> list[int] | None:
        """What the model is to write, up to the token at which generation stops. None if the row is skipped."""
        encoder = self.encoder
        prompt_text = encoder.text_of(before)
        if isinstance(before.prompt, str):
            text = text_of(message)
            closing = ""
        else:
            text, closing = self._in_template(before, prompt_text, message)
        limit = encoder.context or MAX_TOKENS
        ids = None if encoder.is_far_past(limit, text, before) else self._ids_after(prompt_text, text, closing, before)
        if ids is not None and len(ids) < limit:
            return ids
        if before.format.long_prompts == "skip":
            warnings.warn(f"Replies of {limit} tokens or more are skipped, as long_prompts asks.", stacklevel=1)
            return None
        raise DataError(
            f"{before.where}: the reply does not fit the model's context of {limit} tokens. Shorten it, or set "
            'long_prompts to "skip".'
        )

    def _in_template(self, before: Row, prompt_text: str, message: dict[str, Any]) -> tuple[str, str]:
        """The message as the template writes it after the prompt, and apart from that the text that closes it."""
        assert not isinstance(before.prompt, str)
        render = self.encoder.template.render
        has_prefill = ends_with_reply(before.prompt)
        history = before.prompt[:-1] if has_prefill else before.prompt
        marked = render(before, [*history, {"role": "assistant", "content": _MARK}], closed=True)
        opening, _, closing = marked.rpartition(_MARK)
        content = text_of(message)
        calls = message.get("tool_calls") or []
        whole = "" if has_prefill else render(before, [*history, message], closed=True)
        # Some templates open a turn that is to be generated otherwise than one that is given.
        start = next((text for text in (prompt_text, opening) if whole.startswith(text)), whole)
        written = whole.removeprefix(start)
        names = [str(call.get("function", call).get("name", "")) for call in calls if isinstance(call, dict)]
        if calls and not (names and all(name in written for name in names)):
            raise DataError(f"{before.where}: the model's chat template drops a tool call. Use one that shows calls.")
        if not calls and content.strip() not in written:  # the template has dropped or rewritten its reasoning
            return content.removeprefix(self.encoder.prefill_of(before, prompt_text)), closing
        return written.removesuffix(closing), closing if written.endswith(closing) else ""

    def _ids_after(self, prompt_text: str, text: str, closing: str, row: Row) -> list[int]:
        """Ends at the first stop token. Where the template writes none, the tokenizer's own end takes its place."""
        encoder = self.encoder
        ids = self._tokenised_after(prompt_text, text + closing, row)
        end = next((index + 1 for index, token in enumerate(ids) if token in encoder.stop_ids), None)
        if end is None:
            if not encoder.stop_ids:
                raise DataError("This model has no end token, so no reply can end. Set the tokenizer's eos_token.")
            own_end = encoder.tokenizer.eos_token_id
            return [
                *self._tokenised_after(prompt_text, text, row),
                min(encoder.stop_ids) if own_end is None else own_end,
            ]
        if encoder.tokenizer.decode(ids[end:], skip_special_tokens=True).strip() not in closing:
            raise DataError(
                f"{row.where}: the reply goes on after the end token {encoder.tokenizer.decode(ids[end - 1 : end])!r}, "
                "where generation would stop. Remove that token."
            )
        return ids[:end]

    def _tokenised_after(self, prompt_text: str, text: str, row: Row) -> list[int]:
        """By itself, a text may get a leading space. But the prompt's tokens are fixed, so none may span the two."""
        context = prompt_text[-_CONTEXT_CHARACTERS:]
        context_ids = self.encoder.ids_of(context, row)
        ids = self.encoder.ids_of(context + text, row)
        return ids[len(context_ids) :] if ids[: len(context_ids)] == context_ids else self.encoder.ids_of(text, row)
