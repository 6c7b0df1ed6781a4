"""The settings of multi-turn rollouts, and what an environment is: ours, or one of TRL's kind."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from transformers.utils import get_json_schema
from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException

from lightning_grpo.data.messages import as_chat
from lightning_grpo.episodes.tools import ToolCall, parse_tool_calls
from lightning_grpo.errors import require, require_counts
from lightning_grpo.records import Row, own_copy
from lightning_grpo.rewards.function import Parameters, lacking_column, resolve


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


def named_arguments(function: Callable[..., Any], row: Row, **more: str) -> dict[str, Any]:
    """What a user's function asks for, of the row's columns, its prompt and `more`."""
    parameters = Parameters.of(function)
    offered = {**row.columns, "prompt": row.prompt, **more}
    return own_copy({name: offered[name] for name in offered if parameters.takes_all or name in parameters.named})


def environment(completion: str, environment: Any) -> Any:
    return environment.reward() if takes_steps(environment) else getattr(environment, "get_reward", lambda: None)()


def agent(completion: str, agent_reward: float | None) -> float | None:
    return agent_reward


class Episodes:
    """Lets the model take several turns: with tools, with an environment, or as the model behind your own agent.

    Args:
        tools: Functions, plain or async, with type hints and a Google-style docstring for the chat template.
        environment: Makes a new `Environment`, or one of TRL's kind, on each call; its class will do.
        max_turns: Messages that the model may write. `max_new_tokens` limits the whole episode.
        call_timeout: Seconds for one tool call or one step of the environment, and that an agent may be silent.
        timeout: Seconds after which no new turn of a rollout begins.
        concurrency: Tool calls and steps of environments that run at once.
        parse_calls: Finds the calls in a message, for a model with another format; raises ValueError if malformed.
        agent: A function, plain or async, that plays an episode through OpenAI's chat completions. It gets what it
            names of `base_url`, `api_key`, `prompt` and the row's columns, and returns a reward or None.
        max_agents: Episodes of the agent that run at once on each rank; by default the whole batch.
    """

    def __init__(
        self,
        tools: Sequence[Callable[..., Any]] = (),
        environment: type | Callable[..., Any] | None = None,  # without `type`, a YAML could not name a class
        max_turns: int = 8,
        call_timeout: float = 60.0,
        timeout: float | None = None,
        concurrency: int = 16,
        parse_calls: Callable[[str], list[ToolCall]] = parse_tool_calls,
        agent: Callable[..., Any] | None = None,
        max_agents: int | None = None,
    ) -> None:
        built_in = bool(tools) or environment is not None
        require(built_in or agent is not None, "Episodes needs tools, an environment or both, or else an agent.")
        require(not built_in or agent is None, "An agent runs its own tools. Drop tools and environment, or the agent.")
        require(environment is None or callable(environment), "environment must make an Environment. Pass its class.")
        require_counts(max_turns=max_turns, concurrency=concurrency, max_agents=max_agents)
        require(agent is not None or max_agents is None, "max_agents needs an agent. For tools, set concurrency.")
        require(call_timeout > 0 and (timeout is None or timeout > 0), "call_timeout and timeout must be above 0.")
        self.tools = {tool.__name__: tool for tool in tools}
        require(len(self.tools) == len(tools), "Two tools have the same name. Rename one.")
        self.schemas = schemas_of(self.tools)
        self.environment = environment
        self.max_turns = max_turns
        self.concurrency = concurrency
        self.call_timeout = call_timeout
        self.timeout = timeout
        self.parse_calls = parse_calls
        if agent is not None and find_spec("aiohttp") is None:
            raise ImportError("Training an agent needs a server. Run: pip install 'lightning-grpo[agents]'")
        self.agent = None if agent is None else resolve(agent)
        self.max_agents = max_agents

    @property
    def own_rewards(self) -> list[Callable[..., Any]]:
        """What stands before the module's rewards, with a weight of 1."""
        if self.agent is not None:
            return [agent]
        kind = self.environment
        unscored = inspect.isclass(kind) and not (takes_steps(kind) or hasattr(kind, "get_reward"))
        return [] if kind is None or unscored else [environment]

    def as_chat(self, row: Row) -> Row:
        """The row with its prompt as a chat if there are tools, which only a chat template can show."""
        return replace(row, prompt=as_chat(row.prompt)) if self.tools else row

    def check_columns(self, row: Row) -> None:
        for name in Parameters.of(self.agent).required if self.agent else ():
            if name not in (*row.columns, "prompt", "base_url", "api_key"):
                raise lacking_column("The agent", name, row, "It can also take prompt, base_url and api_key.")
