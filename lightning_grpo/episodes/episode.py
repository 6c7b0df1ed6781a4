"""One episode's turns. What the model samples is kept as ids; only its observations get tokenised."""

import math
import time
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from lightning_grpo.data.messages import Schemas, text_of
from lightning_grpo.episodes.chat import Chat, Reply
from lightning_grpo.episodes.observations import continued, images_of, map_text, without_pixels
from lightning_grpo.errors import DataError, warn
from lightning_grpo.records import UNKNOWN_EXPERT, Branch, Completion, Messages, Prompt

_LOOK_BACK = 64  # tokens, in which a template may have begun the model's message


class Refusal(Exception):
    """A turn that cannot be taken. The codes are those that an agent gets."""

    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True, slots=True)
class Limits:
    turns: int
    tokens: int  # all after the prompts, sampled or observed
    context: float = math.inf
    deadline: float = math.inf  # of `time.monotonic`


@dataclass(eq=False)
class Turn:
    """One message of the model's, with what led to it."""

    prompt: Prompt  # its parent's, unless the observation has an image: a new one then holds all that came before
    seed: int
    tools: Schemas
    parent: "Turn | None" = None
    observation: Messages = field(default_factory=list)  # since the parent
    observation_ids: list[int] = field(default_factory=list)
    opening: list[int] = field(default_factory=list)  # of a forced call: the start of the message, not sampled
    max_tokens: float = math.inf  # tokens, and then stop strings, with which an agent may shorten the reply
    stop: list[str] = field(default_factory=list)
    sampled: Completion = field(default_factory=lambda: Completion([], [], False))
    reply: Reply = field(default_factory=lambda: Reply("", ""))

    def __post_init__(self) -> None:
        parent = self.parent
        earlier = parent.prefix + parent.sampled.ids if parent is not None and parent.prompt is self.prompt else []
        self.prefix: list[int] = earlier + self.observation_ids + self.opening

    @property
    def context_length(self) -> int:
        return len(self.prompt.ids) + len(self.prefix)

    @property
    def observation_length(self) -> int:
        """The tokens that it adds to the episode before the model samples."""
        if self.parent is None:
            return len(self.prefix)
        return self.context_length - self.parent.context_length - len(self.parent.sampled.ids)


def _cut(message: dict[str, Any], length: int) -> dict[str, Any]:
    content = map_text(message["content"], lambda text: f"{text[:length]} [cut]" if len(text) > length else text)
    return message | {"content": content}


@dataclass(eq=False)
class Episode:
    """Its turns form a tree, which has one branch unless an agent rewrites its history or holds several chats."""

    prompt: Prompt
    seed: int
    limits: Limits
    chat: Chat
    environment: Any = None
    turns: list[Turn] = field(default_factory=list)  # in the order in which they were taken
    counts: Counter[str] = field(default_factory=Counter)
    truncated: bool = False
    was_refused: bool = False  # a turn, for a limit
    was_abandoned: bool = False  # a reply, for which nobody waited
    is_playing: bool = True  # not while it waits for a place among `max_agents`
    has_ended: bool = False
    agent_reward: float | None = None
    overran: bool = False  # its agent met a limit and gave no score
    error: str | None = None
    _spent: int = 0

    @property
    def is_at_its_end(self) -> bool:
        """Whether no turn may follow, however short."""
        has_begun = bool(self.turns) or self.was_abandoned
        return len(self.turns) >= self.limits.turns or (has_begun and time.monotonic() > self.limits.deadline)

    def at_limit(self, why: str, code: str = "episode_limit") -> Refusal:
        self.truncated = self.was_refused = True
        return Refusal(why, code)

    def _out_of_tokens(self) -> Refusal:
        why = f"This episode has no room for that within sampling.max_new_tokens={self.limits.tokens}."
        return self.at_limit(why, "context_length_exceeded")

    def room(self, turn: Turn, has_begun: bool = False) -> int:
        """The tokens that the trainer's limits leave for this turn."""
        if len(self.turns) >= self.limits.turns if has_begun else self.is_at_its_end:
            raise self.at_limit(f"This episode has reached max_turns={self.limits.turns}, or its timeout.")
        if (length := turn.context_length) >= self.limits.context:
            why = f"These messages have {length} tokens, and the maximum context length is {self.limits.context}."
            raise self.at_limit(why, "context_length_exceeded")
        if (left := self.limits.tokens - self._spent - turn.observation_length) <= 0:
            raise self._out_of_tokens()
        return int(min(left, self.limits.context - length))

    def follow(self, parent: Turn, observation: Messages, seed: int, may_cut: bool = False) -> Turn:
        """Messages that do not fit may be cut, to half of the room, so that the model can still answer."""
        room = self.limits.tokens - self._spent
        turn = self._turn_after(parent, observation, seed, room - 1)
        kept = min(8 * room, max(len(text_of(message)) for message in observation)) if may_cut else 0
        while turn is None and (kept := kept * 3 // 4):
            turn = self._turn_after(parent, [_cut(message, kept) for message in observation], seed, room // 2)
        if turn is not None:
            return turn
        if any(images_of(message["content"]) for message in observation):
            warn(
                f"An episode is truncated at an image, whose tokens do not fit into what is left of "
                f"sampling.max_new_tokens={self.limits.tokens}. Raise that, or return smaller images."
            )
        raise self._out_of_tokens()

    def _turn_after(self, parent: Turn, observation: Messages, seed: int, limit: int) -> Turn | None:
        """The turn that follows these messages, or None if they have more than `limit` tokens."""
        row = parent.prompt.row
        encoder = self.chat.encoder
        said, text = self.chat.between(row, parent.sampled.ids[-1], observation)
        if encoder.is_far_past(limit, text, row):
            return None
        images = [image for message in observation for image in images_of(message["content"])]
        if images:
            try:
                prompt = continued(encoder, parent.prompt, parent.prefix + parent.sampled.ids, text, images)
            except DataError as error:  # the model may have chosen the image's shape
                warn(f"An episode is truncated at an image. {error}")
                raise self.at_limit(str(error)) from error
            turn = Turn(prompt, seed, parent.tools, parent, list(map(without_pixels, observation)))
        else:
            ids = encoder.ids_of(said + text, row)  # together, since an end token may swallow the space after it
            turn = Turn(parent.prompt, seed, parent.tools, parent, observation, ids[1:] if said else ids)
        return turn if turn.observation_length <= limit else None

    def take(self, turn: Turn, sampled: Completion) -> None:
        """Another turn may have used some of the room since this one was sent, so the limits are applied again."""
        room = self.room(turn, has_begun=True)
        count, text = self._until_stop(sampled.ids[:room], turn.stop)
        cut_off = text is None and (sampled.truncated or count < len(sampled.ids))
        turn.sampled = Completion(sampled.ids[:count], sampled.logprobs[:count], cut_off, sampled.loss_mask[:count])
        turn.sampled.kept = sampled.kept[:count]
        turn.sampled.experts = [experts[: turn.context_length + count] for experts in sampled.experts]
        before = turn.prompt.ids[-_LOOK_BACK:] + turn.prefix
        context = before[: len(before) - len(turn.opening)][-_LOOK_BACK:]
        message = turn.opening + turn.sampled.ids
        turn.reply = self.chat.read(context, message, () if cut_off else turn.tools)
        if text is not None and not turn.reply.calls:  # a stop string may close a call, and is then part of it
            turn.reply = self.chat.read(context, message, turn.tools, self.chat.decode(turn.opening) + text)
        self.turns.append(turn)
        self._spent += turn.observation_length + count
        self.truncated |= cut_off and (count < turn.max_tokens or count == room)
        self.counts["malformed_calls"] += turn.reply.malformed is not None

    def _until_stop(self, ids: list[int], stops: list[str]) -> tuple[int, str | None]:
        """The number of tokens up to the end of the first stop string, and the text before it if there is one."""

        def has_stopped(count: int) -> bool:
            text = self.chat.decode(ids[:count])
            return any(stop in text for stop in stops)

        if not (stops and has_stopped(len(ids))):
            return len(ids), None
        count = bisect_left(range(len(ids) + 1), True, key=has_stopped)
        text = self.chat.decode(ids[:count])
        return count, text[: min(text.find(stop) for stop in stops if stop in text)]

    def completion(self) -> Completion:
        """The branches end to end. A turn that several branches hold has loss in the first."""
        whole = Completion([], [], self.truncated, environment=self.environment, error=self.error)
        whole.agent_reward = self.agent_reward
        whole.overran = self.overran
        whole.text = self.turns[-1].reply.text if self.turns else ""
        whole.turns = []
        chats: list[list[Turn]] = []
        for turn in self.turns:
            number = next((n for n, chat in enumerate(chats) if chat[-1] is turn.parent), len(chats))
            if number == len(chats):
                chats.append([])
            chats[number].append(turn)
            shown = turn.prompt.row.prompt if turn.parent is None and number else turn.observation
            calls = [{"type": "function", "function": call} for call in turn.reply.calls]
            own = {"role": "assistant", "content": turn.reply.text} | ({"tool_calls": calls} if calls else {})
            whole.turns += [{**message, "branch": number} if number else message for message in (*shown, own)]  # type: ignore[dict-item,misc]
        if self.error is None:
            for chat in chats:
                for _, branch in groupby(chat, lambda turn: turn.prompt):
                    _append_branch(whole, list(branch))
        return whole


def _append_branch(whole: Completion, turns: list[Turn]) -> None:
    start = len(whole.ids)
    for turn in turns:
        context = turn.prefix if turn is turns[0] else turn.observation_ids + turn.opening
        if turn.sampled.kept:
            whole.kept = whole.kept_by_token + [0] * len(context) + turn.sampled.kept
        whole.ids += context + turn.sampled.ids
        whole.logprobs += [0.0] * len(context) + turn.sampled.logprobs
        whole.loss_mask += [False] * len(context) + turn.sampled.loss_mask
    whole.branches.append(Branch(turns[0].prompt, len(whole.ids) - start))
    if all(turn.sampled.experts for turn in turns):
        # Each turn has the experts of its whole context. A token that was read again keeps its first ones.
        by_turn = [turn.sampled.experts[0] for turn in turns]
        experts = by_turn[-1].clone()
        for earlier in reversed(by_turn[:-1]):
            experts[: len(earlier)] = earlier.where(earlier != UNKNOWN_EXPERT, experts[: len(earlier)])
        whole.experts.append(experts)
