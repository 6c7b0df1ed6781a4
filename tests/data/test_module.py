import harness
import pytest
from harness import fit
from tiny_models import tiny_model

from lightning_grpo import DataError, PromptDataModule


def prompts(data, **arguments):
    return [group.prompt.ids for group in fit(tiny_model("llama"), data, **arguments).groups[0]]


def numbers(loader):
    return [row.columns["number"] for batch in loader for row in batch.rows]


def test_a_template_a_system_prompt_and_chat_template_arguments():
    words = harness.tokenizer()
    words.chat_template += "{% if not enable_thinking %} w8 {% endif %}{{ extra }}"
    options = dict(
        system_prompt="w11",
        prompt_template="w12 {Question}",
        chat_template_kwargs={"enable_thinking": True, "extra": "w13"},
    )
    assert prompts(PromptDataModule([{"question": "w20"}], **options), processor=words) == [
        [1, 4, 11, 2, 5, 12, 20, 2, 6, 13]
    ]


def test_braces_that_are_no_column_stay_in_a_template():
    (data := PromptDataModule([{"q": "{q}"}], prompt_template='{q} \\boxed{} {"a": 1} {{q}}')).setup()
    assert next(iter(data.train_dataloader())).rows[0].prompt == '{q} \\boxed{} {"a": 1} {q}'


def test_the_policies_for_long_prompts():
    rows, whole = harness.rows(3, 9), prompts(harness.rows(3, 9))
    options = dict(max_prompt_length=5, shuffle=False, chat=False)
    assert prompts(PromptDataModule(rows, long_prompts="truncate", **options)) == [whole[0], whole[1][-5:]]
    with pytest.warns(UserWarning, match="are skipped"):
        assert prompts(PromptDataModule(rows, long_prompts="skip", **options)) == whole[:1]
    with pytest.raises(DataError, match=r"train, row 1: the prompt is too long.*max_prompt_length=5"):
        prompts(PromptDataModule(rows, **options))


def test_a_prompt_too_long_for_the_model_is_found_before_the_first_step():
    data = PromptDataModule(harness.rows(*[3] * 200, 250), batch_size=1, shuffle=False)
    with pytest.raises(DataError, match=r"row 200: the prompt is too long.*context of 256 less max_new_tokens=12"):
        prompts(data)


@pytest.mark.parametrize(("family", "name"), [("mpt", "max_seq_len"), ("whisper", "max_target_positions")])
def test_a_context_under_another_name_holds_for_prompts_and_for_probes(family, name):
    assert harness.error_of(harness.fit(tiny_model(family, **{name: 64}))) < 1e-4
    with pytest.raises(DataError, match="context of 64"):
        harness.fit(tiny_model(family, **{name: 64}), harness.rows(60))


def test_a_validation_split_is_disjoint_and_each_pass_has_a_new_order():
    (data := PromptDataModule(harness.rows(*[3] * 20), val_size=0.25, batch_size=4)).setup()
    first, second, held = (
        numbers(data.train_dataloader()),
        numbers(data.train_dataloader()),
        numbers(data.val_dataloader()),
    )
    assert len(held) == 5 and sorted(first + held) == sorted(second + held) == list(range(20)) and first != second
