"""Multi-turn rollouts on any engine. What the model samples is kept as ids; only what it is told gets tokenised."""

import inspect
import json
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from transformers.utils import get_json_schema
from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException

from lightning_grpo.data.encoder import PromptEncoder
from lightning_grpo.episodes.tools import ToolCall, parse_tool_calls, start
from lightning_grpo.errors import Blame, DataError, RewardError, require, require_counts
from lightning_grpo.records import Completion, Group, Messages, Prompt, Request, Row, own_copy

_MARK = "lightning-grpo-message-mark"


class Environment(ABC):
    """One episode's world. Each completion gets an instance of its own."""

    def reset(self, **columns: Any) -> str | None:
        """Starts an episode for a row, with the columns that it names. What it returns is added to the prompt."""
        return None

    @abstractmethod
    def step(self, message: str) -> str | None:
        """Answers the model's message, or returns None to end the episode."""

    @abstractmethod
    def reward(self) -> float | None:
        """Scores the episode once it is over."""


def environment(completion: str, environment: Environment) -> float | None:
    """The reward under which an environment's own score is logged."""
    return environment.reward()


@dataclass(eq=False)
class _Episode:
    prompt: Prompt
    seed: int
    completion: Completion
    over: bool = False
    faults: Counter[str] = field(default_factory=Counter)

    @staticmethod
    def new(prompt: Prompt, seed: int, world: Environment | None) -> "_Episode":
        return _Episode(prompt, seed, Completion([], [], False, turns=[], environment=world))

    def request(self, turn: int, budget: int) -> Request:
        ids = self.completion.ids
        return Request(self.prompt, [hash((self.seed, turn)) % 2**31], budget - len(ids), list(ids))


class Episodes:
    """Lets the model call tools, or talk to an environment, for several turns.

    Args:
        tools: Functions, plain or async, with type hints and a Google-style docstring for the chat template.
        environment: Makes a new `Environment` on each call; its class will do.
        max_turns: Messages that the model may write. `max_new_tokens` limits the whole episode.
        call_timeout: Seconds for one tool call or one step of the environment.
        timeout: Seconds after which no new turn of a rollout begins.
        concurrency: Episodes whose tools run at once, in threads.
        parse_calls: Finds the calls in a message, for a model with another format; raises ValueError if malformed.
    """

    def __init__(
        self,
        tools: Sequence[Callable[..., Any]] = (),
        environment: Callable[..., Any] | None = None,
        max_turns: int = 8,
        call_timeout: float = 60.0,
        timeout: float | None = None,
        concurrency: int = 16,
        parse_calls: Callable[[str], list[ToolCall]] = parse_tool_calls,
    ) -> None:
        require(bool(tools) or environment is not None, "Episodes needs tools, an environment or both.")
        require(environment is None or callable(environment), "environment must make an Environment. Pass its class.")
        require_counts(max_turns=max_turns, concurrency=concurrency)
        require(call_timeout > 0 and (timeout is None or timeout > 0), "call_timeout and timeout must be above 0.")
        try:
            self.schemas = [get_json_schema(tool) for tool in tools]
        except (DocstringParsingException, TypeHintParsingException) as error:
            raise ValueError(f"A tool needs type hints, and a docstring with an Args section: {error}") from error
        self.tools = {tool.__name__: tool for tool in tools}
        require(len(self.tools) == len(tools), "Two tools have the same name. Rename one.")
        self.environment, self.max_turns, self.concurrency = environment, max_turns, concurrency
        self.call_timeout, self.timeout, self.parse_calls = call_timeout, timeout, parse_calls

    def as_chat(self, row: Row) -> Row:
        if self.tools and isinstance(row.prompt, str):
            return replace(row, prompt=[{"role": "user", "content": row.prompt}])
        return row

    def check(self, encoder: PromptEncoder, row: Row) -> None:
        prompt = self.as_chat(row).prompt
        if self.tools and not isinstance(prompt, str):
            shown = encoder.template.render(row, prompt) != encoder.template.render(row, prompt, with_tools=False)
            require(shown, "This model's chat template ignores tools. Use one that shows them, or an environment.")

    def begin(self, row: Row, count: int) -> tuple[Row, list[Any]]:
        """The row with the first observation added, and an environment for each completion."""
        row = self.as_chat(row)
        if self.environment is None:
            return row, [None] * count
        with Blame(f"On {row.where}, the environment"):
            worlds = [self.environment() for _ in range(count)]
            parameters = inspect.signature(worlds[0].reset).parameters
            takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
            columns = {k: v for k, v in {**row.columns, "prompt": row.prompt}.items() if takes_all or k in parameters}
            first, *others = (world.reset(**own_copy(columns)) for world in worlds)
        if any(other != first for other in others):
            raise RewardError(
                f"On {row.where}, reset gave different observations, but a group shares one prompt. "
                "Derive it from the row's columns."
            )
        if not first:
            return row, worlds
        if isinstance(row.prompt, str):
            return replace(row, prompt=f"{row.prompt}\n\n{first}"), worlds
        *earlier, last = row.prompt
        content = last["content"]
        content = f"{content}\n\n{first}" if isinstance(content, str) else [*content, {"type": "text", "text": first}]
        return replace(row, prompt=[*earlier, last | {"content": content}]), worlds

    def play(
        self,
        requests: list[Request],
        worlds: list[list[Any]],
        generate: Callable[[list[Request]], list[list[Completion]]],
        encoder: PromptEncoder,
        decode: Callable[[list[int]], str],
        count: Callable[[str, float], None],
    ) -> list[Group]:
        deadline = time.monotonic() + (self.timeout or float("inf"))
        groups = [list(map(partial(_Episode.new, r.prompt), r.seeds, w)) for r, w in zip(requests, worlds, strict=True)]
        live = everyone = [episode for group in groups for episode in group]
        budget = max((request.max_new_tokens for request in requests), default=0)
        for turn in range(1, self.max_turns + 1):
            turns = [completion for some in generate(requests) for completion in some]
            for episode, new in zip(live, turns, strict=True):
                self._take_turn(episode, new, decode)
            last = turn == self.max_turns or time.monotonic() > deadline
            with ThreadPoolExecutor(self.concurrency) as pool:
                replies = list(pool.map(partial(self._reply, last=last), live))
            for episode, reply in zip(live, replies, strict=True):
                self._append(episode, reply, encoder, 0 if last else budget)
            if not (live := [episode for episode in live if not episode.over]):
                break
            requests = [episode.request(turn, budget) for episode in live]
        for episode in everyone:
            count("episode/turns", sum(message["role"] == "assistant" for message in episode.completion.turns or ()))
            for name in ("tool_calls", "malformed_calls", "tool_errors", "timeouts"):
                count(f"episode/{name}", episode.faults[name])
        return [Group(group[0].prompt, [episode.completion for episode in group]) for group in groups]

    @staticmethod
    def _take_turn(episode: _Episode, new: Completion, decode: Callable[[list[int]], str]) -> None:
        whole = episode.completion
        whole.ids += new.ids
        whole.logprobs += new.logprobs
        whole.loss_mask += new.loss_mask
        whole.text, whole.truncated = decode(new.ids), new.truncated
        assert whole.turns is not None
        whole.turns.append({"role": "assistant", "content": whole.text})

    def _reply(self, episode: _Episode, last: bool) -> Messages:
        """What the model is told next. Nothing ends the episode."""
        completion = episode.completion
        if completion.truncated:
            return []
        try:
            calls = self.parse_calls(completion.text) if self.tools else []
        except ValueError as error:
            episode.faults["malformed_calls"] += 1
            return [{"role": "tool", "content": f"Error: {error}."}]
        if calls and last:  # the model could never read the results
            completion.truncated = True
            return []
        if calls:
            assert completion.turns is not None
            completion.turns[-1]["tool_calls"] = [{"type": "function", "function": call} for call in calls]
            return [{"role": "tool", "name": call["name"], "content": self._call(episode, call)} for call in calls]
        if completion.environment is None:
            return []
        step = partial(completion.environment.step, completion.text)
        try:
            observation = start(f"On {episode.prompt.row.where}, the environment", step).result(self.call_timeout)
        except TimeoutError:
            episode.faults["timeouts"] += 1
            completion.truncated = True
            return []
        return [] if observation is None else [{"role": "user", "content": str(observation)}]

    def _call(self, episode: _Episode, call: ToolCall) -> str:
        name, faults = call["name"], episode.faults
        faults["tool_calls"] += 1
        if name not in self.tools:
            faults["malformed_calls"] += 1
            return f"Error: there is no tool {name}. The tools are: {', '.join(self.tools)}."
        try:
            result = start(name, partial(self.tools[name], **call["arguments"])).result(self.call_timeout)
        except TimeoutError:
            faults["timeouts"] += 1
            return f"Error: {name} timed out."
        except RewardError as error:
            faults["tool_errors"] += 1
            return f"Error: {error}"
        return result if isinstance(result, str) else json.dumps(result, default=str, ensure_ascii=False)

    def _append(self, episode: _Episode, reply: Messages, encoder: PromptEncoder, budget: int) -> None:
        whole = episode.completion
        ids = self._between_turns(episode, reply, encoder) if reply and budget else []
        episode.over = not reply or len(whole.ids) + len(ids) >= budget
        if episode.over:
            whole.truncated = whole.truncated or bool(reply)
            return
        whole.ids += ids
        whole.logprobs += [0.0] * len(ids)
        whole.loss_mask += [False] * len(ids)
        whole.turns = [*(whole.turns or ()), *reply]

    @staticmethod
    def _between_turns(episode: _Episode, reply: Messages, encoder: PromptEncoder) -> list[int]:
        """The ids that the chat template puts between the end of the model's message and the start of its next."""
        row, tokenizer = episode.prompt.row, encoder.tokenizer
        reply = [message | {"content": encoder.defused(message["content"])} for message in reply]
        if isinstance(row.prompt, str):
            return encoder.ids_of("".join(f"\n{m['content']}\n" for m in reply), row)
        # A stand-in for the message: templates rewrite earlier turns, by dropping their reasoning for one.
        before = row.prompt[:-1] if row.prompt[-1]["role"] == "assistant" else row.prompt
        messages = [*before, {"role": "assistant", "content": _MARK}, *reply]
        _, found, text = encoder.template.render(row, messages).partition(_MARK)
        if not found:
            raise DataError("This model's chat template drops earlier assistant messages, so it cannot take turns.")
        closing = tokenizer.decode(episode.completion.ids[-1:])
        text = text.lstrip().removeprefix(closing) if closing.strip() and text.lstrip().startswith(closing) else text
        return encoder.ids_of(text, row)
