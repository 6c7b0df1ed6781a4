"""Plays a rollout's episodes: each is a coroutine on the module's event loop, and awaits the engine."""

import asyncio
import inspect
import math
import time
from collections.abc import Callable, Collection, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from lightning_grpo.data.encoder import PromptEncoder
from lightning_grpo.episodes.agent import AgentSession, excuse_cut_off
from lightning_grpo.episodes.batcher import Batcher, Generate
from lightning_grpo.episodes.call_format import ANY_TOOL, check_reads_calls
from lightning_grpo.episodes.chat import Chat
from lightning_grpo.episodes.environment import methods_as_tools, takes_steps
from lightning_grpo.episodes.environment_pool import BLOCKING_GRACE, EnvironmentPool, with_observation
from lightning_grpo.episodes.episode import Episode, Limits
from lightning_grpo.episodes.episodes import Episodes
from lightning_grpo.episodes.tool_loop import ToolLoop
from lightning_grpo.policy.teacher import Teacher
from lightning_grpo.records import Group, Prompt, Request, Row
from lightning_grpo.rewards.loop import BlockWatch, EventLoop, gather_or_cancel

if TYPE_CHECKING:
    from lightning_grpo.episodes.endpoint import Endpoint

Start = tuple[Prompt, Any]  # an episode's prompt and its environment


@dataclass(frozen=True, slots=True)
class Engine:
    """What episodes need of one rollout."""

    generate: Generate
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
            starts = [(prompt, environment) for row, environment in members if (prompt := prompts[id(row)]) is not None]
            if len(starts) < count:
                self.environments.close(environment for _, environment in members)
            groups.append(starts if len(starts) == count else [])
        return groups

    def play(
        self, requests: list[Request], starts: list[list[Start]], engine: Engine, count: Callable[[str, float], None]
    ) -> list[Group]:
        settings = self.settings
        chat = Chat(engine.encoder, engine.stop_ids, self.settings.parse_calls)
        contexts = engine.encoder.context, engine.longest, self._teacher.context if self._teacher else None
        context = min(filter(None, contexts), default=math.inf)
        budget = max((r.max_new_tokens for r in requests), default=0)
        deadline = settings.timeout or math.inf
        limits = Limits(
            settings.max_turns, budget, context if settings.agent else math.inf, time.monotonic() + deadline
        )
        groups = [
            [
                Episode(prompt, seed, limits, chat, environment)
                for seed, (prompt, environment) in zip(r.seeds, some, strict=True)
            ]
            for r, some in zip(requests, starts, strict=True)
        ]
        everyone = [e for group in groups for e in group]
        in_step = torch.are_deterministic_algorithms_enabled()
        batcher = Batcher(everyone, engine.generate, in_step, agents=settings.agent is not None)
        if settings.agent is not None and self._endpoint is None:
            from lightning_grpo.episodes import endpoint  # aiohttp comes with an extra

            self._endpoint = endpoint.Endpoint()
        playing = self.loop.submit(self._play_all(groups, batcher))
        try:
            batcher.serve(playing, BlockWatch(self.loop), settings.call_timeout + BLOCKING_GRACE, engine.check)
        finally:
            playing.cancel()
            batcher.close()
        for group in groups:
            excuse_cut_off(group)
        for episode in everyone:
            count("episode/turns", len(episode.turns))
            for name in ("tool_calls", "malformed_calls", "tool_errors", "timeouts"):
                count(f"episode/{name}", episode.counts[name])
        results = [Group(group[0].prompt, [episode.completion() for episode in group]) for group in groups]
        if settings.agent:
            for completion in (c for group in results for c in group.completions):
                count("episode/failed", completion.error is not None)
                count("episode/branches", len(completion.branches))
        return results

    async def _play_all(self, groups: list[list[Episode]], batcher: Batcher) -> None:
        async def until_over(episode: Episode, play: Callable[[], Coroutine[Any, Any, None]]) -> None:
            episode.is_playing = not places.locked()
            async with places:
                episode.is_playing = True
                try:
                    await play()
                finally:
                    episode.is_playing = False

        places = asyncio.Semaphore(self.settings.max_agents or sum(map(len, groups)))
        slots = asyncio.Semaphore(self.settings.concurrency)
        work = []
        for group in groups:
            prompts: dict[bytes, Prompt] = {}
            for episode in group:
                if self._endpoint is None:
                    work.append(until_over(episode, ToolLoop(self.settings, batcher, slots, episode).play))
                else:
                    session = AgentSession(self.settings, batcher, episode, prompts, self._teacher)
                    work.append(until_over(episode, partial(self._endpoint.play, session)))
        await gather_or_cancel(work)

    def close(self) -> None:
        self.environments.close()
        if self._endpoint is not None:
            self._endpoint.close()
        self._endpoint = None
