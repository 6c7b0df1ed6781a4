"""A worked example's token ids: each reply as a completion of the prompt that GRPO would make before it."""

import json
import re
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Self

from lightning_grpo.data.encoder import MAX_TOKENS, PromptEncoder
from lightning_grpo.data.messages import TAGS, is_image, normal_form, opened_reasoning, parts_of, text_of
from lightning_grpo.data.rows import AnsweredRow, is_missing
from lightning_grpo.errors import DataError, warn
from lightning_grpo.records import Messages, Prompt, Row, Sample

_ASKED = "lightning-grpo-asked"
_MARK = "lightning-grpo-reply"
_FIELDS = ("reasoning_content", "reasoning", "thinking")  # a template reads one of these, or none
_OPENING = "|".join(map(re.escape, TAGS))
_CLOSING = "|".join(map(re.escape, TAGS.values()))
_BLOCK = re.compile(rf"\s*+(?:{_OPENING})?+(.*?)(?:{_CLOSING})", re.DOTALL)
_EMPTY_BLOCK = rf"(?:(?:{_OPENING})\s*)?(?:(?:{_CLOSING})\s*)?"
_WEIGHTS = ("weight", "train", "loss")  # the names under which data turns a message's loss off
_CONTEXT_CHARACTERS = 200  # of the prompt's end, after which a reply is tokenised


@dataclass(frozen=True, slots=True)
class _Parts:
    """A reply's reasoning and its answer, wherever the message has them."""

    reasoning: str
    block: str  # the reasoning with its tags, if the content begins with it
    answer: str

    @classmethod
    def of(cls, message: dict[str, Any], where: str) -> Self:
        content = text_of(message)
        given = [message[name] for name in _FIELDS if isinstance(message.get(name), str)]
        match = _BLOCK.match(content)
        block, inside = (match[0], match[1]) if match else ("", "")
        if len({text.strip() for text in (inside, *given)} - {""}) > 1:
            raise DataError(f"{where}: a reply has reasoning in two places, and they differ. Keep one.")
        reasoning = next((text for text in (inside, *given) if text.strip()), "")
        return cls(reasoning, block if reasoning == inside or not reasoning else "", content.removeprefix(block))

    def block_after(self, prompt: str, where: str) -> str:
        """What precedes the answer, where no template writes the reasoning."""
        opened = opened_reasoning(prompt)
        if opened:
            closing = TAGS[opened.rstrip()]
            if self.block and self.reasoning:
                return self.reasoning.removeprefix(opened.removeprefix(opened.rstrip())) + closing
            return f"{self.reasoning}\n{closing}\n\n" if opened.endswith("\n") else self.reasoning + closing
        is_closed = prompt.rstrip().endswith(tuple(TAGS.values()))
        if self.reasoning and is_closed:
            raise DataError(
                f"{where}: a reply has reasoning, but its prompt has closed the reasoning already. Remove it, or turn "
                "reasoning on, as by chat_template_kwargs={'enable_thinking': True}."
            )
        if self.reasoning and not self.block:
            raise DataError(
                f"{where}: the prompt's format has no place for a reply's reasoning. Remove it, or begin the content "
                "with it, between <think> and </think>."
            )
        return "" if is_closed else self.block


def _check_tags(text: str, where: str) -> None:
    """Refuses a turn whose blocks of reasoning do not each open once and close once."""
    for opening, closing in TAGS.items():
        if opening.startswith("<|channel|>"):  # a call ends that channel too
            continue
        found = re.findall(f"{re.escape(opening)}|{re.escape(closing)}", text)
        if found != [opening, closing] * (len(found) // 2):
            raise DataError(f"{where}: a reply's {opening} and {closing} are not in pairs. Mend or remove that row.")


def without_empty_block(prompt: str) -> str:
    """The prompt less the tags of reasoning at its end, which a template may write only before the newest turn."""
    return re.sub(rf"{_EMPTY_BLOCK}\Z", "", prompt)


def _after(prompt: str, turn: str, where: str) -> str:
    """The turn less the prompt. Either may have an empty block of reasoning, or a half of one, that the other lacks."""
    if turn.startswith(prompt) and not opened_reasoning(prompt):
        return turn.removeprefix(prompt)
    bare = without_empty_block(prompt)
    if not turn.startswith(bare):
        raise DataError(f"{where}: the model's chat template does not write a reply after its prompt. Use another.")
    return re.sub(rf"\A{_EMPTY_BLOCK}", "", turn.removeprefix(bare))


def _in_template(encoder: PromptEncoder, row: Row, history: Messages, message: dict[str, Any]) -> str:
    """The message after the generation prompt, as the template writes it when it is the chat's last."""
    # A template may rewrite earlier turns once a reply follows, so only the text after this mark is compared.
    asked = [*history[:-1], history[-1] | {"content": text_of(history[-1]) + _ASKED}]
    bare = {name: value for name, value in message.items() if name not in _FIELDS}

    def rendered(*messages: dict[str, Any]) -> str:
        return encoder.template.render(row, [*asked, *messages], closed=True).rpartition(_ASKED)[2]

    prompt = rendered()
    parts = _Parts.of(message, row.where)
    turn = ""
    if parts.reasoning or parts.block or opened_reasoning(prompt):
        turn = rendered(bare | dict.fromkeys(_FIELDS, _MARK) | {"content": parts.answer.lstrip()})
    if turn.startswith(prompt) and _MARK in turn:
        text = turn.removeprefix(prompt).replace(_MARK, parts.reasoning.strip())
    else:
        # A mark stands in for the block, which many templates would cut out of the content.
        block = parts.block_after(prompt, row.where)
        content = _MARK + parts.answer if parts.block and block else parts.answer
        text = _after(prompt, rendered(bare | {"content": content}), row.where)
        text = text.replace(_MARK, block) if _MARK in content else block + text
    calls = message.get("tool_calls") or []
    names = [str(call.get("function", call).get("name", "")) for call in calls if isinstance(call, dict)]
    if len(names) < len(calls) or any(text.count(name) < names.count(name) for name in names):
        raise DataError(f"{row.where}: the model's chat template drops a tool call. Use one that shows all calls.")
    if parts.answer.strip() not in text or parts.reasoning.strip() not in text:
        raise DataError(f"{row.where}: the model's chat template drops some of a reply's text. Remove that text.")
    return text


def written(encoder: PromptEncoder, row: Row, prompt_text: str, message: dict[str, Any]) -> tuple[str, str]:
    """The message as it follows the row's prompt, and apart from that the text with which the template closes it."""
    if isinstance(row.prompt, str):
        parts = _Parts.of(message, row.where)
        text = parts.block_after(prompt_text, row.where) + parts.answer
        closing = ""
    else:
        text = _in_template(encoder, row, row.prompt, message)
        marked = encoder.template.render(row, [*row.prompt, {"role": "assistant", "content": _MARK}], closed=True)
        closing = marked.rpartition(_MARK)[2]
    _check_tags(opened_reasoning(prompt_text) + text, row.where)
    return text.removesuffix(closing), closing if text.endswith(closing) else ""


class Turn(NamedTuple):
    """A message with loss: its prompt, and its tokens up to the one at which generation stops."""

    prompt: Prompt
    ids: list[int]


def _has_loss(message: dict[str, Any], where: str) -> bool:
    if message["role"] != "assistant":
        return False
    weights = {name: message[name] for name in _WEIGHTS if name in message}
    for name, weight in weights.items():
        if weight not in (0, 1):
            raise DataError(f"{where}: a message has {name}={weight!r}. Give 1 to train on it, or 0 to leave it out.")
    return all(weights.values())


def _ends_chat(row: Row) -> bool:
    """Whether the reply was taken off a chat, whose earlier replies then have loss too."""
    return isinstance(row, AnsweredRow) and row.ends_chat


def _is_message(value: object) -> bool:
    """A reply may also be a JSON object, which has other keys."""
    forms = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
    return isinstance(value, dict) and any(value.keys() >= form for form in forms)


def replies_of(row: Row) -> Messages:
    """The messages that follow the row's prompt. Refuses a row that has nothing to learn from."""
    reply: Any = row.reply if isinstance(row, AnsweredRow) else None
    if is_missing(reply):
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
    earlier = row.prompt[1:] if _ends_chat(row) and not isinstance(row.prompt, str) else []
    with_loss = [message for message in (*earlier, *messages) if _has_loss(message, row.where)]
    if not with_loss:
        raise DataError(f"{row.where} has no reply to train on, since each has a weight of 0. Remove that row.")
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
        for prompt, ids in self.turns(row):
            last = samples[-1] if samples else Sample(prompt, [], [])
            so_far = last.prompt.ids + last.ids
            if prompt.ids[: len(so_far)] != so_far or len(prompt.row.images) != len(last.prompt.row.images):
                last = Sample(prompt, [], [])
            if not last.targets:
                samples.append(last)
            last.ids = prompt.ids[len(last.prompt.ids) :] + ids
            last.targets += range(len(last.ids) - len(ids), len(last.ids))
        return samples

    def turns(self, row: Row) -> list[Turn]:
        """The row's messages with loss. A row that is skipped has none."""
        replies = self._replies(row)
        turns = self._in_linear_time(replies) if len(replies) > 2 and not row.images else None
        if turns is None:
            turns = [self._turn(before, message) for before, message in replies]
        return [turn for turn in turns if turn is not None] if all(turns) else []

    def _turn(self, before: Row, message: dict[str, Any]) -> Turn | None:
        ids = self._reply_ids(before, self.encoder.text_of(before), message)
        prompt = None if ids is None else self.encoder(before, len(ids), is_reply=True)
        return None if prompt is None or ids is None else Turn(prompt, ids)

    def _in_linear_time(self, replies: list[tuple[Row, dict[str, Any]]]) -> list[Turn | None] | None:
        """Makes each turn in a short chat: the first prompt, and what has been added since the turn before.

        None unless those additions add up to the last turn's true prompt, as where the template rewrites no message.
        """
        first, last = self._turn(*replies[0]), self._turn(*replies[-1])
        if first is None or last is None:
            return [None]
        head, _ = replies[0]
        head_text = self.encoder.text_of(head)
        stem = without_empty_block(head_text)
        block = head_text.removeprefix(stem)
        block_ids = self._tokenised_after(stem, block, head)
        whole = last.prompt.ids
        end = len(first.prompt.ids) - len(block_ids)
        if whole[:end] + block_ids != first.prompt.ids:
            return None
        turns: list[Turn | None] = [first]
        for (earlier, _), (before, message) in pairwise(replies):
            assert not isinstance(head.prompt, str) and not isinstance(before.prompt, str)
            short = replace(before, prompt=head.prompt + before.prompt[len(earlier.prompt) :])
            text = self.encoder.text_of(short)
            added = self._tokenised_after(stem, text.removeprefix(stem).removesuffix(block), short)
            if not (text.startswith(stem) and text.endswith(block)) or whole[end : end + len(added)] != added:
                return None
            end += len(added)
            ids = self._reply_ids(short, text, message)
            if ids is not None and end + len(block_ids) + len(ids) <= len(whole):
                turns.append(Turn(replace(last.prompt, row=before, ids=whole[:end] + block_ids), ids))
            else:  # it may be past a limit that the last turn is within
                turns.append(self._turn(before, message))
        return turns if whole[end:] == block_ids else None

    def _replies(self, row: Row) -> list[tuple[Row, dict[str, Any]]]:
        """Each message with loss, after the row whose prompt is all that comes before it."""
        replies = replies_of(row)
        shown = self.encoder.as_shown(row)
        if isinstance(shown.prompt, str):
            if len(replies) > 1 or replies[0].get("tool_calls"):
                raise DataError(f"{row.where} has turns or tool calls, which need a chat template. Set chat=True.")
            return [(row, replies[0])]
        chat = [*shown.prompt, *replies]
        found = []
        for index in range(1 if _ends_chat(row) else len(shown.prompt), len(chat)):
            if not _has_loss(chat[index], row.where):
                continue
            if chat[index - 1]["role"] == "assistant":
                raise DataError(f"{row.where} has two messages of the assistant's in a row. Join them into one.")
            later_images = self._placeholders(chat[index:]) if row.images else 0
            images = row.images[: len(row.images) - later_images]
            found.append((replace(shown, prompt=chat[:index], images=images), chat[index]))
        return found

    def _placeholders(self, messages: Messages) -> int:
        marks = {"<image>", self.encoder.image_token} - {""}
        in_text = sum(text_of(message).count(mark) for message in messages for mark in marks)
        return in_text + sum(is_image(part) for message in messages for part in parts_of(message))

    def _reply_ids(self, before: Row, prompt_text: str, message: dict[str, Any]) -> list[int] | None:
        """What the model is to write, up to the token at which generation stops. None if the row is skipped."""
        encoder = self.encoder
        text, closing = written(encoder, before, prompt_text, message)
        limit = encoder.context or MAX_TOKENS
        ids = None if encoder.is_far_past(limit, text, before) else self._ids_after(prompt_text, text, closing, before)
        if ids is not None and len(ids) < limit:
            return ids
        if before.format.long_prompts == "skip":
            warn(f"Replies of {limit} tokens or more are skipped, as long_prompts asks.")
            return None
        raise DataError(
            f"{before.where}: the reply does not fit the model's context of {limit} tokens. Shorten it, or set "
            'long_prompts to "skip".'
        )

    def _ids_after(self, prompt_text: str, text: str, closing: str, row: Row) -> list[int]:
        """Ends at the first stop token. Where the template writes none, the tokenizer's own end takes its place."""
        encoder = self.encoder
        ids = self._tokenised_after(prompt_text, text + closing, row)
        end = next((index + 1 for index, token in enumerate(ids) if token in encoder.stop_ids), None)
        if end is None:
            if not encoder.stop_ids:
                raise DataError("This model has no end token, so no reply can end. Set the tokenizer's eos_token.")
            own_end = encoder.tokenizer.eos_token_id
            end_id = min(encoder.stop_ids) if own_end is None else own_end
            return [*self._tokenised_after(prompt_text, text, row), end_id]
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
