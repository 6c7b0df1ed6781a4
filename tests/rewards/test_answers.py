"""The rewards that compare with an answer, on the answers and completions that people really have."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_grpo.data.messages import opened_reasoning
from lightning_grpo.errors import CheckError
from lightning_grpo.rewards import ExactMatch, JSONSchema, MathEquivalence, ReasoningFormat, RegexMatch, pool

math = MathEquivalence()


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        (r"\boxed{9.1 \times 10^{-31}}", r"1.6 \times 10^{-19}", 0),
        (r"\boxed{\frac{\pi}{10^{31}}}", r"\frac{\pi}{10^{19}}", 0),
        ("So it is 0.00000002 in all.", "0.00000003", 0),
        (r"\boxed{2.5 \times 10^{8}}", "2.5e8", 1),
        (r"\boxed{2.5 \times 10^{8} \text{ m/s}}", "2.5e8", 1),
        (r"\boxed{5 million}", "5000000", 1),
        (r"\boxed{5 \text{ million}}", "5", 0),
        (r"\boxed{0.00001}", 1e-05, 1),
        (r"\boxed{0.1}", np.float32(0.1), 1),
        (r"\boxed{12}", 12.0, 1),
        (r"\boxed{0.333333}", "1/3", 1),
        ("<answer>listen</answer>", "silent", 0),
        (r"\boxed{\text{Silent}}", "silent", 1),
        (r"\boxed{yx}", "xy", 1),
        ("<answer>x < 3</answer>", "x<3", 1),
        ("<answer>x < 4</answer>", "x<3", 0),
        ("\\boxed{42}\n#### 2. Check\nFine.", "42", 1),
        (r"<think>maybe \boxed{5}, but wait", "5", 0),
        (r"<think>no</think>\boxed{5}", "5", 1),
        (r"\boxed{2, 7}", ["2,7"], 1),
        (r"\boxed{7}", {"ground_truth": "7", "style": "rule"}, 1),
        (r"\boxed{7}", [], None),
    ],
)
def test_maths(completion, answer, expected):
    assert math(completion, answer=answer) == expected


@pytest.mark.parametrize("frame", ["#### %s", r"\boxed{%s}", "So the answer is %s."])
@pytest.mark.parametrize(
    ("said", "readings"),
    [
        ("3 dozen", "3 36"),
        ("3 Dozen eggs", "3 36"),
        (r"3 \text{ dozen}", "3 36"),
        ("2 gross", "2 288"),
        ("5 squared", "5 25"),
        ("7 and one half", "7 7.5"),
        ("7 hours and a half", "7 7.5"),
        ("2 thirds", "2 2/3"),
        ("3 quarters of a pie", "3 0.75"),
        ("5 hundred thousand", "5 500"),
        ("4 quintillion", "4"),
        ("negative 4", "4 -4"),
        ("half of 8", "8 4"),
        ("the square root of 16", "16 4"),
        ("more than 5", "5"),
        ("5 or more", "5"),
        ("5 times two", "5 10"),
        ("5 factorial", "5 120"),
        ("2 sin theta", "2"),
        ("2 sec theta", "2"),
        ("4 cos x", "4"),
        ("3 log two", "3"),
        ("6 pi", "6"),
    ],
)
def test_words_are_not_computed_with_and_equal_only_the_same_words(frame, said, readings):
    assert {math(frame % said, answer=number) for number in readings.split()} == {0}
    assert {math(frame % number, answer=said) for number in readings.split()} == {0}
    assert math(rf"\boxed{{{said}}}", answer=said) == 1


@pytest.mark.parametrize(
    "frame", ["#### %s", r"\boxed{%s}", "So the answer is %s.", "Half of 90 is 45, so she has %s."]
)
@pytest.mark.parametrize(
    ("said", "wrong"),
    [
        ("3 apples", "36"),
        ("3 quarters", "0.75"),
        ("500 gross profit", "72000"),
        ("3 fifth graders", "0.6"),
        ("5 times", "10"),
        ("5 more pens", "6"),
        ("5 meters squared", "25"),
        ("5 square feet", "25"),
        ("60 miles per hour", "1"),
        ("18 dollars over two weeks", "9"),
    ],
)
def test_a_unit_changes_nothing(frame, said, wrong):
    assert [math(frame % said, answer=answer) for answer in (said.split()[0], wrong)] == [1, 0]


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("The answer is 3 dozen, after 2 days.", "3", 0),
        ("\\boxed{3}? No, the answer is 3 dozen.", "3", 0),
        ("She has 3 dozen.", "3", 0),
        ("She has twice 1,200.", "1200", 0),
        ("The answer is 2sin theta.", "2", 0),
        (r"\boxed{2*sqrt(3)}", r"2\sqrt{3}", 1),
        (r"\boxed{2 sin(x)}", "2", 0),
        (r"\boxed{2 \sin 30}", r"2\sin(30)", 1),
    ],
)
def test_words_in_prose_and_in_formulas(completion, answer, expected):
    assert math(completion, answer=answer) == expected


@pytest.mark.parametrize(
    ("completion", "right", "wrong"),
    [
        ("\\boxed{1234}? No.\nAnswer: 34", "34", "1234"),
        ("\\boxed{1234}? No. Answer: 34", "34", "1234"),
        ("#### 12\nWait.\n**Final Answer:** $34$", "34", "12"),
        ("<answer>12</answer> No, the answer is 34, since 17 + 17 is that.", "34", "12"),
        ("\\boxed{1} is wrong. The correct answer is \\(\\frac{1}{2}\\).", "0.5", "1"),
        ("The final answer is 12. No.\nAnswer: 34", "34", "12"),
        ("\\boxed{yes}? No.\nAnswer: no", "no", "yes"),
        ("\\boxed{12}, or rather \\boxed {34}", "34", "12"),
        ("Answer: 12? No. \\boxed{34}", "34", "12"),
        ("\\boxed{34}\nThe answer is correct, as step 2 shows.", "34", "2"),
        ("\\boxed{34}\nThe answer is in the box.", "34", "2"),
        ("\\boxed{34}\nThe answer is 100% right.", "34", "100"),
        ("\\boxed{34}\nAnswer:\n1. Add them.", "34", "1"),
        ("The answer is \\boxed{34}, which is 2 more than 32.", "34", "32"),
    ],
)
def test_the_last_answer_counts(completion, right, wrong):
    assert [math(completion, answer=answer) for answer in (right, wrong)] == [1, 0]


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("<think>", "</think>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final <|constrain|>json<|message|>"),
        ("[THINK]", "[/THINK]"),
        ("<|channel>thought\n", "<channel|>"),
        ("<seed:think>", "</seed:think>"),
        ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>"),
    ],
)
def test_each_models_reasoning_is_read_as_think_tags_are(opening, closing):
    def scores(completion, prefill=""):
        against_answer = [reward(completion, prefill, answer="5") for reward in (math, ExactMatch())]
        return [*against_answer, JSONSchema({"const": 5})(completion, prefill), ReasoningFormat()(completion)]

    assert scores(f"{opening}Is it \\boxed{{7}}?{closing}5") == [1] * 4
    assert scores(f"{opening}It is \\boxed{{5}}") == [0] * 4
    prefill = opened_reasoning(f"A question.{opening}")
    assert scores(f"Is it \\boxed{{7}}?{closing}5", prefill) == [1] * 4
    assert scores("5", prefill) == [0] * 4


def test_only_the_final_channel_is_an_answer():
    assert ExactMatch()("<|channel|>final<|message|>5<|return|>", answer="5") == 1
    assert math("<|channel|>analysis<|message|>So</think>5<|end|>", answer="5") == 0
    assert math("<|channel|>commentary to=functions.add <|constrain|>json<|message|>5", answer="5") == 0


def test_reasoning_that_the_template_opened_must_be_closed():
    assert math(r"maybe \boxed{5}", prefill="<think>\n", answer="5") == 0
    assert math(r"so</think> \boxed{5}", prefill="<think>\n", answer="5") == 1


@pytest.mark.parametrize("reward", [math, ExactMatch()])
@pytest.mark.parametrize("answer", [{"low": 1, "high": 2}, ["1", "2"]])
def test_a_column_of_several_answers_is_refused_by_name(reward, answer):
    with pytest.raises(ValueError, match="The column answer holds"):
        reward("1", answer=answer)


def test_any_thread_gets_the_same_verdict():
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda n: math("The answer is 4", answer=n), ["4", "5", "2+2"])) == [1, 0, 1]


@pytest.mark.parametrize(
    "judge",
    [
        lambda: math(r"\boxed{1E999999999}", answer=r"\sqrt{2}"),
        lambda: math(r"\boxed{1E999999999}", answer="5"),
        lambda: math(r"\boxed{9^{9^{9^{9}}}}", answer="5"),
        lambda: math("\\boxed{" + "(" * 3000 + "}", answer="5"),
        lambda: JSONSchema({"multipleOf": 0.5})("1e999"),
        lambda: JSONSchema({"type": "array"})("[" * 100_000),
        lambda: JSONSchema({"pattern": "^(a+)+$"})('"' + "a" * 60 + 'b"'),
        lambda: RegexMatch("(a+)+$")("a" * 60 + "b"),
    ],
)
def test_endless_work_earns_nothing_prints_nothing_and_leaves_the_alarm_alone(judge, monkeypatch, capfd):
    monkeypatch.setattr(pool, "CHECK_SECONDS", 1.0)
    handler = signal.getsignal(signal.SIGALRM)
    with suppress(CheckError):
        assert judge() == 0
    assert capfd.readouterr() == ("", "") and signal.getsignal(signal.SIGALRM) is handler


PIECES = (
    r"\boxed{ } { ^ _ \frac \sqrt ! ( ) [ ] 9 0 1e 99 . , - / $ % x = < \infty \sum #### <answer> </answer> <think>"
)
TEXTS = st.lists(st.sampled_from([*PIECES.split(), " ", "\n", '"', "\x00", "\ud800", "٣", "²"]), max_size=14).map(
    "".join
)


@settings(max_examples=150)
@given(
    TEXTS | TEXTS.map(lambda text: f"\\boxed{{{text}}}") | st.text(),
    st.sampled_from(["7", "1/2", r"\sqrt{2}", "a cat"]),
)
def test_no_text_makes_a_reward_raise_or_run_on(text, answer):
    start = time.monotonic()
    with suppress(CheckError):
        scores = [reward(text, answer=answer) for reward in (math, ExactMatch())]
        scores += [reward(text) for reward in (JSONSchema({"multipleOf": 0.5}), ReasoningFormat(), RegexMatch(r"\d+"))]
        assert all(0 <= score <= 1 for score in scores)
    assert time.monotonic() - start < 120  # a guard against a hang, far above the limit on any machine


def spellings(digits, power):
    value = Decimal(digits).scaleb(power)
    mantissa, exponent = f"{value:e}".split("e")
    times = [rf"{mantissa} {sign} 10^{{{int(exponent)}}}" for sign in (r"\times", r"\cdot", "×")]
    words = [f"{value.scaleb(-6):f} million"] * (6 <= value.adjusted() < 9)
    commas = [f"{value:,f}", f"{value:,f}".replace(",", "{,}")]
    return [f"{value:f}", f"{mantissa}e{int(exponent)}", f"{mantissa}E{exponent}", *times, *words, *commas]


@settings(max_examples=300)
@given(st.integers(-(10**9), 10**9).filter(bool), st.integers(-60, 60), st.data())
def test_a_number_equals_itself_in_every_spelling_and_differs_from_its_neighbours(digits, power, data):
    answer = data.draw(st.sampled_from([*spellings(digits, power), float(f"{digits}e{power}")]))
    frame = data.draw(st.sampled_from(["\\boxed{%s}", "#### %s", "<answer>%s</answer>"]))
    assert all(math(frame % text, answer=answer) == 1 for text in spellings(digits, power))
    for neighbour in ((digits + 1, power), (digits, power + 1), (-digits, power)):
        assert math(frame % data.draw(st.sampled_from(spellings(*neighbour))), answer=answer) == 0


@settings(max_examples=25)
@given(st.integers(1, 9999), st.integers(-40, 40), st.data())
def test_so_does_a_number_in_a_sentence(digits, power, data):
    answer, same, other = (data.draw(st.sampled_from(spellings(n, power))) for n in (digits, digits, digits + 1))
    assert [math(f"The final answer is ${text}$.", answer=answer) for text in (same, other)] == [1, 0]
