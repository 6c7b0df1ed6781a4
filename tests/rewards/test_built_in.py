import harness
import pytest
import torch
from tiny_models import build, tiny_config
from transformers import LlamaForSequenceClassification

from lightning_grpo.rewards import (
    ExactMatch,
    JSONSchema,
    LengthPenalty,
    MathEquivalence,
    ReasoningFormat,
    RegexMatch,
    RewardModel,
)


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("So 3 and 4.\n#### 1,200", "Work 5.\n#### 1200", 1),
        ("#### 1201", "#### 1,200", 0),
        ("It is $\\boxed{1{,}200}$, not 7", 1200, 1),
        ("\\boxed{\\frac{1}{2}}", "0.5", 1),
        ("#### 3/4", "\\boxed{0.75}", 1),
        ("\\boxed{2\\sqrt{2}}", "\\sqrt{8}", 1),
        ("\\boxed{-3}", "3", 0),
        ("She pays $18.00 in all, so the answer is 18.", "18", 1),
        ("#### Step 1\nThe answer is 42", "42", 1),
        ("<think>\\boxed{5}</think> It is 6", "5", 0),
        ("", "5", 0),
        ("5", "", None),
    ],
)
def test_mathematical_equivalence(completion, answer, expected):
    assert MathEquivalence()(completion, answer=answer) == expected


def test_exact_match():
    assert [ExactMatch()(text, answer="007") for text in (" 007\n", "7", "<think>a</think>007")] == [1, 0, 1]
    assert ExactMatch("City", ignore_case=True)("PARIS", city="Paris") == 1


def test_regular_expressions():
    assert [RegexMatch(r"\d+", full)("a 12") for full in (False, True)] == [1, 0]
    with pytest.raises(ValueError, match="not a regular expression"):
        RegexMatch("(")


@pytest.mark.parametrize(
    ("completion", "expected"),
    [("<think>a</think>b", 1), ("a</think>b", 1), ("<think>a", 0), ("a</think>", 0), ("a</think>b</think>c", 0)],
)
def test_the_reasoning_format_accepts_a_tag_that_the_template_opened(completion, expected):
    assert ReasoningFormat()(completion) == expected


def test_json_schema():
    reward = JSONSchema({"type": "object", "required": ["a"], "properties": {"a": {"type": "number"}}})
    texts = ['{"a": 1}', '```json\n{"a": 1}\n```', '{"a": "1"}', '{"a": NaN}', "[" * 100_000]
    assert [reward(text) for text in texts] == [1, 1, 0, 0, 0]


def test_the_soft_length_penalty():
    assert [LengthPenalty(4, 8)("", [0] * length) for length in (4, 6, 8, 20)] == [0, -0.5, -1, -1]


def test_a_reward_model_scores_a_batch_as_it_scores_each_text():
    model, words = build(LlamaForSequenceClassification, tiny_config("llama", num_labels=1)), harness.tokenizer()
    prompts, completions = ["w5 w6 ", "w7 "], ["w8", "w9 w10 w11 w12"]
    alone = [
        model(torch.tensor([words(p + c).input_ids])).logits.item() for p, c in zip(prompts, completions, strict=True)
    ]
    assert RewardModel(model, words, device="cpu")(prompts, completions) == pytest.approx(alone, abs=1e-5)
