"""Environments, ours and TRL's, and the rewards under which an episode's own score is logged."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from transformers.utils import get_json_schema
from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException

from lightning_grpo.records import own_copy
from lightning_grpo.rewards.function import Parameters


class Environment(ABC):
    """One episode's world. Each completion gets an instance of its own, and each method may be async."""

    def reset(self, **columns: Any) -> Any:
        """Starts an episode, with the columns that it names. Text or images that it returns join the prompt."""
        return None

    @abstractmethod
    def step(self, message: str) -> Any:
        """Answers the model's message with text or images, or returns None to end the episode."""

    @abstractmethod
    def reward(self) -> Any:
        """Scores the episode once it is over, with a number or None."""

    def close(self) -> Any:
        """Called once the rewards are in, and also when the episode or the run has failed."""
        return None


def takes_steps(instance: Any) -> bool:
    """Ours answers messages. TRL's has tools for methods, which may include a `step`. Takes a class too."""
    return all(callable(getattr(instance, name, None)) for name in ("step", "reward"))


def methods_as_tools(instance: Any) -> dict[str, Callable[..., Any]]:
    if instance is None or takes_steps(instance):
        return {}
    names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction) if not name.startswith("_")]
    return {name: getattr(instance, name) for name in names if name not in ("reset", "get_reward", "close")}


def schemas_of(tools: Mapping[str, Callable[..., Any]]) -> list[dict[str, Any]]:
    try:
        return [get_json_schema(tool) for tool in tools.values()]
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise ValueError(f"A tool needs type hints, and a docstring with an Args section: {error}") from error


def named_arguments(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    parameters = Parameters.of(function)
    if parameters.takes_all:
        return own_copy(dict(offered))
    return own_copy({name: offered[name] for name in parameters.named if name in offered})


def environment(completion: str, environment: Any) -> Any:
    return environment.reward() if takes_steps(environment) else getattr(environment, "get_reward", lambda: None)()


def agent(completion: str, agent_reward: float | None) -> float | None:
    return agent_reward
