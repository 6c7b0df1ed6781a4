"""A worked example's tokens under real chat templates."""

import pytest
from real_templates import CALLERS, FAMILIES, real_tokenizer
from tiny_models import tiny_model

from lightning_grpo import DataError, PromptDataModule
from lightning_grpo.data.encoder import PromptEncoder
from lightning_grpo.data.replies import ReplyEncoder

MODEL = tiny_model("llama", vocab_size=320, max_position_embeddings=4096)
TOOLS = [{"name": "look_up", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}]
CALL = {"id": "call00000", "type": "function", "function": {"name": "look_up", "arguments": {"city": "Oslo"}}}


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def turns_of(family, record, ends=()):
    """The text before each run of tokens with loss, that run's text, and the tokenizer."""
    tokenizer = real_tokenizer(family)
    stop_ids = frozenset([tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(list(ends))])
    data = PromptDataModule([record], reply_column="reply")
    data.setup()
    (row,) = data.feeds["train"].known_rows()
    turns = []
    for sample in ReplyEncoder(PromptEncoder(tokenizer, MODEL, stop_ids))(row):
        starts = [index for index in sample.targets if index - 1 not in sample.targets]
        stops = [index + 1 for index in sample.targets if index + 1 not in sample.targets]
        for start, stop in zip(starts, stops, strict=True):
            assert [token in stop_ids for token in sample.ids[start:stop]] == [False] * (stop - start - 1) + [True]
            turns.append(
                (tokenizer.decode(sample.prompt.ids + sample.ids[:start]), tokenizer.decode(sample.ids[start:stop]))
            )
    return turns, tokenizer


@pytest.mark.parametrize("family", FAMILIES | CALLERS)
def test_each_turn_follows_the_prompt_that_generation_would_have(family):
    messages = chat("First question", "First answer", "Second question", "Second answer")
    turns, tokenizer = turns_of(family, {"prompt": messages})
    for (before, written), place in zip(turns, (1, 3), strict=True):
        assert before == tokenizer.apply_chat_template(messages[:place], tokenize=False, add_generation_prompt=True)
        assert written.endswith(messages[place]["content"] + tokenizer.eos_token) and "question" not in written


@pytest.mark.parametrize(
    ("family", "ends"),
    [("qwen3", []), ("llama3_1", []), ("gptoss", ["<|call|>"]), ("gemma4", ["<|tool_response>"]), ("glm4moe", [])],
)
def test_a_call_has_loss_and_its_result_has_none(family, ends):
    result = {"role": "tool", "name": "look_up", "tool_call_id": "call00000", "content": "Rain"}
    messages = [*chat("Weather?"), {"role": "assistant", "content": "", "tool_calls": [CALL]}, result]
    ((_, call), (before, answer)), _ = turns_of(
        family, {"prompt": [*messages, chat("", "Wet")[1]], "tools": TOOLS}, ends
    )
    assert "look_up" in call and "Oslo" in call and "Wet" in answer
    assert "Rain" in before and "Rain" not in call + answer and "Oslo" not in answer


def test_reasoning_is_learnt_though_later_turns_do_not_see_it():
    turns, _ = turns_of("qwen3", {"prompt": chat("a", "<think>\nHmm\n</think>\n\nb", "c", "d")})
    assert turns[0][1] == "<think>\nHmm\n</think>\n\nb<|im_end|>" and "Hmm" not in turns[1][0]


@pytest.mark.parametrize("reply", ["42", 42, "42<|im_end|>", [{"role": "assistant", "content": "42"}]])
def test_only_the_column_has_loss_after_a_prompt_with_turns(reply):
    ((_, written),), _ = turns_of("smollm2", {"prompt": chat("a", "b", "c"), "reply": reply})
    assert written == "42<|im_end|>"


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ("a<|im_end|>b", "goes on after the end token"),
        ([{"role": "assistant", "tool_calls": [CALL]}], "drops a tool call"),
        ("a" * 5000, "does not fit the model's context"),
        ("a" * 4090, "less the reply's 4091"),
    ],
    ids=["end token", "call", "long reply", "long together"],
)
def test_a_reply_that_could_not_be_generated_is_refused(reply, message):
    with pytest.raises(DataError, match=message):
        turns_of("smollm2", {"prompt": "a", "reply": reply})
