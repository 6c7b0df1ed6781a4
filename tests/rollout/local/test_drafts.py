"""Drafts, a host that reads a look late, kept graphs and a folded adapter."""

import random

import harness
import pytest
import torch
from decoding import (
    assert_plain,
    batch_of,
    completions_of,
    passes_of,
    request,
    small_pages,
    through_the_kernels,
    validated,
)
from harness import adapted, fit
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback
from pictures import picture_rows
from recorded import as_on_a_gpu
from tiny_models import tiny_model
from tiny_vlms import tiny_vlm

from lightning_grpo import Episodes, GRPOLoss, PromptDataModule, Sampling
from lightning_grpo.ops.low_rank import fold
from lightning_grpo.rollout import TransformersRollout
from lightning_grpo.rollout.local import shared, weights
from lightning_grpo.rollout.local.step import DecodingStep

pytestmark = pytest.mark.skipif(harness.DEVICE != "cpu", reason="calls the engine outside a Trainer")
BF16 = {"precision": "bf16-mixed"}


def repetitive(family, **overrides):
    """It favours four tokens, so that many guesses are right and many wrong."""
    model = tiny_model(family, **overrides)
    model.config.final_logit_softcapping = None
    bias = torch.zeros(model.get_output_embeddings().out_features).index_fill(0, torch.arange(20, 24), 1.0)
    model.get_output_embeddings().bias = torch.nn.Parameter(bias * 9)
    return model


def assert_same(completions, expected):
    assert [(c.ids, c.truncated, c.kept) for c in completions] == [(c.ids, c.truncated, c.kept) for c in expected]
    for found, wanted in zip(completions, expected, strict=True):
        assert found.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)


REQUEST = st.tuples(st.sampled_from([1, 7, 20, 33]), st.integers(0, 2), st.integers(1, 3), st.integers(1, 24))
SAMPLINGS = st.sampled_from(
    [{}, {"temperature": 0}, {"top_k": 3}, {"top_p": 0.8, "min_p": 0.1}, {"stop_token_ids": [22]}, {"stop": "w21 w20"}]
)


@pytest.mark.parametrize(
    ("family", "way"),
    [
        *((family, "eager") for family in ("qwen3", "gemma2", "gpt_oss", "gpt2", "gemma4_text")),
        *((family, "recorded") for family in ("qwen3", "gpt_oss")),
        *(pytest.param(family, "kernel", marks=pytest.mark.slow) for family in ("qwen3", "gpt_oss")),
    ],
)
def test_any_drafts_give_the_tokens_and_log_probs_of_none(family, way, monkeypatch):
    heads = dict(num_attention_heads=2, num_key_value_heads=1) if way == "kernel" else {}
    model = repetitive(family, **heads)
    plain = validated(model, harness.rows(3), rollout=TransformersRollout(draft_tokens=0)).rollout
    engine = small_pages(validated(model, harness.rows(3), rollout=TransformersRollout(draft_tokens=1)).rollout)
    if way == "kernel":
        through_the_kernels(engine)
    gained = []

    @settings(max_examples={"eager": 10, "recorded": 4, "kernel": 2}[way])
    @given(
        st.lists(REQUEST, min_size=1, max_size=4), SAMPLINGS, st.integers(1, 5), st.sampled_from([None, 70]), st.data()
    )
    def check(shapes, options, most, cache_tokens, data):
        asked = [
            request(random.Random(seed).choices(range(18, 26), k=length), range(seed, seed + count), new)
            for length, seed, count, new in [(5, 0, 1, 12), *shapes][: 2 if way == "kernel" else None]
        ]
        expected = plain.generate(asked, Sampling(**options))
        engine.rest()
        engine.cache_tokens = cache_tokens
        engine.max_batch_size = data.draw(st.sampled_from([3, 8]))
        engine.context.policy.network.sizes = type(engine.context.policy.network.sizes)()
        engine.plan = engine.plan.with_decoder(drafts=shared.Drafts(most, data.draw(st.sampled_from([None, 12]))))
        with monkeypatch.context() as patch:
            if way == "recorded":
                as_on_a_gpu(patch, least_rows=2, ticks=2)
            for found, wanted in zip(engine.generate(asked, Sampling(**options)), expected, strict=True):
                assert_same(found, wanted)
        assert engine.plan.decoder.capture.why_not is None
        gained.append(batch_of(engine).usage.tokens - batch_of(engine).usage.row_passes)

    check()
    assert max(gained) > 0


def test_a_guess_past_the_limit_takes_no_position_that_the_model_lacks():
    model = repetitive("gpt2", max_position_embeddings=64)
    engine = validated(model, harness.rows(3), rollout=TransformersRollout(draft_tokens=7)).rollout
    asked = request([20, 21] * 29, new=6)
    assert_plain(model, asked, engine.generate([asked], Sampling())[0])


def test_repeated_text_takes_a_pass_for_four_tokens_and_that_is_logged():
    options = dict(sampling={"top_k": 1, "max_new_tokens": 41}, rollout=TransformersRollout(draft_tokens=3))
    model = repetitive("llama")
    model.lm_head.bias.data[20] = 99
    assert 3 < validated(model, **options).logged["decoding/tokens_per_pass"] <= 4
    assert validated(model).logged["decoding/tokens_per_pass"] == 1


def test_by_default_drafts_fall_to_none_as_the_batch_fills():
    assert [shared.Drafts(3, 256).width(rows) for rows in (4, 64, 128, 256, 512)] == [4, 4, 2, 1, 1]


def test_a_hybrid_takes_no_drafts_and_says_so():
    engine = validated(tiny_model("lfm2"), rollout=TransformersRollout(draft_tokens=2)).rollout
    assert "not with drafts: a recurrent state cannot take a guess back" in engine.describe()


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_after_images(family):
    def drawn(count):
        model, processor, placeholder = tiny_vlm(family)
        options = dict(processor=processor, sampling={"top_k": 2}, rollout=TransformersRollout(draft_tokens=count))
        return validated(model, picture_rows(placeholder), **options)

    module = drawn(3)
    assert module.logged["decoding/tokens_per_pass"] > 1
    assert_same(completions_of(module), completions_of(drawn(0)))


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3_moe", {"replay_routing": True}), ("llama", {"episodes": Episodes(environment=harness.Counter)})],
    ids=["replay_routing", "episodes"],
)
def test_a_step_is_the_one_without_drafts(family, options, monkeypatch):
    def step(count):
        sampling = Sampling(4, 30, stop_token_ids=[23])
        rollout = TransformersRollout(draft_tokens=count)
        return fit(repetitive(family), rollout=rollout, sampling=sampling, **options).steps[0]

    expected = step(0)
    as_on_a_gpu(monkeypatch, lambda step, sibling: step, ticks=2)
    found = step(3)
    ours, theirs = ([c for group in step.groups for c in group.completions] for step in (found, expected))
    pairs = list(zip(ours, theirs, strict=True))
    assert_same(ours, theirs)
    assert all(x.equal(y) for a, b in pairs for x, y in zip(a.experts, b.experts, strict=True))
    assert harness.dense.relative_error(found.gradient, expected.gradient) < 1e-4


def test_the_next_passes_are_queued_before_the_last_ones_are_read(monkeypatch):
    as_on_a_gpu(monkeypatch, lambda step, sibling: step, ticks=4)
    engine = validated(tiny_model("llama")).rollout
    events = []
    for name in ("look", "read"):
        own = getattr(DecodingStep, name)
        monkeypatch.setattr(DecodingStep, name, lambda *args, own=own: events.append(own.__name__) or own(*args))
    engine.generate([request(range(10, 20), new=17)], Sampling(top_k=1))
    assert events == ["look", *["look", "read"] * 3, "read"]


@pytest.mark.parametrize("has_room", [True, False])
def test_a_graph_is_proven_once_and_kept_where_there_is_room(has_room, monkeypatch):
    class Counts(harness.L.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            module.policy.network.sizes = module.sizes.pinned(keep_graphs=module.sizes.keep_graphs and has_room)
            self.before = len(records), len(passes)

        def on_train_batch_end(self, *_):
            counts.append((len(records) - self.before[0], sum(width == 1 for _, width in passes[self.before[1] :])))

    counts = []
    records = as_on_a_gpu(monkeypatch, least_rows=16)
    monkeypatch.setattr(weights, "MIN_TOKENS_TO_COPY", 1)
    passes = passes_of(model := adapted(tiny_model("llama")))
    run = fit(model, callbacks=[Counts()], trainer={"max_steps": 3})
    assert counts[0][1] > 2  # an eager pass, the twin and the record
    assert counts[1:] == [(0, 0) if has_room else (1, 1)] * 2
    for group in run.groups[2]:
        weights_then = harness.dense.with_weights(run.plain, run.steps[2].weights)
        assert_plain(weights_then, request(group.prompt), group.completions)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_at_random_keeps_an_update_that_rounding_to_nearest_loses(dtype):
    torch.manual_seed(0)
    weight, up, down = torch.randn(512, 256).to(dtype), torch.randn(512, 4), torch.randn(4, 256)
    up *= torch.finfo(dtype).eps / 100

    def share_kept(generator):
        fold(target := torch.empty_like(weight), weight, up, down, generator)
        return float(((target.float() - weight) * (up @ down)).sum() / (up @ down).square().sum())

    assert share_kept(torch.Generator().manual_seed(0)) == pytest.approx(1, abs=0.05)
    assert share_kept(None) < 0.2
    fold(target := torch.empty_like(weight), weight, 0 * up, down, torch.Generator())
    assert target.equal(weight)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("corrected", [True, False])
def test_only_a_rollout_that_the_loss_corrects_reads_a_folded_adapter(family, corrected, monkeypatch):
    gaps = []
    note = LambdaCallback(on_train_batch_end=lambda _, module, *__: gaps.append(module.logged["sampler/gap"]))
    loads, load = [], weights.DecodingWeights.load
    monkeypatch.setattr(weights, "MIN_TOKENS_TO_COPY", 1)
    monkeypatch.setattr(weights.DecodingWeights, "load", lambda *args: loads.append(args[1:]) or load(*args))
    model = tiny_model(family).bfloat16()
    data = PromptDataModule(harness.rows(), val=harness.rows(4), batch_size=3, chat=False)
    options = dict(
        lora={"r": 4, "init_lora_weights": False}, loss=GRPOLoss(vllm_importance_sampling_correction=corrected)
    )
    trainer = BF16 | {"max_steps": 2, "val_check_interval": 2, "check_val_every_n_epoch": None}
    run = fit(model, data, rollout=TransformersRollout(fold_adapter=True), trainer=trainer, callbacks=[note], **options)
    assert run.module.rollout.describe() == "shared, with a folded adapter"
    (first, first_seed), (second, second_seed), (validation, _) = loads[-3:]
    assert [way.rounds_at_random for way in (first, second, validation)] == [corrected, corrected, False]
    assert (first_seed != second_seed) == corrected
    assert max(gaps) < 0.1


def test_a_stopped_run_resumes_bit_for_bit_with_drafts_a_folded_adapter_and_paused_rows(monkeypatch):
    class Stop(harness.L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 2:
                paused.append(any(b.unfinished for b in module._run.step.lookahead._pending.values()))
                trainer.save_checkpoint("stopped.ckpt")

    def run(**options):
        data = PromptDataModule(harness.rows(*range(4, 16)), batch_size=2, chat=False, seed=0)
        rollout = TransformersRollout(8, draft_tokens=2, fold_adapter=True)
        settings = dict(sampling=Sampling(4, 40, stop_token_ids=[23]), max_staleness=2, trainer=BF16 | {"max_steps": 5})
        return fit(adapted(repetitive("llama").bfloat16()), data, rollout=rollout, **settings, **options)

    paused = []
    as_on_a_gpu(monkeypatch, lambda step, sibling: step, ticks=1)
    monkeypatch.setattr(weights, "MIN_TOKENS_TO_COPY", 1)
    whole = run(callbacks=[Stop()])
    resumed = run(ckpt_path="stopped.ckpt")
    assert paused == [True]
    assert [g.completions for step in resumed.groups for g in step] == [
        g.completions for s in whole.groups[2:] for g in s
    ]
    torch.testing.assert_close(
        harness.weights_of(resumed.module.model), harness.weights_of(whole.module.model), rtol=0, atol=0
    )
