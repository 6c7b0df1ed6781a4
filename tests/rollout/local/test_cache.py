import random

import harness
import pytest
import torch
from decoding import assert_plain, batch_of, completions_of, passes_of, request, small_pages, validated
from harness import adapted
from hypothesis import given, settings
from hypothesis import strategies as st
from recorded import as_on_a_gpu
from tiny_models import tiny_model

from lightning_grpo import Sampling
from lightning_grpo.rollout import Rollout, TransformersRollout
from lightning_grpo.rollout.local import shared
from lightning_grpo.rollout.local.sampler import Sampler, Sequence

pytestmark = pytest.mark.skipif(harness.DEVICE != "cpu", reason="calls the engine outside a Trainer")
ENDLESS = Sampling(top_k=20)


def engine_for(family, slots=8, cache_tokens=None, **overrides):
    model = tiny_model(family, **overrides)
    engine = validated(model, harness.rows(3), rollout=TransformersRollout(slots, cache_tokens=cache_tokens)).rollout
    return model, small_pages(engine), passes_of(model)


def tokens(count, seed=0):
    return random.Random(seed).choices(range(10, 120), k=count)


def read(passes):
    return sum(rows * width for rows, width in passes if width > 1)


@pytest.mark.crossed
@pytest.mark.parametrize("ticks", [1, 3, 16])
@pytest.mark.parametrize("family", ["gemma2", "lfm2"])
def test_what_is_sampled_does_not_depend_on_how_often_the_host_looks(family, ticks, monkeypatch):
    def drawn(**options):
        sampling = dict(max_new_tokens=20, stop_token_ids=list(range(8)), stop=["w3", "w55 w"])
        return [
            (c.ids, c.truncated) for c in completions_of(validated(tiny_model(family), sampling=sampling, **options))
        ]

    expected = drawn(rollout=TransformersRollout(decoder="uncached"))
    monkeypatch.setattr(shared, "ON_CPU", shared.Granularity(ticks, 2, False, looks_ahead=ticks == 3))
    assert drawn(rollout=TransformersRollout(5)) == expected
    assert any(30 <= ids[-1] < 40 and not truncated for ids, truncated in expected)


def test_a_group_keeps_one_copy_of_its_prompt_and_a_borrowing_layer_none():
    _, engine, _ = engine_for("gemma4_text")
    engine.generate([request(tokens(40), range(8))], ENDLESS)
    cache = batch_of(engine).cache
    assert len(cache.stores) == 2  # of four layers
    assert max(pool.size for pool in cache.scheduler.pools) <= 40 // 4 + 8 * 2


@pytest.mark.parametrize("family", ["qwen3", "lfm2", "qwen3_5_text"])
def test_a_later_call_goes_on_from_what_the_cache_holds(family):
    model, engine, passes = engine_for(family)
    asked = [request(tokens(30, seed), chats=4) for seed in (1, 2)]
    turns = [
        (one.prompt, c.ids) for one, some in zip(asked, engine.generate(asked, ENDLESS), strict=True) for c in some
    ]
    for turn in range(3):
        passes.clear()
        asked = [request(prompt, [turn], prefix=ids + tokens(5, turn), chats=4) for prompt, ids in reversed(turns)]
        results = engine.generate(asked, ENDLESS)
        # Only full pages are kept. A recurrent state is kept from before the turn's own tokens.
        assert read(passes) <= 4 * (5 + 4 + (0 if family == "qwen3" else 7))
        assert family != "qwen3" or sum(shape[1] > 1 for shape in passes) == 1  # for all four
        for one, completions in zip(asked, results, strict=True):
            assert_plain(model, one, completions)
        turns = [(one.prompt, one.prefix + some[0].ids) for one, some in zip(asked, results, strict=True)]


def test_prompts_that_begin_alike_read_that_part_once():
    model, engine, passes = engine_for("gemma2")
    asked = [request([*tokens(60), 20 + n, *tokens(3, n)]) for n in range(3)] + [request(tokens(60)[:40])]
    results = engine.generate(asked, ENDLESS)
    assert read(passes) == 64 + 3 * 4
    for one, completions in zip(asked, results, strict=True):
        assert_plain(model, one, completions)


def test_requests_join_a_batch_that_is_running():
    model, engine, _ = engine_for("qwen3")
    network, asked = engine.context.policy.network, [request(tokens(5 + 9 * n, n), new=9) for n in range(3)]
    groups = [Sequence.group(one) for one in asked]
    with torch.no_grad(), network.running(engine.plan.decoder.attention):
        batch = shared.Batch(network, Sampler(ENDLESS, engine.context), engine.plan.decoder)
        for group in groups:
            batch.submit(group)
            batch.advance()
        assert [len(group[0].ids) for group in groups] == [4, 3, 2]
        while batch.busy:
            batch.advance()
    for one, group in zip(asked, groups, strict=True):
        assert [s.ids for s in group] == [c.ids for c in engine.generate([one], ENDLESS)[0]]
        assert_plain(model, one, group)


REQUESTS = st.tuples(
    st.sampled_from([1, 7, 20, 33]), st.integers(0, 1), st.integers(0, 12), st.integers(1, 3), st.integers(1, 11)
)


@pytest.mark.parametrize("family", ["gemma2", "lfm2"])
def test_any_run_of_requests_gives_plain_log_probs(family, monkeypatch):
    """With few rows and pages, so that they are taken over, moved and grown, under graphs that must keep up."""
    as_on_a_gpu(monkeypatch, least_rows=1, ticks=3)
    model, engine, _ = engine_for(
        family, slots=4, cache_tokens=64, num_hidden_layers=2, layer_types=tiny_model(family).config.layer_types[:2]
    )

    @settings(max_examples=8)
    @given(st.lists(st.lists(REQUESTS, min_size=1, max_size=4), min_size=2, max_size=3))
    def check(calls):
        engine.rest()
        for call in calls:
            asked = [request(tokens(n, seed), range(count), new, tokens(held, 9)) for n, seed, held, count, new in call]
            for one, some in zip(asked, engine.generate(asked, Sampling(stop_token_ids=list(range(25)))), strict=True):
                assert_plain(model, one, some)

    check()


def test_nothing_is_kept_for_the_update():
    class Look(harness.L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            kept.append(module.rollout._session)

    kept = []
    harness.fit(tiny_model("llama"), callbacks=[Look()])
    assert kept == [None]


def test_an_engine_that_wraps_ours_and_never_syncs_it_gets_the_new_weights():
    class Wrapper(Rollout):
        def setup(self, context):
            super().setup(context)
            self.inner = TransformersRollout()
            self.inner.setup(context)

        def generate(self, requests, sampling):
            return self.inner.generate(requests, sampling)

    options = dict(rollout=Wrapper(), sampling=Sampling(4, 64), trainer={"max_steps": 2})
    run = harness.fit(adapted(tiny_model("llama")), harness.rows(9), **options)
    (group,) = run.groups[1]
    assert_plain(harness.dense.with_weights(run.plain, run.steps[1].weights), request(group.prompt), group.completions)


def test_a_hybrid_that_reads_its_place_from_the_cache_takes_another_decoder():
    def by_cache_length(layer, args, kwargs):
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        far = cache is not None and cache.get_seq_length(1) > 200  # no probe is that long
        return (args[0] * 2, *args[1:]) if far else args, kwargs

    model = tiny_model("lfm2")
    model.model.layers[-1].register_forward_pre_hook(by_cache_length, with_kwargs=True)
    assert validated(model).rollout.describe().startswith("cached (not shared: its log-probs differ")


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "lfm2"])
def test_a_full_pool_pauses_rows_and_changes_no_token(family):
    def drawn(cache_tokens):
        model, engine, _ = engine_for(family, cache_tokens=cache_tokens)
        results = engine.generate(asked, ENDLESS)
        for one, completions in zip(asked, results, strict=True):
            assert_plain(model, one, completions)
        return [c.ids for some in results for c in some], batch_of(engine).scheduler.pauses

    asked = [request(tokens(9, seed), range(3), new=24) for seed in range(2)]
    (tight, pauses), (ample, no_pauses) = drawn(80), drawn(None)
    assert tight == ample
    assert pauses > 0 == no_pauses


def test_no_text_is_decoded_for_tokens_that_cannot_end_a_stop_string(monkeypatch):
    _, engine, _ = engine_for("llama")
    texts, decode = [], engine.context.tokenizer.decode
    monkeypatch.setattr(engine.context.tokenizer, "decode", lambda ids: texts.append(ids) or decode(ids))
    (completions,) = engine.generate([request(tokens(5), range(8), new=60)], Sampling(top_k=3, stop=["</answer>"]))
    assert len(texts) <= len({token for c in completions for token in c.ids}) + 8
