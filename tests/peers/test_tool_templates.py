"""A call is written as the real template writes it. The next context must be what that template writes after it."""

import agents
import openai
import pytest
from harness import fit
from real_templates import real_tokenizer
from tiny_models import tiny_model
from trl.chat_template_utils import add_response_schema

from lightning_grpo import DataError, Episodes, PromptDataModule, Sampling
from lightning_grpo.rollout import Completion, Rollout

ASKED = [{"role": "user", "content": "Install it."}]
ARGUMENTS = {"force": False, "version": "3.10"}
FAMILIES = ["qwen3", "qwen3_5_think", "llama3_1", "gemma4", "gptoss", "mistral_medium_3_5", "lfm2_2_5", "glm4moe"]
# How a call and an answer begin, where the template writes earlier turns in another way.
REASONING = {"qwen3_5_think": "\n</think>\n\n"}
ANSWERS = {"gptoss": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Done."}
ENDS = {"gemma4": ["<|tool_response>"], "gptoss": ["<|call|>"], "glm4moe": ["<|observation|>"]}  # besides eos


def install(version: str, force: bool) -> str:
    """Installs a release.

    Args:
        version: Which.
        force: Whether to insist.
    """
    return f"Got {version!r} and {force!r}"


class Calls(Rollout):
    def __init__(self, family, tokenizer):
        self.family, self.tokenizer, self.contexts = family, tokenizer, []
        call = {"type": "function", "id": "abcdefghi", "function": {"name": "install", "arguments": ARGUMENTS}}
        self.message = {"role": "assistant", "content": "", "tool_calls": [call]}
        opening, whole = self.render([]), self.render([self.message], add_generation_prompt=False)
        assert whole.startswith(opening)
        self.call = whole.removeprefix(opening).rstrip()

    def render(self, more, add_generation_prompt=True):
        options = dict(tools=[install], tokenize=False, add_generation_prompt=add_generation_prompt)
        return self.tokenizer.apply_chat_template([*ASKED, *more], **options)

    def generate(self, requests, sampling):
        answer = ANSWERS.get(self.family, REASONING.get(self.family, "") + "Done.") + self.tokenizer.eos_token
        self.contexts += [self.tokenizer.decode(request.prefix) for request in requests]
        texts = [self.tokenizer.encode(answer if r.prefix else self.call, add_special_tokens=False) for r in requests]
        return [
            [Completion(list(t), [-1.0] * len(t), False) for _ in r.seeds] for r, t in zip(requests, texts, strict=True)
        ]

    def expected(self):
        result = {"role": "tool", "name": "install", "tool_call_id": "abcdefghi", "content": install(**ARGUMENTS)}
        whole = self.render([self.message, result])
        return self.call + whole.partition(self.call.rpartition("</think>")[2].lstrip())[2]


def train(family, own_parser, engine=None, **episodes):
    tokenizer = real_tokenizer(family)
    if own_parser:
        add_response_schema(tokenizer)
        assert tokenizer.response_template
    model = tiny_model("llama", vocab_size=len(tokenizer), max_position_embeddings=8192, num_hidden_layers=1)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids([tokenizer.eos_token, *ENDS.get(family, ())])
    options = dict(rollout=(engine := engine or Calls(family, tokenizer)), episodes=Episodes(**episodes))
    run = fit(model, PromptDataModule([{"prompt": ASKED}]), processor=tokenizer, sampling=Sampling(2, 900), **options)
    return engine, run


CASES = [(family, own) for family in FAMILIES for own in (False, True) if not (own and "mistral" in family)]


@pytest.mark.parametrize(("family", "own_parser"), CASES)
def test_a_call_and_its_result_round_trip(family, own_parser):
    engine, run = train(family, own_parser, tools=[install])
    assert engine.contexts[-1] == engine.expected() and run.logged[0]["train/episode/turns"] == 2


@pytest.mark.parametrize(("family", "own_parser"), CASES)
def test_an_agent_on_the_openai_agents_sdk_trains_unchanged(family, own_parser):
    async def solve(prompt, base_url, api_key):
        model = agents.OpenAIChatCompletionsModel("policy", openai.AsyncOpenAI(base_url=base_url, api_key=api_key))
        agent = agents.Agent("installer", model=model, tools=[agents.function_tool(install)])
        if own_parser:
            result = agents.Runner.run_streamed(agent, prompt)
            async for _ in result.stream_events():
                pass
        else:
            result = await agents.Runner.run(agent, prompt)
        return result.final_output.rpartition("</think>")[2].strip() == "Done."

    agents.set_tracing_disabled(True)  # or it uploads each run
    engine, run = train(family, own_parser, agent=solve)
    assert engine.contexts[-1] == engine.expected()
    assert run.logged[0]["train/rewards/agent"] == run.logged[0]["train/episode/branches"] == 1


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("fault", ["malformed", "empty result", "two calls"])
def test_the_model_sees_every_answer_to_an_odd_call(family, fault):
    def odd(text):
        if "Done." in text:
            return []
        if fault == "malformed":
            raise ValueError("Shown")
        return [{"name": "say", "arguments": {"text": t}} for t in ([""] if "empty" in fault else ["Shown", "Too"])]

    def say(text: str) -> str:
        """Repeats.

        Args:
            text: What.
        """
        return text

    engine, run = train(family, False, tools=[say], parse_calls=odd)
    assert run.logged[0]["train/episode/turns"] == 2 and ("empty" in fault or "Shown" in engine.contexts[-1])


def test_a_template_whose_calls_no_parser_reads_is_refused():
    with pytest.raises(ValueError, match="no built-in parser reads that"):
        train("muse_glimmer", False, tools=[install])


@pytest.mark.parametrize("family", ["smollm2", "gemma3", "mistral"])
def test_a_template_without_tools_is_refused(family):
    with pytest.raises((DataError, ValueError), match="ignores tools"):
        train(family, False, engine=Calls("qwen3", real_tokenizer("qwen3")), tools=[install])
