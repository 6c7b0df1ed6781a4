"""Under top-k, top-p and min-p, the gradient is that of the distribution that was sampled."""

from functools import partial

import dense
import filtered
import harness
import pytest
import torch
from filtered import FILTERS
from harness import Counter, Scripted, adapted, fit, lines_of
from tiny_models import tiny_model

from lightning_grpo import Episodes, GRPOLoss, Memory, Paths, Sampling, token_logprobs
from lightning_grpo.ops.filters import find_kept
from lightning_grpo.records import Filter

TEMPERATURE = 0.7
TILE = Memory(head_tile=(64, 48))


def sampling(rule, new_tokens=harness.MAX_NEW_TOKENS):
    return Sampling(4, new_tokens, TEMPERATURE, **rule)


def error_of(run, rule, step=0, lines=None, **others):
    model = dense.with_weights(run.plain, run.steps[step].weights)
    expected = filtered.gradient(model, lines or lines_of(run.steps[step].groups), rule, TEMPERATURE, **others)
    return dense.relative_error(run.steps[step].gradient, expected)


@pytest.mark.parametrize(("name", "lora"), [("top_k", True), ("top_p", False), ("min_p", True), ("all", False)])
def test_the_gradient_is_that_of_the_filtered_distribution(name, lora):
    model = adapted(tiny_model("llama")) if lora else tiny_model("llama")
    run = fit(model, sampling=sampling(FILTERS[name]), memory=TILE)
    assert error_of(run, FILTERS[name]) < 1e-4
    assert harness.error_of(run, temperature=TEMPERATURE) > 0.05
    assert run.logged[0]["train/sampler/gap"] < 1e-5


@pytest.mark.parametrize("head", ["fused", "module", "logits"])
def test_the_kl_and_the_entropy_stay_unfiltered(head):
    loss = GRPOLoss(beta=0.5, entropy_coef=0.3)
    options = dict(sampling=sampling(FILTERS["all"]), loss=loss, paths=Paths(head=head), memory=TILE)
    run = fit(tiny_model("llama"), trainer={"max_steps": 2}, **options)

    def kl_and_entropy(line, logprobs, entropy):
        shift = dense.scores(run.plain, line, TEMPERATURE)[0].detach() - logprobs
        return 0.5 * (shift.exp() - shift - 1) * (logprobs - logprobs.detach()).exp() - 0.3 * entropy

    assert error_of(run, FILTERS["all"], step=1, more=kl_and_entropy) < 1e-4


def test_the_teacher_is_compared_with_the_unfiltered_policy():
    teacher = tiny_model("llama", seed=5)
    run = fit(tiny_model("llama"), sampling=sampling(FILTERS["top_k"]), teacher=tiny_model("llama", seed=5))
    lines = lines_of(run.steps[0].groups)
    for line in lines:
        theirs, own = (dense.scores(model, line, TEMPERATURE)[0].detach() for model in (teacher, run.plain))
        line.advantage = line.advantage + theirs - own
    assert error_of(run, FILTERS["top_k"], lines=lines) < 1e-4


@pytest.mark.parametrize("moved", ["old", "sampler"], ids=["num_iterations", "a lag"])
def test_moved_weights_keep_the_size_of_each_set_with_the_sampled_token_in_it(moved):
    options = {"num_iterations": 2} if moved == "old" else {"max_staleness": 1, "trainer": {"max_steps": 2}}
    run = fit(tiny_model("llama"), sampling=sampling(FILTERS["min_p"]), **options)
    assert error_of(run, FILTERS["min_p"], step=1, **{moved: run.plain}) < 1e-4


def test_in_bf16_huge_steps_under_a_lag_stay_finite():
    options = dict(optimizer=partial(torch.optim.Adam, lr=0.3), num_iterations=2, max_staleness=1)
    trainer = {"precision": "bf16-mixed", "max_steps": 2}
    run = fit(
        adapted(tiny_model("llama").bfloat16()),
        harness.rows(5),
        sampling=sampling({"top_p": 0.3}),
        trainer=trainer,
        **options,
    )
    assert run.module.non_finite_steps == 0
    assert 0 < run.logged[-1]["train/grad_norm"] < float("inf")


def test_an_engine_that_gives_no_counts_gets_the_rule_applied_to_the_trainers_logits():
    run = fit(tiny_model("llama"), sampling=sampling(FILTERS["all"]), rollout=Scripted())
    assert error_of(run, FILTERS["all"]) < 1e-4


def test_ids_that_are_never_sampled_are_in_no_set():
    model = tiny_model("llama")
    model.config.image_token_id = banned = 130
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(160).index_fill(0, torch.tensor(banned), 3.0))
    run = fit(model, sampling=sampling(FILTERS["top_p"]))
    assert error_of(run, FILTERS["top_p"] | {"banned": [banned]}) < 1e-4


def test_each_turn_of_an_episode_keeps_its_counts():
    rule = FILTERS["top_p"]
    options = dict(episodes=Episodes(environment=Counter, max_turns=3), reward_weights=[1.0])
    run = fit(
        tiny_model("llama"), sampling=Sampling(4, 60, TEMPERATURE, stop_token_ids=[*range(40)], **rule), **options
    )
    pairs = [(group, completion) for group in run.groups[0] for completion in group.completions]
    assert max(len(completion.turn_spans) for _, completion in pairs) == 3
    for group, completion in pairs:
        line = dense.Line(group.prompt.ids, completion.ids, 0, completion.loss_mask)
        sizes = filtered.mask_of(filtered.logits_of(run.plain, line, TEMPERATURE)[0], **rule).sum(1)
        assert torch.tensor(completion.kept)[completion.loss_mask].tolist() == sizes.tolist()
    assert run.logged[0]["train/sampler/gap"] < 1e-5


@pytest.mark.slow
def test_the_compiled_tile_is_checked_and_kept_under_a_filter():
    run = fit(tiny_model("llama"), sampling=sampling(FILTERS["all"]), paths=Paths(compile_head=True), memory=TILE)
    assert run.module.policy.network.head.compile
    assert error_of(run, FILTERS["all"]) < 1e-4


@pytest.mark.parametrize("trainable", [False, True])
def test_the_tiles_with_a_softcap_and_targets_far_below_the_others(trainable):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(20, 16) * 8).requires_grad_(), torch.randn(96, 16).requires_grad_(trainable)
    logits = 200 * torch.tanh(hidden @ weight.T / 200)
    targets, counts = logits.argmin(1), torch.tensor([1, 2, 5, 96, 500] * 4)
    kept = find_kept(lambda rows: logits.detach()[rows], targets, counts, Filter(), 96, chunk=6)
    ours = token_logprobs(hidden, weight, targets, softcap=200.0, tile=(10, 32), kept=kept).logprobs
    mask = filtered.of_same_size(logits, targets[:, None], torch.arange(96) < counts[:, None])
    expected = filtered.within(logits, targets[:, None], mask)
    assert expected.min() < -100 and not ours[counts == 1].any()
    torch.testing.assert_close(ours, expected)
    inputs = [hidden, weight] if trainable else [hidden]
    gradients = [torch.autograd.grad(values.sum(), inputs) for values in (ours, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)
