"""max_staleness above 1 on the default engine: later steps take the spare rows, and pause for the update."""

import signal
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import dense
import harness
import launch
import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from pictures import inputs_from, picture_rows
from tiny_models import tiny_model
from tiny_vlms import tiny_vlm

from lightning_grpo import PromptDataModule, Sampling
from lightning_grpo.callbacks import Curriculum, MemoryAutotune
from lightning_grpo.rollout import TransformersRollout
from lightning_grpo.rollout.local import shared

ROWS = harness.rows(*range(3, 10))
GEOMETRIC = Sampling(4, 20, stop_token_ids=list(range(10, 30)))  # a random model stops at about one token in eight


class Steps(L.Callback):
    def __init__(self):
        self.groups = {}
        self.weights = {}
        self.logged = []

    def on_train_batch_start(self, trainer, module, *_):
        self.step = trainer.global_step
        self.weights[self.step] = harness.weights_of(module.model)

    def on_train_batch_end(self, trainer, module, *_):
        self.groups.setdefault(self.step, []).extend(module.groups)
        self.logged.append(module.logged)

    def drawn(self, since=0):
        """For each step, its rows with their completions."""
        steps = (groups for step, groups in self.groups.items() if step >= since)
        return [[(g.prompt.row.row_id, [c.ids for c in g.completions]) for g in groups] for groups in steps]


def train(k=3, steps=6, rows=ROWS, batch_size=2, val=None, callbacks=(), family="llama", trainer=None, **arguments):
    model = arguments.pop("model", None) or harness.adapted(tiny_model(family), target_modules=["q_proj", "v_proj"])
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    trainer = {"max_steps": steps, "enable_checkpointing": saves} | (trainer or {})
    arguments = {"sampling": GEOMETRIC, "optimizer": partial(torch.optim.Adam, lr=0.03)} | arguments
    data = PromptDataModule(rows, val, batch_size=batch_size, seed=5, chat=False)
    run = harness.fit(model, data, [seen := Steps(), *callbacks], trainer, max_staleness=k, **arguments)
    run.seen = seen
    run.end = harness.weights_of(run.module.model)
    return run


def saver(**options):
    return ModelCheckpoint("saved", "{step}", **options or {"every_n_train_steps": 1, "save_top_k": -1})


def holds_paused_tokens(step):
    path = Path(f"saved/step={step}.ckpt")
    header = torch.load(path / "meta.pt" if path.is_dir() else path, weights_only=True)["lightning_grpo"]
    assert header["format"] == 4
    return any(entry["lengths"][index] for entry in header["in_flight"].values() for index in entry.get("paused", ()))


def assert_same(run, other, since=0):
    assert run.seen.drawn(since) == other.seen.drawn(since)
    assert all(torch.equal(value, other.end[name]) for name, value in run.end.items())


def assert_exact(run, k, inputs=None):
    """The reference keeps each step's weights, finds those that drew each token, and takes their log-prob itself."""
    models = {step: dense.with_weights(run.plain, weights) for step, weights in run.seen.weights.items()}
    most_versions = 0
    for step, groups in run.seen.groups.items():
        lines = []
        for group in groups:
            first_versions = []
            for line, completion in zip(harness.lines_of([group], inputs=inputs), group.completions, strict=True):
                allowed = range(max(0, step - k), step + 1)
                with torch.no_grad():
                    by_version = torch.stack([dense.scores(models[version], line)[0] for version in allowed])
                distances = (by_version - torch.tensor(completion.logprobs)).abs()
                versions = [0]
                for column in distances.T:  # the weights only ever get newer
                    versions.append(next(v for v in range(versions[-1], len(allowed)) if column[v] < 2e-5))
                line.sampler = by_version[versions[1:], range(len(line.ids))].tolist()
                lines.append(line)
                first_versions.append(allowed[versions[1]])
                most_versions = max(most_versions, len(set(versions[1:])))
            assert group.policy_version == min(first_versions)
        lines = [line for some in run.module.ranks.gather(lines) for line in some]
        assert dense.relative_error(run.steps[step].gradient, dense.gradient(models[step], lines)) < 2e-4
    assert max(run.module.ranks.gather(most_versions)) > 1


@pytest.mark.parametrize(
    ("k", "options"),
    [
        (2, {}),
        (3, {"family": "gemma3_text"}),
        (3, {"family": "lfm2"}),
        (3, {"trainer": {"accumulate_grad_batches": 2}, "batch_size": 1}),
        (3, {"rollout": TransformersRollout(cache_tokens=128)}),
    ],
    ids=["plain", "windows", "recurrent", "accumulating", "a full cache"],
)
def test_each_token_is_corrected_against_the_weights_that_drew_it(k, options):
    assert_exact(train(k, steps=4, **options), k)


@pytest.mark.parametrize("ticks", [1, 16])
def test_while_the_weights_stand_still_every_step_gets_the_completions_of_a_run_without_lag(ticks, monkeypatch):
    """So a step has exactly its own prompts, whole, and a paused row keeps its place in its random numbers."""
    monkeypatch.setattr(shared, "ON_CPU", replace(shared.ON_CPU, ticks=ticks))
    still = dict(optimizer=partial(torch.optim.SGD, lr=0), steps=5, sampling=replace(GEOMETRIC, stop="w40 "))
    lagged = train(3, **still)
    plain = train(0, **still)
    assert lagged.seen.drawn() == plain.seen.drawn()
    assert [c.text for c in lagged.module.groups[0].completions] == [c.text for c in plain.module.groups[0].completions]


@pytest.mark.slow
def test_on_geometric_lengths_a_lag_of_three_halves_the_decoding_steps():
    def decoded(k):
        model = harness.adapted(tiny_model("llama", num_hidden_layers=1))
        passes = []
        model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].shape[1]))
        sampling = replace(GEOMETRIC, num_generations=8, max_new_tokens=100)
        rows = harness.rows(*[4] * 96)
        run = train(k, 12, rows, 8, model=model, sampling=sampling, optimizer=partial(torch.optim.SGD, lr=0))
        logged = [step for step in run.seen.logged if "decoding/steps" in step]
        steps = sum(step["decoding/steps"] for step in logged)
        assert steps <= passes.count(1) <= steps + 50  # the start-up checks decode too
        tokens = sum(len(c.ids) - 1 for groups in run.groups for group in groups for c in group.completions)
        filled = sum(64 * step["decoding/fill"] * step["decoding/steps"] for step in logged)
        assert k or filled == pytest.approx(tokens)
        return steps, filled / 64 / steps

    waiting, waiting_fill = decoded(0)
    filling, fill = decoded(3)
    assert filling <= waiting / 2
    assert fill > 2 * waiting_fill


@pytest.mark.slow
def test_a_paused_row_keeps_the_sizes_of_its_filtered_sets_and_its_experts():
    def recorded(k, **options):
        options |= dict(family="qwen3_moe", replay_routing=True, optimizer=partial(torch.optim.SGD, lr=0), steps=6)
        run = train(k, sampling=replace(GEOMETRIC, top_p=0.7, max_new_tokens=10), **options)
        completions = [c for step in (3, 4, 5) for group in run.seen.groups[step] for c in group.completions]
        return [(c.ids, c.kept, c.experts[0].sort().values.tolist()) for c in completions]

    plain = recorded(0)
    assert recorded(3, callbacks=[saver()]) == plain
    step = next(filter(holds_paused_tokens, (1, 2, 3)))
    assert recorded(3, ckpt_path=f"saved/step={step}.ckpt") == plain


@pytest.mark.parametrize(("k", "lengths", "advised"), [(0, "unequal", 1), (0, "equal", 0), (3, "unequal", 0)])
def test_a_long_tail_is_named_once_with_the_setting_that_fills_it(k, lengths, advised, monkeypatch, caplog):
    clock = SimpleNamespace(perf_counter=partial(next, count(step=1000)))  # decoding then outlasts all else
    monkeypatch.setattr(shared, "time", clock)
    sampling = Sampling(16, 100, stop_token_ids=list(range(10, 60))) if lengths == "unequal" else Sampling(4, 2)
    run = train(k, steps=4, sampling=sampling, optimizer=partial(torch.optim.SGD, lr=0))
    assert caplog.text.count("Set max_staleness=3 to fill") == advised
    assert (run.seen.logged[0]["decoding/fill"] > 0.9) == (lengths == "equal")


class Cooling(L.Callback):
    def on_train_batch_start(self, trainer, module, *_):
        module.sampling = replace(GEOMETRIC, temperature=1 - trainer.global_step // 2 / 10)


def flat_on_some(completion, completion_ids, number):
    return 0.0 if number in (1, 4) else harness.varied(completion, completion_ids)


VARIANTS = {
    "plain": dict,
    "dynamic sampling and the curriculum": lambda: dict(
        rewards=[flat_on_some], dynamic_sampling_rounds=1, callbacks=[Curriculum()]
    ),
    "accumulation and validation": lambda: dict(
        val=harness.rows(2), batch_size=1, trainer={"accumulate_grad_batches": 2, "val_check_interval": 2}
    ),
    "a changing temperature": lambda: dict(callbacks=[Cooling()]),
    "tuned": lambda: dict(callbacks=[MemoryAutotune()]),
}


def variant(name, *callbacks, **options):
    arguments = VARIANTS[name]()
    return train(callbacks=[*arguments.pop("callbacks", ()), *callbacks], **arguments, **options)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "plain")) for name in VARIANTS]
)
def test_a_run_repeats_and_so_does_one_that_is_resumed_with_paused_rows(name, caplog):
    whole = variant(name, saver())
    step = next(filter(holds_paused_tokens, range(1, 6)))
    assert_same(whole, variant(name))
    assert_same(whole, variant(name, ckpt_path=f"saved/step={step}.ckpt"), since=step)
    assert "bit for bit" not in caplog.text


@pytest.mark.slow
def test_a_step_that_fails_after_its_rollout_is_resumed_from_the_rows_as_they_were_before():
    class Fail(L.Callback):
        def on_after_backward(self, trainer, module):
            if trainer.global_step == 2:
                raise OSError("the disk is gone")

    with pytest.raises(OSError, match="the disk is gone"):
        train(callbacks=[saver(save_top_k=0, save_on_exception=True), Fail()])
    assert holds_paused_tokens(2)
    assert_same(train(), train(ckpt_path="saved/step=2.ckpt"), since=2)


def until_killed():
    class Kill(L.Callback):
        def on_after_backward(self, trainer, module):
            if trainer.global_step == 2:
                signal.raise_signal(signal.SIGKILL)

    train(callbacks=[saver(), Kill()])


@pytest.mark.slow
def test_a_run_that_is_killed_resumes_to_the_same_weights(tmp_path):
    assert launch.start(until_killed, tmp_path, ranks=1)[0] == [-signal.SIGKILL]
    assert holds_paused_tokens(2)
    assert_same(train(), train(ckpt_path="saved/step=2.ckpt"), since=2)


@pytest.mark.slow
def test_a_resume_with_other_settings_skips_no_prompt_and_keeps_to_them():
    first = train(callbacks=[saver()])
    shorter = replace(GEOMETRIC, max_new_tokens=5)
    for options in ({"k": 0}, {"k": 1}, {"k": 2}, {"k": 3, "batch_size": 3}, {"k": 3, "sampling": shorter}):
        run = train(ckpt_path="saved/step=2.ckpt", **options)
        row_ids = [row_id for step in first.seen.drawn()[:2] + run.seen.drawn() for row_id, _ in step]
        assert row_ids == [divmod(place, len(ROWS)) for place in range(len(row_ids))]
        limit = run.module.sampling.max_new_tokens
        for step, groups in run.seen.groups.items():
            assert all(0 <= step - group.policy_version <= options["k"] for group in groups)
            for completion in (completion for group in groups for completion in group.completions):
                assert 0 < len(completion.ids) <= limit
                assert not completion.truncated or len(completion.ids) == limit


def test_running_out_of_memory_among_paused_rows_loses_no_token(monkeypatch):
    def advance(batch, plain=shared.Batch.advance):
        advanced.append(batch)
        is_third = advanced.count(batch) == 3
        if is_third and any(len(slot.sequence.ids) > 8 for slot in batch.scheduler.running) and not failed:
            failed.append(True)
            raise torch.OutOfMemoryError("out of memory")
        return plain(batch)

    advanced, failed = [], []
    monkeypatch.setattr(shared.Batch, "advance", advance)
    assert_exact(train(callbacks=[MemoryAutotune()]), 3)
    assert failed


@pytest.mark.slow
def test_images():
    def run(**options):
        return train(3, 5, rows, 2, model=tiny_vlm("qwen3_vl")[0], processor=processor, **slow | options)

    _, processor, placeholder = tiny_vlm("qwen3_vl")
    rows = picture_rows(placeholder)
    slow = dict(optimizer=partial(torch.optim.Adam, lr=0.003))
    whole = run(callbacks=[saver()])
    assert_exact(whole, 3, inputs_from(processor, rows))
    assert_same(whole, run(ckpt_path="saved/step=2.ckpt"), since=2)


def on_two_ranks(strategy, gathers):
    from lightning_grpo.policy.sharded import ShardedPolicy

    def run(**options):
        return train(steps=5, batch_size=1, trainer=launch.spread(strategy), **options)

    if not gathers:
        ShardedPolicy.gathered_bytes = lambda _: 1 << 60
    whole = run(callbacks=[saver()])
    assert_exact(whole, 3)
    assert_same(whole, run(ckpt_path="saved/step=2.ckpt"), since=2)


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "gathers"), [("ddp", True), ("fsdp", True), ("fsdp", False)])
def test_two_ranks_and_a_resume_on_one(strategy, gathers, tmp_path, caplog):
    launch.results(on_two_ranks, tmp_path, strategy, gathers)
    assert holds_paused_tokens(2)
    alone = train(steps=5, ckpt_path="saved/step=2.ckpt")
    assert [row_id for step in alone.seen.drawn() for row_id, _ in step] == [(0, 4), (0, 5), (0, 6), (1, 0), (1, 1)]
    assert "bit for bit" not in caplog.text
