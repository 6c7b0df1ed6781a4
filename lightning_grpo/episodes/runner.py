"""Plays a rollout's episodes: each is a coroutine on the module's event loop, and awaits the engine."""

import asyncio
import inspect
import json
import math
import time
from collections.abc import Callable, Collection, Coroutine, Generator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from lightning_grpo.data.encoder import PromptEncoder
from lightning_grpo.data.messages import as_chat
from lightning_grpo.episodes.agent import AgentSession, excuse_cut_off
from lightning_grpo.episodes.batcher import Batcher
from lightning_grpo.episodes.chat import ANY_TOOL, Chat, check_reads_calls
from lightning_grpo.episodes.environment_pool import EnvironmentPool, with_observation
from lightning_grpo.episodes.episode import Episode, Limits, Refusal, Turn
from lightning_grpo.episodes.episodes import Episodes, methods_as_tools, takes_steps
from lightning_grpo.episodes.observations import Content, check_sees, content_of
from lightning_grpo.episodes.tools import ToolCall
from lightning_grpo.errors import Blame, CheckError, RewardError
from lightning_grpo.policy.teacher import Teacher
from lightning_grpo.records import Messages, Prompt, Request, Row, own_copy
from lightning_grpo.rewards.loop import BlockWatch, EventLoop, call_user, gather_or_cancel
from lightning_grpo.rollout.base import Stream

if TYPE_CHECKING:
    from lightning_grpo.episodes.endpoint import Endpoint


@dataclass
class ToolLoop:
    settings: Episodes
    batcher: Batcher
    slots: asyncio.Semaphore
    episode: Episode

    async def play(self) -> None:
        episode = self.episode
        prompt = self.episode.prompt
        schemas = [*prompt.row.tools, *self.settings.schemas] if self.tools else []
        turn = await self.batcher.ask(episode, partial(Turn, prompt, episode.seed, schemas))
        while not turn.sampled.truncated and (observation := await self._answer(turn)):
            seed = hash((episode.seed, len(episode.turns))) % 2**31
            try:
                turn = await self.batcher.ask(episode, partial(episode.follow, turn, observation, seed, may_cut=True))
            except Refusal:  # at a limit
                return

    @property
    def tools(self) -> dict[str, Callable[..., Any]]:
        return self.settings.tools | methods_as_tools(self.episode.environment)

    async def _answer(self, turn: Turn) -> Messages:
        """The messages that the model reads next. An empty list ends the episode."""
        episode = self.episode
        reply = turn.reply
        if reply.malformed is not None:
            return [{"role": "tool", "content": f"Error: {reply.malformed}."}]
        if reply.calls and episode.is_at_its_end:  # the model could never read the results
            episode.truncated = True
            return []
        if reply.calls:  # in turn, since one may depend on another
            return [_result(call, await self._call(call)) for call in reply.calls]
        if not takes_steps(episode.environment):
            return []
        title = f"On {episode.prompt.row.where}, the environment"
        try:
            observation = await self._run(title, partial(episode.environment.step, reply.text))
        except TimeoutError:
            episode.counts["timeouts"] += 1
            episode.truncated = True
            return []
        if observation is None:
            return []
        return [{"role": "user", "content": self._content(observation, str, "the environment")}]

    async def _call(self, call: ToolCall) -> Content:
        name = call["name"]
        counts = self.episode.counts
        tools = self.tools
        counts["tool_calls"] += 1
        if name not in tools:
            counts["malformed_calls"] += 1
            return f"Error: there is no tool {name}. The tools are: {', '.join(tools)}."
        try:
            result = await self._run(name, partial(tools[name], **own_copy(call["arguments"])))
        except TimeoutError:
            counts["timeouts"] += 1
            return f"Error: {name} timed out."
        except RewardError as error:
            counts["tool_errors"] += 1
            return f"Error: {error}"
        return self._content(result, partial(json.dumps, default=str, ensure_ascii=False), f"the tool {name}")

    async def _run(self, title: str, work: Callable[[], Any]) -> Any:
        async with self.slots:
            try:
                return await call_user(title, work, self.settings.call_timeout)
            except RewardError as error:
                if isinstance(error.__cause__, CheckError):  # a model's text must not stop the run
                    raise TimeoutError from error
                raise

    def _content(self, result: Any, write: Callable[[Any], str], giver: str) -> Content:
        try:
            with Blame("writing the result"):
                content = content_of(result, write, giver)
        except RewardError as error:
            self.episode.counts["tool_errors"] += 1
            return f"Error: {error}"
        check_sees(self.episode.chat.encoder, content, f"On {self.episode.prompt.row.where}, {giver}")
        return content


def _result(call: ToolCall, content: Content) -> dict[str, Any]:
    own_id = {"tool_call_id": call["id"]} if "id" in call else {}
    return {"role": "tool", "name": call["name"], "content": content, **own_id}


@dataclass(frozen=True, slots=True)
class Start:
    """What an episode begins with."""

    prompt: Prompt
    environment: Any  # the user's


@dataclass(frozen=True, slots=True)
class Engine:
    """What episodes need of one rollout."""

    stream: Stream
    encoder: PromptEncoder  # of the thread that generates
    stop_ids: Collection[int]
    longest: int | None  # the tokens that it takes, if it has a limit of its own
    check: Callable[[], None]  # raises when the run ends


class Runner:
    def __init__(self, settings: Episodes, loop: EventLoop, encoder: PromptEncoder, teacher: Teacher | None) -> None:
        self.settings = settings
        self.loop = loop
        self.environments = EnvironmentPool(settings, loop)
        self._chat = Chat(encoder, (), settings.parse_calls)
        self._teacher = teacher
        self._endpoint: Endpoint | None = None
        self._environment_checked = False

    def check(self, row: Row) -> None:
        """Refuses a chat template that would lose a message. A factory's environments are checked when they exist."""
        settings = self.settings
        kind = settings.environment
        has_methods = inspect.isclass(kind) and not takes_steps(kind)
        tools = [ANY_TOOL] if has_methods else []
        row = with_observation(settings.as_chat(row), "", tools)
        if settings.agent is not None:
            row = Row(row.where, as_chat("Begin."), format=row.format)
        self._check_template(row, bool(settings.tools) or has_methods, settings.agent is not None or takes_steps(kind))

    def _check_template(self, row: Row, tools: bool, follow_ups: bool) -> None:
        if tools:
            self._chat.check_shows_tools(row)
            self._chat.between(row, -1, [{"role": "tool", "content": "Done."}])
            check_reads_calls(self._chat, row)
        if follow_ups:
            self._chat.between(row, -1, as_chat("Go on."))

    def begin(self, rows: list[Row], count: int, max_new_tokens: int) -> list[list[Start]]:
        """For each row, its episodes. A row whose prompt is too long and may be skipped has none."""
        groups = []
        for members in self.environments.begin(list(map(self.settings.as_chat, rows)), count, self._chat):
            if not self._environment_checked and (environment := members[0][1]) is not None:
                self._check_template(members[0][0], bool(methods_as_tools(environment)), takes_steps(environment))
            self._environment_checked = True
            room = 1 if self.settings.agent else max_new_tokens  # an agent's requests are measured as they come
            prompts = {key: self._chat.encoder(row, room) for key, row in {id(row): row for row, _ in members}.items()}
            encoded = [(prompts[id(row)], environment) for row, environment in members]
            starts = [Start(prompt, environment) for prompt, environment in encoded if prompt is not None]
            if len(starts) < count:
                self.environments.close(environment for _, environment in members)
            groups.append(starts if len(starts) == count else [])
        return groups

    def play(
        self, requests: list[Request], starts: list[list[Start]], engine: Engine
    ) -> Generator[list[Episode], None, None]:
        """Yields each group's episodes as soon as the last of them has ended."""
        groups = self._episodes(requests, starts, engine)
        batcher = Batcher(list(chain(*groups)), engine.stream, BlockWatch(self.loop), self.settings)
        if self.settings.agent is not None and self._endpoint is None:
            from lightning_grpo.episodes import endpoint  # aiohttp comes with an extra

            self._endpoint = endpoint.Endpoint()
        playing = self.loop.submit(self._play_all(groups, batcher))
        unfinished = list(groups)
        try:
            while unfinished:
                engine.check()
                batcher.serve()
                if playing.done():
                    playing.result()  # which raises an episode's error
                for group in [group for group in unfinished if all(episode.has_ended for episode in group)]:
                    unfinished.remove(group)
                    excuse_cut_off(group)
                    yield group
        finally:
            if unfinished:  # an agent must meet its cancellation before a refusal, or that would cut its clean-up short
                self.loop.cancel(playing)
            batcher.close()

    def _episodes(self, requests: list[Request], starts: list[list[Start]], engine: Engine) -> list[list[Episode]]:
        settings = self.settings
        chat = Chat(engine.encoder, engine.stop_ids, settings.parse_calls)
        contexts = engine.encoder.context, engine.longest, self._teacher.context if self._teacher else None
        limits = Limits(
            turns=settings.max_turns,
            tokens=max((request.max_new_tokens for request in requests), default=0),
            context=min(filter(None, contexts), default=math.inf) if settings.agent else math.inf,
            deadline=time.monotonic() + (settings.timeout or math.inf),
        )
        groups = []
        for request, members in zip(requests, starts, strict=True):
            pairs = zip(request.seeds, members, strict=True)
            groups.append([Episode(start.prompt, seed, limits, chat, start.environment) for seed, start in pairs])
        return groups

    async def _play_all(self, groups: list[list[Episode]], batcher: Batcher) -> None:
        places = asyncio.Semaphore(self.settings.max_agents or sum(map(len, groups)))
        tool_slots = asyncio.Semaphore(self.settings.concurrency)

        async def until_over(episode: Episode, play: Callable[[], Coroutine[Any, Any, None]]) -> None:
            episode.is_playing = not places.locked()
            async with places:
                episode.is_playing = True
                try:
                    await play()
                finally:
                    episode.is_playing = False
            episode.has_ended = True

        work = []
        for group in groups:
            prompts: dict[bytes, Prompt] = {}
            for episode in group:
                if self._endpoint is None:
                    work.append(until_over(episode, ToolLoop(self.settings, batcher, tool_slots, episode).play))
                else:
                    session = AgentSession(self.settings, batcher, episode, prompts, self._teacher)
                    work.append(until_over(episode, partial(self._endpoint.play, session)))
        await gather_or_cancel(work)

    def close(self) -> None:
        self.environments.close()
        if self._endpoint is not None:
            self._endpoint.close()
        self._endpoint = None
