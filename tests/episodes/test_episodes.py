import json
import threading

import dense
import harness
import pytest
from harness import Counter, error_of, fit
from tiny_models import tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lightning_grpo import Episodes, PromptDataModule, RewardError, Sampling
from lightning_grpo.episodes.tools import parse_tool_calls
from lightning_grpo.rollout import Completion, Rollout

TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_an_episode_has_the_dense_gradient_over_the_models_own_tokens(family):
    options = dict(
        sampling=Sampling(4, 60, stop_token_ids=list(range(100, 130))), episodes=Episodes(environment=Counter)
    )
    run = fit(tiny_model(family), PromptDataModule(harness.rows(), chat=True), reward_weights=None, **options)
    lines = []
    for group in run.groups[0]:
        assert group.prompt.ids[-3] == 40 + group.prompt.row.columns["number"]
        rewards = [harness.varied("", c.ids) + len("".join(c.environment.heard)) for c in group.completions]
        for completion, advantage in zip(group.completions, dense.advantages(rewards), strict=True):
            told = [token for token, own in zip(completion.ids, completion.loss_mask, strict=True) if not own]
            assert completion.truncated or [token for token in told if token != 2] == [5, 51, 6, 5, 52, 6]
            lines.append(dense.Line(group.prompt.ids, completion.ids, advantage, completion.loss_mask))
            sampled = [value for value, own in zip(completion.logprobs, completion.loss_mask, strict=True) if own]
            assert sampled == pytest.approx(dense.scores(run.plain, lines[-1])[0].tolist(), abs=1e-4)
    assert run.logged[0]["train/episode/turns"] > 2
    assert error_of(run, lines=lines) < 1e-4


def characters():
    letters = Tokenizer(models.WordLevel({"</s>": 2, **{chr(n): n for n in range(10, 127)}}, "?"))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.FixedLength(1), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="</s>", chat_template=TEMPLATE)


class Says(Rollout):
    def __init__(self, *messages):
        self.messages = messages

    def generate(self, requests, sampling):
        def one(request):
            turn = self.context.tokenizer.decode(request.prefix).count("<assistant>")
            ids = [*map(ord, self.messages[min(turn, len(self.messages) - 1)]), 2]
            kept = ids[: request.max_new_tokens]
            return Completion(kept, [-1.0] * len(kept), truncated=kept != ids)

        return [[one(request) for _ in request.seeds] for request in requests]


def divide(a: int, b: int) -> float:
    """Divides.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return a / b


async def echo() -> str:
    """Answers with a token that would end a turn."""
    return "x</s>y"


def hang() -> None:
    """Never returns in time."""
    threading.Event().wait(3)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def play(*messages, tokens=400, **limits):
    options = dict(
        episodes=Episodes([divide, echo, hang], **limits), sampling=Sampling(2, tokens), processor=characters()
    )
    run = fit(tiny_model("llama", max_position_embeddings=512), [{"prompt": "Go"}], rollout=Says(*messages), **options)
    completion = run.groups[0][0].completions[0]
    told = characters().decode(
        [token for token, own in zip(completion.ids, completion.loss_mask, strict=True) if not own]
    )
    return completion, told, run.logged[0]


def test_a_tools_output_is_in_the_context_and_out_of_the_loss():
    completion, told, logged = play(call("divide", a=6, b=3), "It is 2")
    assert told == "\n<tool>2.0</s>\n<assistant>"
    assert completion.text == "It is 2" and not completion.truncated
    assert [turn["role"] for turn in completion.turns] == ["assistant", "tool", "assistant"]
    assert logged["train/episode/tool_calls"] == 1


@pytest.mark.parametrize(
    ("message", "reply", "count"),
    [
        (call("divide", a=1, b=0), "ZeroDivisionError", "tool_errors"),
        (call("divide", c=1), "unexpected keyword", "tool_errors"),
        (call("multiply"), "no tool multiply", "malformed_calls"),
        ("<tool_call>{oops</tool_call>", "must be JSON", "malformed_calls"),
        (call("hang"), "timed out", "timeouts"),
        (call("echo"), "x< /s>y", "tool_calls"),
    ],
)
def test_a_failed_call_becomes_a_message_and_a_count(message, reply, count):
    _, told, logged = play(message, "Sorry", call_timeout=0.5)
    assert reply in told and logged[f"train/episode/{count}"] == 1


@pytest.mark.parametrize(("limits", "turns"), [({"max_turns": 2}, 2), ({"tokens": 90}, 1), ({"timeout": 1e-9}, 1)])
def test_limits_on_turns_tokens_and_time(limits, turns):
    completion, _, logged = play(call("divide", a=6, b=3), **limits)
    assert completion.truncated and completion.loss_mask[-1] and logged["train/episode/turns"] == turns


@pytest.mark.parametrize(
    "text",
    [
        "<think>" + call("other") + "</think>" + call("f", x=1),
        "<tool_call><function=f>\n<parameter=x>\n1\n</parameter></function></tool_call>",
        '{"name": "f", "parameters": {"x": 1}}',
    ],
)
def test_the_common_forms_of_a_call(text):
    assert parse_tool_calls(text) == [{"name": "f", "arguments": {"x": 1}}]


def test_an_environment_that_raises_names_the_row():
    class Broken(Counter):
        def step(self, message):
            raise KeyError("gone")

    with pytest.raises(RewardError, match="train, row 0, the environment raised KeyError"):
        fit(tiny_model("llama"), harness.rows(4), episodes=Episodes(environment=Broken), rollout=harness.Scripted([2]))
