"""Train on a verifiers environment. Run: pip install verifiers==0.4.0 && python examples/verifiers_task.py"""

import os
import re
from uuid import uuid4

import lightning as L
import verifiers.v1 as vf
from openai import AsyncOpenAI
from peft import LoraConfig
from verifiers.v1.dialects.chat import message_to_wire

from lightning_grpo import Episodes, GRPOModule, PromptDataModule, Sampling

__all__ = ["Chat", "Sums"]  # verifiers finds a taskset and a harness in the `__all__` of the module that an id names


class Sum(vf.Task):
    @vf.reward
    async def correct(self, task: vf.TaskData, trace: vf.Trace) -> float:
        total = sum(map(int, re.findall(r"\d+", task.prompt)))
        return float(re.findall(r"\d+", trace.last_reply)[-1:] == [str(total)])


class Sums(vf.Taskset[Sum]):
    def load(self) -> list[Sum]:
        return [Sum(vf.TaskData(prompt=f"What is {a} + {b}?")) for a in range(2, 20) for b in range(2, 10)]


class Chat(vf.Harness[vf.HarnessConfig]):
    """One reply for each turn, in this process. The built-in harnesses download a program and start it."""

    APPENDS_SYSTEM_PROMPT = SUPPORTS_RESUME = True
    NEEDS_CONTAINER = EXECUTES_CODE = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data) -> vf.ProgramResult:
        system = [vf.SystemMessage(content=data.system_prompt)] if data.system_prompt else []
        chat = [vf.UserMessage(content=data.prompt)] if isinstance(data.prompt, str) else data.prompt
        async with AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            await client.chat.completions.create(model=ctx.model, messages=list(map(message_to_wire, system + chat)))
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")


# Without a runtime, verifiers would start a hosted sandbox and open a tunnel to it.
ENV = {"taskset": {"id": __name__}, "agent": {"harness": {"id": __name__}, "runtime": {"type": "subprocess"}}}


async def play(task: vf.Task, base_url: str, api_key: str) -> float:
    env = vf.load_environment(vf.resolve_env_config(ENV))
    variable = f"POLICY_API_KEY_{uuid4().hex}"  # verifiers takes a key only from the process's environment
    os.environ[variable] = api_key
    try:
        async with env.serving():
            client = vf.EvalClientConfig(base_url=base_url, api_key_var=variable)
            episode = await env.run_episode(task, vf.ModelContext("policy", client))
    finally:
        del os.environ[variable]
    if not episode.ok:
        raise RuntimeError(episode.errors or [trace.last_error for trace in episode.traces])
    return sum(trace.reward for trace in episode.traces)


def job(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> tuple[GRPOModule, PromptDataModule]:
    module = GRPOModule(
        model,
        episodes=Episodes(agent=play),
        lora=LoraConfig(r=16, target_modules="all-linear"),
        sampling=Sampling(num_generations=8, max_new_tokens=16),
        learning_rate=3e-4,
    )
    tasks = vf.load_taskset(vf.resolve_env_config(ENV).taskset)
    rows = [{"prompt": task.data.prompt_text, "task": task} for task in tasks]
    return module, PromptDataModule(rows, batch_size=2, chat=True)


if __name__ == "__main__":
    L.seed_everything(0)
    L.Trainer(max_steps=10, gradient_clip_val=1.0, log_every_n_steps=1).fit(*job())
