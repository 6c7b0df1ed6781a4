import collections

import dense
import harness
import lightning as L
import pytest
import torch
from harness import fit
from tiny_models import tiny_model
from tokenizers.processors import TemplateProcessing

from lightning_grpo import PromptDataModule, Sampling
from lightning_grpo.rollout import TransformersRollout


def sample(model=None, rows=None, rollout=None, **sampling):
    sampling = Sampling(**{"num_generations": 4, "max_new_tokens": 12} | sampling)
    module = harness.module_for(model or tiny_model("llama"), sampling=sampling, rollout=rollout)
    harness.trainer_for().validate(module, PromptDataModule(val=rows or harness.rows(), chat=False), verbose=False)
    return module.groups


def ids_of(groups):
    return [completion.ids for group in groups for completion in group.completions]


@pytest.mark.crossed
@pytest.mark.parametrize("limit", [1, 5, 64])
@pytest.mark.parametrize("decoder", ["shared", "cached", "generate", "uncached"])
def test_every_decoder_and_batch_limit_draws_the_same_samples(decoder, limit):
    options = dict(temperature=0.7, stop_token_ids=list(range(20)))
    groups = sample(model := tiny_model("gemma2"), rollout=TransformersRollout(limit, decoder), **options)
    assert ids_of(groups) == ids_of(sample(model, **options))
    assert len(set(map(len, ids_of(groups)))) > 3
    completion = groups[0].completions[1]
    plain = dense.scores(model, dense.Line(groups[0].prompt.ids, completion.ids, 0), 0.7)[0]
    assert completion.logprobs == pytest.approx(plain.tolist(), abs=1e-4)


def test_finished_rows_leave_the_batch_and_waiting_ones_take_their_place():
    model, sizes = tiny_model("llama"), []
    model.model.norm.register_forward_hook(lambda _, args, output: sizes.append(tuple(output.shape[:2])))
    groups = sample(model, harness.rows(14, 15, 16), TransformersRollout(5), stop_token_ids=list(range(30)))
    first_read = next(index for index, size in enumerate(sizes) if size == (1, 14 + 15))
    steps = [rows for rows, width in sizes[first_read:] if width == 1]
    needed = sum(len(ids) - 1 for ids in ids_of(groups))
    assert needed <= sum(steps) <= needed + steps.count(4)  # three rows run in the bucket of four
    assert steps == sorted(steps, reverse=True) and steps[0] == 5


@pytest.mark.parametrize("options", [{}, {"temperature": 0.3}, {"top_k": 5}, {"top_p": 0.3}, {"min_p": 0.5}])
@pytest.mark.slow
def test_samples_follow_the_distribution_of_transformers_own_filters(options):
    model = tiny_model("llama")
    (group,) = sample(model, harness.rows(6), num_generations=4000, max_new_tokens=1, **options)
    settings = dict(do_sample=True, max_new_tokens=1, output_scores=True, return_dict_in_generate=True, top_k=0)
    expected = model.generate(torch.tensor([group.prompt.ids]), **settings | options).scores[0][0].softmax(0)
    counts = collections.Counter(ids[0] for ids in ids_of([group]))
    found = torch.tensor([counts[token] / 4000 for token in range(len(expected))])
    assert not found[expected == 0].any()
    assert ((found - expected).abs() < 5 * (expected / 4000).sqrt() + 1e-3).all()


def test_only_the_stop_tokens_come_from_the_checkpoint():
    model = tiny_model("llama")
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.1, repetition_penalty=5.0)
    for decoder in ("shared", "generate"):
        assert ids_of(sample(model, rollout=TransformersRollout(decoder=decoder))) == ids_of(sample())


def test_either_stop_token_ends_a_completion_and_carries_loss():
    model = tiny_model("llama")
    model.generation_config.eos_token_id = [30, 31]  # the tokenizer's is 2
    run = fit(model, sampling=Sampling(16, 40))
    completions = [completion for group in run.groups[0] for completion in group.completions]
    assert {c.ids[-1] for c in completions if not c.truncated} == {2, 30, 31}
    assert all(not {2, 30, 31} & set(c.ids[:-1]) and all(c.loss_mask) for c in completions)


def test_a_stop_string_may_span_tokens():
    whole = next(ids for ids in ids_of(sample()) if len(ids) > 5 and all(4 < token < 140 for token in ids[:5]))
    assert whole[:4] in ids_of(sample(stop=[f"w{whole[2]} w{whole[3]}"]))


def test_greedy_matches_generate():
    (group,) = sample(model := tiny_model("llama"), harness.rows(6), temperature=0, num_generations=1)
    assert (
        group.prompt.ids + group.completions[0].ids
        == model.generate(torch.tensor([group.prompt.ids]), max_new_tokens=12)[0].tolist()
    )


def test_samples_differ_by_member_and_step_and_repeat_with_the_seed():
    def drawn(seed):
        L.seed_everything(seed)
        options = dict(seed=None, rewards=[lambda completion: 0.0], trainer={"max_steps": 2})
        return [
            tuple(ids)
            for groups in fit(tiny_model("llama"), harness.rows(6), **options).groups
            for ids in ids_of(groups)
        ]

    assert drawn(0) == drawn(0) and len({*drawn(0), *drawn(1)}) == 16


def test_a_chat_and_a_string_each_get_one_bos():
    words = harness.tokenizer()
    words.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    rows = [{"prompt": prompt} for prompt in ("w20", "<s> w20", [{"role": "user", "content": "w20"}])]
    run = fit(tiny_model("llama"), rows, processor=words)
    assert [group.prompt.ids for group in run.groups[0]] == [[1, 20], [1, 20], [1, 5, 20, 2, 6]]
