"""Plays a rollout's episodes: each is a coroutine on the module's event loop, and awaits the engine."""

import asyncio
import inspect
import math
import time
from collections.abc import Callable, Collection, Coroutine, Generator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from lightning_grpo.data.encoder import PromptEncoder
from lightning_grpo.episodes.agent import AgentSession, excuse_cut_off
from lightning_grpo.episodes.batcher import Batcher
from lightning_grpo.episodes.call_format import ANY_TOOL, check_reads_calls
from lightning_grpo.episodes.chat import Chat
from lightning_grpo.episodes.environment import methods_as_tools, takes_steps
from lightning_grpo.episodes.environment_pool import BLOCKING_GRACE, EnvironmentPool, with_observation
from lightning_grpo.episodes.episode import Episode, Limits
from lightning_grpo.episodes.episodes import Episodes
from lightning_grpo.episodes.tool_loop import ToolLoop
from lightning_grpo.policy.teacher import Teacher
from lightning_grpo.records import Prompt, Request, Row
from lightning_grpo.rewards.loop import BlockWatch, EventLoop, gather_or_cancel
from lightning_grpo.rollout.stream import Stream

if TYPE_CHECKING:
    from lightning_grpo.episodes.endpoint import Endpoint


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
        kind = self.settings.environment
        has_methods = inspect.isclass(kind) and not takes_steps(kind)
        tools = [ANY_TOOL] if has_methods else []
        row = with_observation(settings.as_chat(row), "", tools)
        if settings.agent is not None:
            row = Row(row.where, [{"role": "user", "content": "Begin."}], format=row.format)
        self._check_template(row, bool(settings.tools) or has_methods, settings.agent is not None or takes_steps(kind))

    def _check_template(self, row: Row, tools: bool, follow_ups: bool) -> None:
        if tools:
            self._chat.check_tools(row)
            check_reads_calls(self._chat, row)
        if follow_ups:
            self._chat.check_follow_up(row)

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
        batcher = Batcher(
            [episode for group in groups for episode in group],
            engine.stream,
            BlockWatch(self.loop),
            patience=self.settings.call_timeout + BLOCKING_GRACE,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            has_agents=self.settings.agent is not None,
        )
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
