"""The settings of multi-turn rollouts."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from lightning_grpo.episodes import environment as environments
from lightning_grpo.episodes.tools import ToolCall, parse_tool_calls
from lightning_grpo.errors import RewardError, require, require_counts
from lightning_grpo.records import Row
from lightning_grpo.rewards.function import Parameters, resolve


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
        self.schemas = environments.schemas_of(self.tools)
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
            return [environments.agent]
        kind = self.environment
        unscored = inspect.isclass(kind) and not (environments.takes_steps(kind) or hasattr(kind, "get_reward"))
        return [] if kind is None or unscored else [environments.environment]

    def as_chat(self, row: Row) -> Row:
        """The row with its prompt as a chat if there are tools, which only a chat template can show."""
        if self.tools and isinstance(row.prompt, str):
            return replace(row, prompt=[{"role": "user", "content": row.prompt}])
        return row

    def check_columns(self, row: Row) -> None:
        if self.agent:
            for name in Parameters.of(self.agent).required:
                if name not in (*row.columns, "prompt", "base_url", "api_key"):
                    raise RewardError(
                        f"The agent needs {name!r}, but {row.where} has no such column (it has: "
                        f"{', '.join(row.columns) or 'none'}). It can also take prompt, base_url and api_key."
                    )
