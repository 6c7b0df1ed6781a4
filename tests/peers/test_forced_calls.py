"""A forced `tool_choice` with real chat templates, and the agent frameworks that send one."""

import json
import socket

import dense
import harness
import openai
import pydantic
import pydantic_ai
import pytest
import smolagents
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from real_templates import real_tokenizer
from talking import line_of
from tiny_models import tiny_model
from trl.chat_template_utils import add_response_schema

from lightning_grpo import Episodes, PromptDataModule, Sampling
from lightning_grpo.rollout import Completion, Rollout

TEXT = "split on </think> or </tool_call> first"
JSON = json.dumps({"text": TEXT})
PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "What."}}}
QWEN = f"parameter=text>\n{TEXT}\n</parameter>\n</function>\n</tool_call>"
GLM = f"arg_key>text</arg_key><arg_value>{TEXT}</arg_value></tool_call>"
# What must end the context for "required", what a named function adds to that, and what the model then writes.
CALLS = {
    "qwen3": ('</think>\n\n<tool_call>\n{"name": "', 'save", "arguments": {', JSON[1:] + "}\n</tool_call>"),
    "qwen3_5_think": ("</think>\n\n<tool_call>\n<function=", "save>\n<", QWEN),
    "nemotron_3_nano": ("<think>\n</think>\n<tool_call>\n<function=", "save>\n<", QWEN),
    "llama3_1": ('<|end_header_id|>\n\n{"name": "', 'save", "parameters": {', JSON[1:] + "}"),
    "gemma4": ("model\n<|tool_call>call:", "save{", f'text:<|"|>{TEXT}<|"|>}}<tool_call|>'),
    "gptoss": ("assistant to=functions.", "save<|channel|>commentary json<|message|>{", JSON[1:]),
    "mistral_medium_3_5": ("[/INST][TOOL_CALLS]", "save[ARGS]{", JSON[1:]),
    "lfm2": ("assistant\n<|tool_call_start|>[", "save(", f"text='{TEXT}')]<|tool_call_end|>"),
    "lfm2_2_5_v3": ("<think></think><|tool_call_start|>[", "save(", f"text='{TEXT}')]<|tool_call_end|>"),
    "glm4moe": ("</think>\n<tool_call>", "save\n<", GLM),
    "glm4_7": ("<think></think><tool_call>", "save<", GLM),
    "olmo3_instruct": ("assistant\n<function_calls>", "save(", f'text="{TEXT}")</function_calls>'),
}


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch):
    """These frameworks can reach hosted APIs. Any other address fails the test before it is looked up."""

    def look_up(host, *arguments, plain=socket.getaddrinfo, **options):
        assert host in ("127.0.0.1", b"127.0.0.1")
        return plain(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    pydantic_ai.Agent.instrument_all(False)


class Writes(Rollout):
    def __init__(self, write):
        self.write, self.seen = write, []

    def generate(self, requests, sampling):
        def one(request, seed):
            tokenizer = self.context.tokenizer
            text = self.write(tokenizer.decode(request.ids), seed) + tokenizer.eos_token
            ids = tokenizer.encode(text, add_special_tokens=False)
            self.seen.append((request.ids, ids))
            return Completion(ids, [-1.0] * len(ids), False)

        return [[one(request, seed) for seed in request.seeds] for request in requests]


def train(tokenizer, agent, engine, **options):
    model = tiny_model("llama", vocab_size=len(tokenizer), max_position_embeddings=16384, num_hidden_layers=1)
    data = PromptDataModule([{"prompt": "What is 2 + 3?"}], chat=False)
    options |= dict(episodes=Episodes(agent=agent), rollout=engine, sampling=Sampling(2, 900), rewards=[])
    return harness.fit(model, data, processor=tokenizer, **options)


@pytest.mark.parametrize("family", CALLS)
def test_a_forced_call_begins_as_the_template_writes_it(family):
    opening, name, rest = CALLS[family]
    functions = [{"name": tool, "description": "Acts.", "parameters": PARAMETERS} for tool in ("load", "save")]
    options = dict(model="policy", tools=[{"type": "function", "function": function} for function in functions])

    def agent(prompt, base_url, api_key):
        create = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create
        for choice in ("required", {"type": "function", "function": {"name": "save"}}):
            reply = create(messages=[{"role": "user", "content": prompt}], tool_choice=choice, **options)
            (call,) = reply.choices[0].message.tool_calls
            assert (call.function.name, call.function.arguments) == ("save", JSON)
        return 1

    def write(context, seed):
        assert context.endswith((opening, opening + name))
        return rest if context.endswith(name) else name + rest

    tokenizer = real_tokenizer(family)
    if family in ("qwen3", "glm4moe", "lfm2_2_5_v3"):
        add_response_schema(tokenizer)
    assert train(tokenizer, agent, Writes(write)).logged[0]["train/episode/failed"] == 0


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def with_smolagents(prompt, base_url, api_key):
    model = smolagents.OpenAIModel("policy", api_base=base_url, api_key=api_key)
    agent = smolagents.ToolCallingAgent([smolagents.tool(add)], model, verbosity_level=smolagents.LogLevel.OFF)
    agent.prompt_templates["system_prompt"] = "Use the tools."  # its own has thousands of this tokenizer's bytes
    return int(agent.run(prompt))


class Sum(pydantic.BaseModel):
    answer: int


async def with_pydantic_ai(prompt, base_url, api_key):
    model = OpenAIChatModel("policy", provider=OpenAIProvider(base_url=base_url, api_key=api_key))
    return (await pydantic_ai.Agent(model, tools=[add], output_type=Sum).run(prompt)).output.answer


@pytest.mark.parametrize(("agent", "final"), [(with_smolagents, "final_answer"), (with_pydantic_ai, "final_result")])
def test_a_framework_that_forces_its_calls_trains_on_exactly_what_was_sampled(agent, final):
    def write(context, seed):
        assert context.endswith('<tool_call>\n{"name": "')
        if "1005" in context:  # the sum, so the tool has run
            return f'{final}", "arguments": {{"answer": {next(answers)}}}}}\n</tool_call>'
        return 'add", "arguments": {"a": 1002, "b": 3}}\n</tool_call>'

    answers, tokenizer = iter([4, 5]), real_tokenizer("qwen3")
    run = train(tokenizer, agent, engine := Writes(write))
    assert run.logged[0]["train/episode/tool_calls"] == 2 and run.logged[0]["train/rewards/agent"] == 4.5
    first = engine.seen[0]
    finals = [turn for turn in engine.seen if turn != first]
    lines = [line_of([first, last], a) for last, a in zip(finals, dense.advantages([4, 5]), strict=True)]
    assert harness.error_of(run, lines=lines) < 1e-4
