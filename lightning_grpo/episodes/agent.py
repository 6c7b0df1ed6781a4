"""An episode that a user's agent plays. Each of its requests extends an earlier turn, or begins a branch."""

import base64
import binascii
import hashlib
import json
import math
import numbers
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning_grpo.data.images import ImageSource
from lightning_grpo.data.messages import is_image, text_of
from lightning_grpo.data.rows import RowMaker
from lightning_grpo.episodes.batcher import Batcher
from lightning_grpo.episodes.environment import named_arguments
from lightning_grpo.episodes.episode import Episode, Refusal, Turn
from lightning_grpo.episodes.episodes import Episodes
from lightning_grpo.episodes.openai_api import ChatRequest, chat_request
from lightning_grpo.episodes.tools import Schemas
from lightning_grpo.errors import DataError, RewardError
from lightning_grpo.records import Messages, Prompt, Row
from lightning_grpo.rewards.loop import call_user

MAX_REFUSALS = 16  # in a row


def _image_urls(message: dict[str, Any]) -> list[Any]:
    parts = message["content"] if isinstance(message.get("content"), list) else ()
    urls = [part.get("image_url") for part in parts if is_image(part) or "image" in part]
    return [url.get("url") if isinstance(url, dict) else url for url in urls]


def branch_row(row: Row, messages: Messages, tools: Schemas) -> Row:
    """The row as a branch begins it. No request can make the trainer open a file or an address."""
    images = []
    for url in (url for message in messages for url in _image_urls(message)):
        header, _, encoded = str(url).partition(";base64,")
        try:
            data = base64.b64decode(encoded if header.startswith("data:image/") else "")
        except (binascii.Error, ValueError):
            data = b""
        if not data:
            raise DataError("An image must be in the request itself, as a data:image/…;base64 URL.")
        images.append(ImageSource(data, row.where, Path(), RowMaker.max_image_pixels))
    return replace(row, prompt=messages, tools=tools, images=images, format=replace(row.format, long_prompts="error"))


def _digest(earlier: bytes, value: Any) -> bytes:
    return hashlib.blake2b(earlier + json.dumps(value, sort_keys=True).encode(), digest_size=16).digest()


def _essence(message: dict[str, Any]) -> Any:
    """What identifies a message. Frameworks trim text, rename calls' ids and drop reasoning."""
    calls = [[call["function"]["name"], call["function"]["arguments"]] for call in message.get("tool_calls") or ()]
    return message["role"], text_of(message).strip(), calls, _image_urls(message)


@dataclass(eq=False)
class AgentSession:
    settings: Episodes
    batcher: Batcher
    episode: Episode
    prompts: dict[bytes, Prompt]  # the group's, so that its episodes share what they begin with
    _replied: dict[bytes, Turn] = field(default_factory=dict)  # by the digest of its messages, with the reply
    _sent: Counter[bytes] = field(default_factory=Counter)
    _asked: dict[Turn, bytes] = field(default_factory=dict)  # until it is in `_replied`
    _begun: int = 0
    _ended: int = 0
    _refusals: list[Refusal] = field(default_factory=list)  # since its last reply

    async def play(self, base_url: str, api_key: str) -> None:
        episode, row, agent = self.episode, self.episode.prompt.row, self.settings.agent
        assert agent is not None
        offered = {**row.columns, "prompt": row.prompt, "base_url": base_url, "api_key": api_key}
        arguments, title = named_arguments(agent, offered), f"On {row.where}, the agent"
        arguments |= {name: load() for name, load in row.image_columns.items() if name in arguments}
        try:
            result = await call_user(title, partial(agent, **arguments), self.settings.call_timeout, self._activity)
        except (TimeoutError, RewardError) as error:
            episode.counts["timeouts"] += isinstance(error, TimeoutError)
            silent = f"{title} was silent for call_timeout={self.settings.call_timeout:g} s.{self._last_refusal}"
            if not (episode.was_refused and episode.turns):  # else it only failed to cope with one of our limits
                episode.error = str(error) or silent
        else:
            result = result.item() if getattr(result, "ndim", None) == 0 else result
            if result is not None and not isinstance(result, numbers.Real):
                episode.error = f"{title} returned {result!r:.80}. Return a number or None."
            elif not episode.turns:
                episode.error = (
                    f"{title} had no reply from the model.{self._last_refusal or ' Give its client the base_url.'}"
                )
            elif result is not None and math.isfinite(result):
                episode.agent_reward = float(result)

    @property
    def _last_refusal(self) -> str:
        return "".join(f" Its last request got: {refusal}" for refusal in self._refusals[-1:])

    def _activity(self) -> object:
        """Differs from its last value unless the agent has been silent since, or is only repeating what is refused."""
        if len(self._refusals) > MAX_REFUSALS:
            return None
        return self._ended if self._begun == self._ended else object()

    async def complete(self, body: bytes) -> tuple[ChatRequest, Turn]:
        """On the endpoint's thread."""
        self._begun += 1
        try:
            request = chat_request(body)
            turn = await self.batcher.ask(self.episode, partial(self._make_turn, request))
        except Refusal as refusal:
            self._refusals = [*self._refusals[-MAX_REFUSALS:], refusal]
            raise
        finally:
            self._ended += 1
        self._refusals = []
        self.episode.counts["tool_calls"] += len(turn.reply.calls)
        return request, turn

    def _make_turn(self, request: ChatRequest) -> Turn:
        for turn in [turn for turn in self.episode.turns if turn in self._asked]:
            calls = [{"function": call} for call in turn.reply.calls]
            reply = {"role": "assistant", "content": turn.reply.content, "tool_calls": calls}
            self._replied[_digest(self._asked.pop(turn), _essence(reply))] = turn
        digest, parent, known = _digest(b"", request.tools), None, 0
        for count, message in enumerate(request.messages, 1):
            if (digest := _digest(digest, _essence(message))) in self._replied:
                parent, known = self._replied[digest], count
        self._sent[digest] += 1
        seed = int.from_bytes(_digest(digest, [self.episode.seed, self._sent[digest]])[:6])
        try:
            turn = self._extend(parent, request.messages[known:], seed) or self._begin(request, seed)
        except ValueError as error:  # a DataError too
            if "the prompt is too long" in str(error):
                raise self.episode.at_limit(str(error), "context_length_exceeded") from error
            raise Refusal(str(error)) from error
        turn.tools, turn.most, turn.stop = request.tools if request.may_call else (), request.max_tokens, request.stop
        self._asked[turn] = digest
        return turn

    def _extend(self, parent: Turn | None, told: Messages, seed: int) -> Turn | None:
        """None where the messages are more than text to append: an image, or the start of the model's reply."""
        if parent is None or not told or "assistant" in (told[0]["role"], told[-1]["role"]):
            return None
        return None if any(map(_image_urls, told)) else self.episode.follow(parent, told, seed)

    def _begin(self, request: ChatRequest, seed: int) -> Turn:
        chat, key = self.episode.chat, _digest(b"", [request.messages, request.tools])
        if key not in self.prompts:
            roles = [message["role"] for message in request.messages]
            opening = roles.index("assistant") if "assistant" in roles else len(roles)  # the rest came from outside
            messages = [*request.messages[:opening], *map(self._defused, request.messages[opening:])]
            row = branch_row(self.episode.prompt.row, messages, request.tools)
            prompt = chat.encoder(row, 1)
            assert prompt is not None
            if request.tools:
                chat.check_shows_tools(row)
            self.prompts[key] = prompt
        return Turn(self.prompts[key], seed, ())

    def _defused(self, message: dict[str, Any]) -> dict[str, Any]:
        defused, content = partial(self.episode.chat.defused, role=message["role"]), message["content"]
        if isinstance(content, str):
            return message | {"content": defused(content)}
        return message | {"content": [p | {"text": defused(p["text"])} if "text" in p else p for p in content]}
