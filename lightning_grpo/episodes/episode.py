"""One episode's turns. What the model samples is kept as ids; only what it is told gets tokenised."""

import math
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from lightning_grpo.episodes.chat import Chat, Reply
from lightning_grpo.episodes.tools import Schemas
from lightning_grpo.records import Branch, Completion, Messages, Prompt

_LOOK_BACK = 64  # tokens, in which a template may have begun the model's message


class Refusal(Exception):
    """A turn that cannot be taken. The codes are those that an agent gets."""

    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True, slots=True)
class Limits:
    turns: int
    tokens: int  # all after the prompts, sampled or told
    context: float = math.inf
    deadline: float = math.inf  # of `time.monotonic`


@dataclass(eq=False)
class Turn:
    """One message of the model's, with what led to it."""

    prompt: Prompt
    seed: int
    tools: Schemas
    parent: "Turn | None" = None
    told: Messages = field(default_factory=list)  # since the parent
    told_ids: list[int] = field(default_factory=list)
    most: float = math.inf  # tokens, and then stop strings, with which an agent may shorten the reply
    stop: list[str] = field(default_factory=list)
    sampled: Completion = field(default_factory=lambda: Completion([], [], False))
    reply: Reply = field(default_factory=lambda: Reply("", ""))

    def __post_init__(self) -> None:
        earlier = [] if self.parent is None else self.parent.prefix + self.parent.sampled.ids
        self.prefix: list[int] = earlier + self.told_ids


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
    is_playing: bool = True
    agent_reward: float | None = None
    error: str | None = None
    _spent: int = 0

    @property
    def is_at_its_end(self) -> bool:
        """Whether no turn may follow, however short."""
        return len(self.turns) >= self.limits.turns or (bool(self.turns) and time.monotonic() > self.limits.deadline)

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
        if (length := len(turn.prompt.ids) + len(turn.prefix)) >= self.limits.context:
            why = f"These messages have {length} tokens, and the maximum context length is {self.limits.context}."
            raise self.at_limit(why, "context_length_exceeded")
        if (left := self.limits.tokens - self._spent - len(turn.told_ids)) <= 0:
            raise self._out_of_tokens()
        return int(min(left, self.limits.context - length))

    def follow(self, parent: Turn, told: Messages, seed: int, may_cut: bool = False) -> Turn:
        """Messages that do not fit may be cut, to half of the room, so that the model can still answer."""
        row, last_id, room = parent.prompt.row, parent.sampled.ids[-1], self.limits.tokens - self._spent
        ids = self.chat.between(row, last_id, told, room - 1)
        kept = min(8 * room, max(len(message["content"]) for message in told)) if may_cut else 0
        while ids is None and (kept := kept * 3 // 4):
            cut = [m | {"content": f"{m['content'][:kept]} [cut]"} if len(m["content"]) > kept else m for m in told]
            if (ids := self.chat.between(row, last_id, cut, room // 2)) is not None:
                told = cut
        if ids is None:
            raise self._out_of_tokens()
        return Turn(parent.prompt, seed, parent.tools, parent, told, ids)

    def take(self, turn: Turn, sampled: Completion) -> None:
        """Another turn may have used some of the room since this one was sent, so the limits are applied again."""
        room, decode = self.room(turn, has_begun=True), self.chat.decode
        count, text = min(room, len(sampled.ids)), None
        if any(stop in decode(sampled.ids[:count]) for stop in turn.stop):
            count = next(n for n in range(1, count + 1) if any(s in decode(sampled.ids[:n]) for s in turn.stop))
            text = decode(sampled.ids[:count])
            text = text[: min(text.find(stop) for stop in turn.stop if stop in text)]
        cut_off = text is None and (sampled.truncated or count < len(sampled.ids))
        turn.sampled = Completion(sampled.ids[:count], sampled.logprobs[:count], cut_off, sampled.loss_mask[:count])
        context = (turn.prompt.ids[-_LOOK_BACK:] + turn.prefix)[-_LOOK_BACK:]
        turn.reply = self.chat.read(context, turn.sampled.ids, () if cut_off else turn.tools)
        if text is not None and not turn.reply.calls:  # a stop string may close a call, and is then part of it
            turn.reply = self.chat.read(context, turn.sampled.ids, turn.tools, text)
        self.turns.append(turn)
        self._spent += len(turn.told_ids) + count
        self.truncated |= cut_off and (count < turn.most or count == room)
        self.counts["malformed_calls"] += turn.reply.malformed is not None

    def completion(self) -> Completion:
        """The branches end to end. A turn that several branches hold has loss in the first."""
        whole = Completion([], [], self.truncated, environment=self.environment, error=self.error)
        whole.agent_reward, whole.text = self.agent_reward, self.turns[-1].reply.text if self.turns else ""
        whole.turns = []
        branches: list[list[Turn]] = []
        for turn in self.turns:
            number = next((n for n, branch in enumerate(branches) if branch[-1] is turn.parent), len(branches))
            branches[number : number + 1] = [[*(branches[number] if number < len(branches) else ()), turn]]
            shown = turn.prompt.row.prompt if turn.parent is None and number else turn.told
            calls = [{"type": "function", "function": call} for call in turn.reply.calls]
            own = {"role": "assistant", "content": turn.reply.text} | ({"tool_calls": calls} if calls else {})
            whole.turns += [{**message, "branch": number} if number else message for message in (*shown, own)]  # type: ignore[dict-item,misc]
        for branch in branches if self.error is None else ():
            start = len(whole.ids)
            for turn in branch:
                context = turn.prefix if turn is branch[0] else turn.told_ids
                whole.ids += context + turn.sampled.ids
                whole.logprobs += [0.0] * len(context) + turn.sampled.logprobs
                whole.loss_mask += [False] * len(context) + turn.sampled.loss_mask
            whole.branches.append(Branch(branch[0].prompt, len(whole.ids) - start))
        return whole
