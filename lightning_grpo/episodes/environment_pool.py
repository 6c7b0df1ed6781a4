"""The environments of a run, from their making to their `close`."""

import asyncio
import hashlib
import inspect
from collections.abc import Coroutine, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_grpo.data.encoder import PromptEncoder
from lightning_grpo.data.images import ImageSource
from lightning_grpo.data.messages import as_chat, is_image, parts_of, text_of
from lightning_grpo.episodes.chat import Chat
from lightning_grpo.episodes.episodes import Episodes, methods_as_tools, named_arguments, schemas_of, takes_steps
from lightning_grpo.episodes.observations import check_sees, content_of, images_of
from lightning_grpo.errors import Blame, RewardError
from lightning_grpo.log import log
from lightning_grpo.records import Row
from lightning_grpo.rewards.loop import EventLoop, call_user, gather_or_cancel

BLOCKING_GRACE = 10.0  # seconds past `call_timeout`, for which async code may hold the loop before the run stops


def with_observation(row: Row, observation: str, tools: list[dict[str, Any]]) -> Row:
    prompt = as_chat(row.prompt) if tools else row.prompt
    if observation and isinstance(prompt, str):
        prompt = f"{prompt}\n\n{observation}"
    elif observation and not isinstance(prompt, str):
        content = prompt[-1]["content"]
        part = {"type": "text", "text": observation}
        content = f"{content}\n\n{observation}" if isinstance(content, str) else [*content, part]
        prompt = [*prompt[:-1], prompt[-1] | {"content": content}]
    return replace(row, prompt=prompt, tools=[*row.tools, *tools])


def _with_images(row: Row, images: list[ImageSource], encoder: PromptEncoder) -> Row:
    """After the row's own. Where those have no placeholders, the encoder adds one for each of both."""
    messages = as_chat(row.prompt)
    text = "".join(map(text_of, messages))
    parts = [part for message in messages for part in parts_of(message)]
    if images and row.images and (encoder.image_token in text or "<image>" in text or any(map(is_image, parts))):
        if isinstance(row.prompt, str) or isinstance(row.prompt[-1]["content"], str):
            mark = encoder.placeholder if encoder.image_token in text else "<image>"
            row = with_observation(row, mark * len(images), [])
        else:
            last = row.prompt[-1] | {"content": [*row.prompt[-1]["content"], *[{"type": "image"}] * len(images)]}
            row = replace(row, prompt=[*row.prompt[:-1], last])
    return replace(row, images=[*row.images, *images]) if images else row


class EnvironmentPool:
    def __init__(self, settings: Episodes, loop: EventLoop) -> None:
        self.settings = settings
        self.loop = loop
        self._open: dict[int, Any] = {}

    def begin(self, rows: list[Row], count: int, chat: Chat) -> list[list[tuple[Row, Any]]]:
        """For each completion of each row: the row with the first observation and the tools, and the environment."""
        if (make := self.settings.environment) is None:
            return [[(row, None)] * count for row in rows]
        environments = []
        firsts = []
        for row in rows:
            for _ in range(count):
                with Blame(f"On {row.where}, the environment"):
                    environments.append(environment := make())
                    self._open[id(environment)] = environment
                    firsts.append(environment.reset(**named_arguments(environment.reset, row)))
        if pending := [index for index, first in enumerate(firsts) if inspect.isawaitable(first)]:
            resets = self._wait(self._reset(rows[index // count], firsts[index]) for index in pending)
            for index, first in zip(pending, resets, strict=True):
                firsts[index] = first
        shares = [slice(index * count, (index + 1) * count) for index in range(len(rows))]
        return [self._begun(row, environments[own], firsts[own], chat) for row, own in zip(rows, shares, strict=True)]

    async def _reset(self, row: Row, pending: Any) -> Any:
        title = f"On {row.where}, the environment"
        seconds = self.settings.call_timeout
        try:
            return await call_user(title, partial(asyncio.wait_for, pending, None), seconds)
        except TimeoutError as error:
            raise RewardError(f"{title} took over call_timeout={seconds:g} s to reset. Raise that.") from error

    @staticmethod
    def _begun(row: Row, environments: list[Any], firsts: list[Any], chat: Chat) -> list[tuple[Row, Any]]:
        tools = schemas_of(methods_as_tools(environments[0]))
        begun: dict[tuple[Any, ...], Row] = {}  # by observation
        members = []
        for environment, first in zip(environments, firsts, strict=True):
            giver = f"On {row.where}, the environment"
            content = content_of(first or "", str, giver)
            check_sees(chat.encoder, content, giver)
            text = chat.escape_control_tokens(text_of({"content": content}), "user")
            images = images_of(content)
            key = (text, *((image.value.size, hashlib.blake2b(image.value.tobytes()).digest()) for image in images))
            if key not in begun:
                begun[key] = _with_images(with_observation(row, text, tools), images, chat.encoder)
            members.append((begun[key], environment))
        if takes_steps(environments[0]) and len(begun) > 1:
            raise RewardError(
                f"On {row.where}, reset gave different observations, but a group shares one prompt. "
                "Derive it from the row's columns."
            )
        return members

    def close(self, environments: Iterable[Any] | None = None) -> None:
        """By default all that are open. Each is closed once, and a failure is only reported."""
        keys = list(self._open) if environments is None else map(id, environments)
        closing = [environment for key in keys if hasattr(environment := self._open.pop(key, None), "close")]
        try:
            self._wait(map(self._close, closing)) if closing else None
        except RewardError as error:
            log.warning("%s", error)

    async def _close(self, environment: Any) -> None:
        try:
            await call_user("An environment's close", environment.close, self.settings.call_timeout)
        except (RewardError, TimeoutError) as error:
            log.warning("%s", str(error) or "An environment's close took over call_timeout.")

    def _wait(self, work: Iterable[Coroutine[Any, Any, Any]]) -> list[Any]:
        pending = self.loop.submit(gather_or_cancel(work))
        try:
            return self.loop.result(pending, self.settings.call_timeout + BLOCKING_GRACE, lambda: None)
        finally:
            pending.cancel()
