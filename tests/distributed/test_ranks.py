"""Real gloo groups of two processes."""

import os
import shutil
import signal
import time
from functools import partial

import datasets
import dense
import harness
import launch
import lightning as L
import pytest
import stored
import torch
from harness import Scripted, adapted, fit
from launch import spread
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from pictures import inputs_from, picture_rows
from tiny_models import tiny_model
from tiny_vlms import tiny_vlm
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from lightning_grpo import GRPOLoss, GRPOModule, PromptDataModule, Sampling, cli
from lightning_grpo.callbacks import CompletionLogger, DtypeAlignment, ExportModel, MemoryAutotune, VisionChunking

STRATEGIES = ["ddp", "fsdp"]
LORA = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}


def halves(rows, **options):
    return PromptDataModule(rows, batch_size=-(-len(rows) // 2), shuffle=False, **{"chat": False} | options)


def error_over_ranks(run, step=0, reward=harness.varied, inputs=None, **settings):
    lines = run.module.ranks.gather(harness.lines_of(run.steps[step].groups, reward, inputs=inputs))
    return harness.error_of(run, step, lines=[line for some in lines for line in some], **settings)


def gradients(strategy, nodes, folder):
    def on(**options):
        return spread(strategy, nodes=nodes) | options

    errors = {}
    every = [MemoryAutotune(), DtypeAlignment(), VisionChunking(), CompletionLogger("log"), ExportModel("out", True)]
    options = dict(lora=LORA, loss=GRPOLoss(beta=0.3), num_iterations=2)
    run = fit(folder, halves(harness.rows()), every, on(max_steps=2), **options)
    run.plain = adapted(tiny_model("llama"))
    assert run.module.policy.chosen["layout"] == run.module.rollout.describe() == "shared"
    errors["lora, from files, with a reference and every callback"] = error_over_ranks(run, 3, old=2, beta=0.3)
    if nodes > 1:
        return errors

    lopsided = Scripted(lambda request: [1, 2, 3, 4] if len(request.ids) == 4 else [250, 240, 249, 245])
    for loss_type in ("dapo", "grpo"):
        options = dict(rollout=lopsided, sampling=Sampling(4, 250), micro_batch_tokens=300, loss=GRPOLoss(loss_type))
        run = fit(tiny_model("llama", tie_word_embeddings=True), halves(harness.rows(4, 5)), (), on(), **options)
        errors[f"10 tokens against 1,000, {loss_type}"] = error_over_ranks(run, loss_type=loss_type)

    options["loss"] = GRPOLoss("bnpo")
    run = fit(tiny_model("llama"), halves(harness.rows(4, 5)), (), on(), **options)
    first, second = (
        dense.gradient(run.plain, lines) for lines in run.module.ranks.gather(harness.lines_of(run.steps[0].groups))
    )
    mean = {name: (value + second[name]) / 2 for name, value in first.items()}
    errors["bnpo, which averages on each rank"] = dense.relative_error(run.steps[0].gradient, mean)

    run = fit(tiny_model("lfm2"), halves(harness.rows(7)), (), on(), memory={"gradient_checkpointing": True})
    errors["a hybrid, and a rank with no prompt"] = error_over_ranks(run)

    def one_rank_stops_at_once(completion, completion_ids, log_metric):
        if torch.distributed.get_rank():
            log_metric("only_here", 7.0)
        return harness.varied(completion, completion_ids)

    sampling = Sampling(4, 12, stop_token_ids=list(range(160)) if os.environ["RANK"] == "1" else None)
    run = fit(
        tiny_model("llama"), halves(harness.rows(6, 7)), (), on(), rewards=[one_rank_stops_at_once], sampling=sampling
    )
    errors["one rank stops after a token"] = error_over_ranks(run)
    assert run.logged[0]["train/only_here"] == 7

    model, processor, placeholder = tiny_vlm("qwen2_5_vl")
    rows = picture_rows(placeholder, [[], [(24, 24), (16, 32)]])
    run = fit(model, halves(rows), [VisionChunking(1), MemoryAutotune()], on(), processor=processor, loss={"beta": 0.1})
    errors["a trainable tower, images on one rank"] = error_over_ranks(
        run, inputs=inputs_from(processor, rows), beta=0.1
    )

    options = dict(rewards=[lambda completion: 1.0], optimizer=partial(torch.optim.AdamW, lr=1.0))
    run = fit(tiny_model("llama"), halves(harness.rows()), (), on(), **options)
    errors["nothing to train"] = dense.relative_error(harness.weights_of(run.module.model), run.steps[0].weights)
    return errors


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "nodes"), [("ddp", 1), ("fsdp", 1), ("ddp", 2), ("fsdp", 2)])
def test_two_ranks_give_the_gradient_of_one_process(strategy, nodes, tiny_folder, tmp_path):
    for errors in launch.results(gradients, tmp_path, strategy, nodes, tiny_folder, nodes=nodes):
        print(errors)
        assert max(errors.values()) < 1e-4, errors
    assert len((tmp_path / "log" / "completions.jsonl").read_text().splitlines()) == 2 * 3 * 4


def from_files(folders):
    errors = {}
    for folder in folders:
        for lora in (None, LORA):
            run = fit(folder, halves(harness.rows()), (), spread("fsdp"), lora=lora, rollout=Scripted())
            plain = harness.module_for(folder).model
            run.plain = adapted(plain) if lora else plain
            errors[folder, bool(lora)] = error_over_ranks(run)
    return errors


@pytest.mark.slow
def test_fsdp_trains_files_that_store_a_tied_weight_twice_or_need_dequantising(tmp_path):
    folders = [stored.in_fp8(tmp_path / "fp8")[0], harness.save_tiny(tmp_path / "experts", "qwen3_moe")]
    for name, shift in (("equal", 0), ("different", 0.1)):
        folders.append(harness.save_tiny(tmp_path / name, tie_word_embeddings=True))
        with stored.weights_in(folders[-1]) as weights:
            weights["lm_head.weight"] = weights["model.embed_tokens.weight"] + shift
    for errors in launch.results(from_files, tmp_path, folders):
        assert max(errors.values()) < 1e-4, errors


def quantised_and_half(strategy, folder):
    four_bit = {"quantization_config": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}}
    norms = []
    for precision, options in (("32-true", four_bit), ("bf16-mixed", {"dtype": "bfloat16"}), ("bf16-true", {})):
        trainer = spread(strategy) | {"precision": precision, "gradient_clip_val": 0.01}
        run = fit(folder, halves(harness.rows()), (), trainer, lora=LORA, model_kwargs=options)
        after = harness.weights_of(run.module.model)
        norms.append(float(torch.cat([(after[k] - v).flatten() for k, v in run.steps[0].weights.items()]).norm()))
    return norms


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_qlora_half_precision_and_clipping(strategy, tiny_folder, tmp_path):
    for norms in launch.results(quantised_and_half, tmp_path, strategy, tiny_folder):
        assert norms == pytest.approx([0.05 * 0.01] * 3, rel=0.01)


def data_and_reductions():
    reductions = []

    def counting(state, bucket):
        reductions.append(bucket.index())
        return allreduce_hook(state, bucket)

    class Hook(L.Callback):
        def on_train_start(self, trainer, module):
            trainer.strategy.model.register_comm_hook(None, counting)

    def number(completion, number):
        return number + len(completion) * 1e-9

    stream = datasets.Dataset.from_list(harness.rows(*[5] * 7)).to_iterable_dataset()
    data = PromptDataModule(stream, harness.rows(*[6] * 5), batch_size=2)
    trainer = spread("ddp") | {"max_steps": -1, "max_epochs": 1}
    run = fit(tiny_model("llama"), data, [Hook()], trainer, rewards=[number], micro_batch_tokens=10)
    groups = [group for groups in run.groups for group in groups]
    seen = [group.prompt.row.columns["number"] for group in groups]
    samples = [tuple(completion.ids) for group in groups for completion in group.completions]
    return seen, samples, reductions.count(0), float(run.trainer.callback_metrics["val/reward"])


@pytest.mark.slow
def test_ddp_shards_a_stream_reduces_once_a_step_and_validates_each_row_once(tmp_path):
    first, second = launch.results(data_and_reductions, tmp_path)
    assert sorted(first[0] + second[0]) == list(range(7))
    assert len(set(first[1] + second[1])) == 7 * 4
    assert first[2:] == second[2:] == (2, pytest.approx(2.0))


def resumable(strategy, folder, kill_at=None, resume=False, ranks=2):
    class Kill(L.Callback):
        def on_before_optimizer_step(self, trainer, *_):
            if trainer.global_step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    def sometimes_flat(completion, completion_ids, number):
        return harness.varied(completion, completion_ids) * (number % 4 > 0)

    torch.manual_seed(0)
    options = dict(
        lora=LORA,
        loss=GRPOLoss(beta=0.1),
        rewards=[sometimes_flat],
        dynamic_sampling_rounds=1,
        sampling=Sampling(3, 4),
        optimizer=partial(torch.optim.AdamW, lr=0.01),
        scheduler=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.8),
        ckpt_path="saved/last.ckpt" if resume else None,
    )
    callbacks = [Kill(), MemoryAutotune(), ModelCheckpoint("saved", every_n_train_steps=1, save_last=True)]
    data = PromptDataModule(harness.rows(*range(3, 17)), batch_size=2 // ranks)
    run = fit(folder, data, callbacks, spread(strategy) | {"max_steps": 5, "enable_checkpointing": True}, **options)
    prompts = [
        sorted(n for some in run.module.ranks.gather([len(g.prompt.ids) for g in groups]) for n in some)
        for groups in run.groups
    ]
    return harness.weights_of(run.module.model), prompts


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["single", *STRATEGIES])
def test_a_run_killed_with_sigkill_resumes_bit_for_bit(strategy, tiny_folder, tmp_path):
    ranks = 1 if strategy == "single" else 2
    for name in ("alone", "killed"):
        (tmp_path / name).mkdir()
    run = partial(launch.results, resumable, ranks=ranks)
    weights, prompts = run(tmp_path / "alone", strategy, tiny_folder, None, False, ranks)[0]
    codes, _ = launch.start(resumable, tmp_path / "killed", strategy, tiny_folder, 2, False, ranks, ranks=ranks)
    assert -signal.SIGKILL in codes
    shutil.copytree(tmp_path / "killed", tmp_path / "moved")
    resumed, rest = run(tmp_path / "killed", strategy, tiny_folder, None, True, ranks)[0]
    assert rest == prompts[2:]
    torch.testing.assert_close(resumed, weights, rtol=0, atol=0)

    # On another number of ranks: the same prompts, and the same weights but for rounding.
    other, count = ("fsdp", 2) if strategy == "single" else ("single", 1)
    moved, rest = launch.results(resumable, tmp_path / "moved", other, tiny_folder, None, True, count, ranks=count)[0]
    assert rest == prompts[2:]
    assert dense.relative_error(moved, weights) < 1e-4

    cli.run(["export", "--ckpt_path=alone/saved/last.ckpt", "--output_dir=out"])
    torch.testing.assert_close(harness.weights_of(GRPOModule("out").model), weights, rtol=0, atol=0)


def full_and_sharded(folder):
    run = fit(folder, halves(harness.rows()), [ExportModel("direct")], spread("fsdp"))
    run.trainer.save_checkpoint("full.ckpt")
    sizes = [(weight.to_local().numel(), weight.numel()) for weight in run.module.model.parameters()]
    return harness.weights_of(run.module.model), all(2 * own == whole for own, whole in sizes)


@pytest.mark.slow
def test_a_sharded_model_and_its_checkpoint_export_whole(tmp_path):
    folder = harness.save_tiny(tmp_path / "base", tie_word_embeddings=True)
    weights, halved = launch.results(full_and_sharded, tmp_path, folder)[0]
    cli.run(["export", "--ckpt_path=full.ckpt", "--output_dir=later"])
    assert halved
    for export in ("direct", "later"):
        torch.testing.assert_close(harness.weights_of(GRPOModule(export).model), weights, rtol=0, atol=0)


def failing(strategy, fault):
    class Faulty(GRPOLoss):
        struck = False

        def token_loss(self, tokens):
            loss = super().token_loss(tokens)
            if os.environ["RANK"] == "1" and not self.struck and fault != "reward":
                self.struck = True
                if fault == "memory":
                    raise torch.OutOfMemoryError("out of memory")
                return loss * torch.nan
            return loss

    def reward(completion, completion_ids):
        if os.environ["RANK"] == "1" and fault == "reward":
            raise KeyError("a bad cell")
        return harness.varied(completion, completion_ids)

    trainer = spread(strategy) | {"max_steps": 2}
    run = fit(tiny_model("llama"), halves(harness.rows()), [MemoryAutotune()], trainer, loss=Faulty(), rewards=[reward])
    return error_over_ranks(run, int(fault == "nan")), run.logged[-1]["train/non_finite_steps"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "fault", "skipped"), [("ddp", "memory", 0), ("ddp", "nan", 1), ("fsdp", "nan", 1)]
)
def test_faults_on_one_rank_that_the_run_survives(strategy, fault, skipped, tmp_path):
    for error, count in launch.results(failing, tmp_path, strategy, fault):
        assert error < 1e-4 and count == skipped


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "fault", "cause"), [("ddp", "reward", "a bad cell"), ("fsdp", "memory", "Out of memory in update")]
)
def test_any_other_failure_ends_all_ranks_with_its_cause(strategy, fault, cause, tmp_path):
    start = time.monotonic()
    codes, logs = launch.start(failing, tmp_path, strategy, fault)
    assert all(codes) and all(cause in log for log in logs)
    assert time.monotonic() - start < 200  # a collective would wait for half an hour


def unsupported():
    for strategy, message in (
        (ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2), "tensor_parallel_size=1"),
        (DDPStrategy(static_graph=True), "strategy='ddp'"),
    ):
        with pytest.raises(ValueError, match=message):
            fit("never/loaded", trainer={"strategy": strategy, "devices": 2})


@pytest.mark.slow
def test_strategies_that_cannot_work_are_refused_with_the_one_to_use(tmp_path):
    assert launch.start(unsupported, tmp_path)[0] == [0, 0]
