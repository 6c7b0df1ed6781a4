"""An episode that a user's agent plays. Each of its requests extends an earlier turn, or begins a branch."""

import asyncio
import base64
import hashlib
import json
import math
import numbers
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning_grpo.data.images import ImageSource
from lightning_grpo.data.messages import Schemas, text_of
from lightning_grpo.data.rows import RowMaker
from lightning_grpo.episodes.batcher import Batcher
from lightning_grpo.episodes.chat import check_reads_calls, opening_ids
from lightning_grpo.episodes.episode import Episode, Refusal, Turn
from lightning_grpo.episodes.episodes import Episodes, named_arguments
from lightning_grpo.episodes.observations import map_text
from lightning_grpo.episodes.openai_api import ChatRequest, chat_request, image_urls
from lightning_grpo.errors import REFUSALS, DataError, RewardError
from lightning_grpo.policy.teacher import Teacher
from lightning_grpo.records import Messages, Prompt, Row
from lightning_grpo.rewards.loop import call_user

MAX_UNANSWERED = 16  # requests in a row; further ones count as silence
# Past the rollout's timeout, an agent may send this many requests, or any number within these seconds.
MAX_LATE = 8
LATE_GRACE = 2.0
_POLL = 0.25  # seconds
_HUNG_UP = "no reply, because its client hung up first. Raise the client's timeout."


def branch_row(row: Row, messages: Messages, tools: Schemas, template_kwargs: Mapping[str, Any]) -> Row:
    """The row as a branch begins it. No request can make the trainer open a file or an address."""
    images = []
    for url in (url for message in messages for url in image_urls(message)):
        header, _, encoded = str(url).partition(";base64,")
        try:
            data = base64.b64decode(encoded if header.startswith("data:image/") else "")
        except ValueError:
            data = b""
        if not data:
            raise DataError("An image must be in the request itself, as a data:image/…;base64 URL.")
        images.append(ImageSource(data, row.where, Path(), RowMaker.max_image_pixels))
    switches = {**row.format.chat_template_kwargs, **template_kwargs}
    form = replace(row.format, chat_template_kwargs=switches, long_prompts="error")
    return replace(row, prompt=messages, tools=tools, images=images, format=form)


def excuse_cut_off(group: list[Episode]) -> None:
    """An agent that failed on a reply which `max_new_tokens` cut off has overrun.

    That needs another of its group that did not fail. Otherwise the agent may be broken, and its error must be seen.
    """
    if any(episode.error is None for episode in group):
        for episode in group:
            if episode.error is not None and episode.truncated and episode.turns:
                episode.error = None
                episode.overran = True


def _digest(earlier: bytes, value: Any) -> bytes:
    return hashlib.blake2b(earlier + json.dumps(value, sort_keys=True).encode(), digest_size=16).digest()


def _essence(message: dict[str, Any]) -> Any:
    """What identifies a message. Frameworks trim text, rename calls' ids and drop reasoning."""
    calls = [[call["function"]["name"], call["function"]["arguments"]] for call in message.get("tool_calls") or ()]
    return message["role"], text_of(message).strip(), calls, image_urls(message)


@dataclass(eq=False)
class AgentSession:
    settings: Episodes
    batcher: Batcher
    episode: Episode
    prompts: dict[bytes, Prompt]  # the group's, so that its episodes share what they begin with
    teacher: Teacher | None
    _replied: dict[bytes, Turn] = field(default_factory=dict)  # by the digest of its messages, with the reply
    _sent: Counter[bytes] = field(default_factory=Counter)
    _asked: dict[Turn, bytes] = field(default_factory=dict)  # until it is in `_replied`
    _begun: int = 0
    _ended: int = 0
    _unanswered: int = 0  # requests since its last reply
    _last_outcome: str = ""  # of those, for an error message
    _late: list[float] = field(default_factory=list)  # when requests came that were past the rollout's timeout

    async def play(self, base_url: str, api_key: str) -> None:
        episode = self.episode
        row = self.episode.prompt.row
        agent = self.settings.agent
        assert agent is not None
        arguments = named_arguments(agent, row, base_url=base_url, api_key=api_key)
        title = f"On {row.where}, the agent"
        arguments |= {name: load() for name, load in row.image_columns.items() if name in arguments}
        try:
            result = await self._run(title, partial(agent, **arguments))
        except (TimeoutError, RewardError) as error:
            episode.counts["timeouts"] += isinstance(error, TimeoutError)
            silent = f"{title} was silent for call_timeout={self.settings.call_timeout:g} s.{self._last_outcome}"
            if self._is_overdue:
                silent = f"{title} went on asking past the timeout.{self._last_outcome}"
                episode.truncated = episode.was_refused = True
            if not (episode.was_refused and episode.turns):  # else it only failed to cope with one of our limits
                episode.error = str(error) or silent
        else:
            result = result.item() if getattr(result, "ndim", None) == 0 else result
            if result is not None and not isinstance(result, numbers.Real):
                episode.error = f"{title} returned {result!r:.80}. Return a number or None."
            elif not episode.turns:
                advice = self._last_outcome or " Give its client the base_url."
                episode.error = f"{title} had no reply from the model.{advice}"
            elif result is not None and math.isfinite(result):
                episode.agent_reward = float(result)
        episode.overran = episode.was_refused and episode.error is None and episode.agent_reward is None

    async def _run(self, title: str, agent: Callable[[], Any]) -> Any:
        call = asyncio.ensure_future(call_user(title, agent, self.settings.call_timeout, self._activity))
        try:
            while not (await asyncio.wait([call], timeout=_POLL))[0]:
                if self._is_overdue:
                    raise TimeoutError
        finally:
            call.cancel()
        return call.result()

    @property
    def _is_overdue(self) -> bool:
        return len(self._late) > MAX_LATE and self._late[-1] - self._late[0] > LATE_GRACE

    def _activity(self) -> object:
        """Differs from its last value unless the agent has been silent since, or only repeats what gets no reply."""
        if self._unanswered > MAX_UNANSWERED:
            return None
        return self._ended if self._begun == self._ended else object()

    async def complete(self, body: bytes) -> tuple[ChatRequest, Turn]:
        """On the endpoint's thread. It is cancelled when the client hangs up."""
        self._begun += 1
        if (now := time.monotonic()) > self.episode.limits.deadline:
            self._late.append(now)
        try:
            request = chat_request(body)
            turn = await self.batcher.ask(self.episode, partial(self._make_turn, request))
        except (Refusal, asyncio.CancelledError) as error:
            self._unanswered += 1
            self._last_outcome = f" Its last request got: {error if isinstance(error, Refusal) else _HUNG_UP}"
            raise
        finally:
            self._ended += 1
        self._unanswered = 0
        self._last_outcome = ""
        self.episode.counts["tool_calls"] += len(turn.reply.calls)
        return request, turn

    def _make_turn(self, request: ChatRequest) -> Turn:
        for turn in [turn for turn in self.episode.turns if turn in self._asked]:
            calls = [{"function": call} for call in turn.reply.calls]
            reply = {"role": "assistant", "content": turn.reply.content, "tool_calls": calls}
            self._replied[_digest(self._asked.pop(turn), _essence(reply))] = turn
        digest = _digest(b"", request.tools)
        if request.template_kwargs:
            digest = _digest(digest, request.template_kwargs)
        parent = None
        known = 0
        for count, message in enumerate(request.messages, 1):
            if (digest := _digest(digest, _essence(message))) in self._replied:
                parent = self._replied[digest]
                known = count
        self._sent[digest] += 1
        seed = int.from_bytes(_digest(digest, [self.episode.seed, self._sent[digest]])[:6])
        try:
            turn = self._extend(parent, request.messages[known:], seed) or self._begin(request, seed)
            if request.must_call:
                turn = replace(turn, opening=opening_ids(self.episode.chat, turn.prompt.row, request.must_call))
            if self.teacher is not None:
                self.teacher.check_tokens(turn.prompt, turn.prefix)
        except (*REFUSALS, ArithmeticError) as error:  # a template is a program, and the request is its input
            if "the prompt is too long" in str(error):
                raise self.episode.at_limit(str(error), "context_length_exceeded") from error
            raise Refusal(str(error) if isinstance(error, ValueError) else f"This request raised {error!r}") from error
        turn.tools = request.tools if request.may_call else ()
        turn.max_tokens = request.max_tokens
        turn.stop = request.stop
        self._asked[turn] = digest
        return turn

    def _extend(self, parent: Turn | None, observation: Messages, seed: int) -> Turn | None:
        """None where the messages are more than text to append: an image, or the start of the model's reply."""
        if parent is None or not observation or "assistant" in (observation[0]["role"], observation[-1]["role"]):
            return None
        if any(map(image_urls, observation)):
            return None
        return self.episode.follow(parent, self.episode.chat.without_placeholders(observation), seed)

    def _begin(self, request: ChatRequest, seed: int) -> Turn:
        chat = self.episode.chat
        key = _digest(b"", [request.messages, request.tools, request.template_kwargs])
        if key not in self.prompts:
            roles = [message["role"] for message in request.messages]
            opening = roles.index("assistant") if "assistant" in roles else len(roles)  # the rest came from outside
            messages = [*request.messages[:opening], *map(self._escaped, request.messages[opening:])]
            shown = chat.without_placeholders([messages, request.tools, request.template_kwargs])
            row = branch_row(self.episode.prompt.row, *shown)
            prompt = chat.encoder(row, 1)
            assert prompt is not None
            if request.tools:
                chat.check_shows_tools(row)
                check_reads_calls(chat, row)
            self.prompts[key] = prompt
        return Turn(self.prompts[key], seed, ())

    def _escaped(self, message: dict[str, Any]) -> dict[str, Any]:
        escape = partial(self.episode.chat.escape_control_tokens, role=message["role"])
        return message | {"content": map_text(message["content"], escape)}
