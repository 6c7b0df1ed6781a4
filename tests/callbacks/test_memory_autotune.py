import copy
import itertools
import resource

import dense
import harness
import launch
import lightning as L
import psutil
import pytest
import torch
import yaml
from harness import Scripted, adapted, error_of, fit
from lightning.pytorch.loggers import CSVLogger
from pictures import inputs_from, picture_rows
from tiny_models import tiny_model
from tiny_vlms import tiny_vlm
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_grpo import GRPOLoss, Memory, PromptDataModule, Sampling, cli
from lightning_grpo.callbacks import DtypeAlignment, MemoryAutotune, VisionChunking
from lightning_grpo.memory.meter import cgroup_room, free_bytes
from lightning_grpo.plugin import sizing
from lightning_grpo.rollout import TransformersRollout

LAST_LAYER = {"target_modules": r".*\.1\..*_proj"}
LONG = dict(rollout=Scripted([40]), sampling=Sampling(4, 40))
on_the_host = pytest.mark.skipif(harness.DEVICE != "cpu", reason="counts the host's allocations")


@pytest.mark.crossed
@pytest.mark.parametrize(
    "memory",
    [
        Memory(gradient_checkpointing=True),
        Memory(offload_activations=True),
        Memory(mlp_slice_tokens=7),
        Memory(prefill_tokens=4, head_tile=(3, 50)),
        Memory(True, True, 7, 4, (3, 50)),
    ],
    ids=["checkpointing", "offload", "slices", "prefill and tile", "all"],
)
@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text", "mixtral"])
def test_every_memory_setting_leaves_the_samples_and_the_gradient_alone(family, memory):
    run = fit(tiny_model(family), memory=memory)
    assert error_of(run) < 1e-4
    assert harness.lines_of(run.groups[0]) == harness.lines_of(fit(tiny_model(family)).groups[0])


@pytest.mark.slow
def test_every_subset_and_order_of_the_callbacks_gives_one_gradient():
    model, processor, placeholder = tiny_vlm("llava")
    rows, expected = picture_rows(placeholder), None
    for count in range(4):
        for kinds in itertools.permutations([MemoryAutotune, DtypeAlignment, VisionChunking], count):
            run = fit(copy.deepcopy(model), rows, [kind() for kind in kinds], processor=processor, rollout=Scripted())
            lines = harness.lines_of(run.groups[0], inputs=inputs_from(processor, rows))
            expected = expected or dense.gradient(model, lines)
            assert dense.relative_error(run.steps[0].gradient, expected) < 1e-4


def tuned(budget_mib, **arguments):
    callback = MemoryAutotune(budget_gib=budget_mib / 1024)
    model = adapted(tiny_model("llama", num_hidden_layers=4))
    return fit(model, harness.rows(180, 100), [callback], **LONG | arguments)


def test_slower_savings_come_only_when_they_are_needed():
    roomy, tight = tuned(1000), tuned(4)
    assert not roomy.module.sizes.gradient_checkpointing and roomy.module.sizes.micro_batch_tokens >= 600
    assert tight.module.sizes.gradient_checkpointing and tight.module.sizes.micro_batch_tokens < 600
    assert error_of(tight) < 1e-4


def test_the_users_settings_stay_and_the_runs_folder_has_the_sizes_as_a_config(caplog, tiny_folder, tmp_path):
    options = dict(rollout=None, trainer={"logger": CSVLogger("logs", version=0)})
    sizes = tuned(30, micro_batch_tokens=333, memory=Memory(head_tile=(9, 99)), **options).module.sizes
    assert (sizes.micro_batch_tokens, sizes.head_tile) == (333, (9, 99))
    assert "micro_batch_tokens" not in caplog.text
    report = tmp_path / "logs" / "lightning_logs" / "version_0" / "sizes.yaml"
    assert yaml.safe_load(report.read_text())["model"]["micro_batch_tokens"] == 333
    pasted = cli.GRPOCommand([f"--config={report}", f"--model.model={tiny_folder}", "--data.train=a.csv"], run=False)
    widths = dict(generation_batch=pasted.model.rollout.max_batch_size, cache_tokens=pasted.model.rollout.cache_tokens)
    assert pasted.model.sizes.pinned(**widths).values() == sizes.values()


def test_probes_change_no_weight_gradient_or_random_state():
    class Compare(L.Callback):
        def on_train_start(self, trainer, module):
            assert torch.equal(state, torch.get_rng_state())
            assert all(weight.grad is None for weight in model.parameters())
            torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, check_device=False)

    model = tiny_model("mixtral")
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    fit(model, callbacks=[MemoryAutotune(), Compare()])


def test_a_sequence_that_cannot_fit_is_refused_at_the_start():
    with pytest.raises(
        torch.OutOfMemoryError, match=r"180 tokens with 40 new ones needs .*B .* is free.*max_new_tokens"
    ):
        tuned(0.5, rewards=[lambda completion: 1 / 0])


def test_without_a_budget_a_forecast_for_the_worst_case_stops_no_run(monkeypatch, caplog):
    monkeypatch.setattr(sizing, "free_bytes", lambda *_: 1 << 19)
    options = dict(rollout=Scripted([3, 5]), sampling=Sampling(4, 200))
    run = fit(adapted(tiny_model("llama")), callbacks=[MemoryAutotune()], **options)
    assert "The run goes on, with the smallest sizes" in caplog.text
    assert error_of(run) < 1e-4


def test_a_run_that_began_without_the_callback_keeps_its_sizes():
    first = fit(tiny_model("llama"), rollout=Scripted(), micro_batch_tokens=77)
    first.trainer.save_checkpoint("one.ckpt")
    options = dict(rollout=Scripted(), ckpt_path="one.ckpt", trainer={"max_steps": 2})
    assert fit(tiny_model("llama"), callbacks=[MemoryAutotune()], **options).module.sizes.micro_batch_tokens == 77


@pytest.mark.slow
def test_a_resumed_run_keeps_its_sizes_unless_they_no_longer_fit(caplog):
    first = tuned(8)
    first.trainer.save_checkpoint("one.ckpt")
    roomy, tight = (tuned(mib, ckpt_path="one.ckpt", trainer={"max_steps": 2}).module.sizes for mib in (1000, 4))
    assert roomy.values() == first.module.sizes.values() != tuned(1000).module.sizes.values()
    assert tight.values() == tuned(4).module.sizes.values() != roomy.values()
    assert caplog.text.count("tuned again") == 1
    with pytest.raises(torch.OutOfMemoryError, match=r"needs .* is free. What would help"):
        tuned(0.5, ckpt_path="one.ckpt", trainer={"max_steps": 2})


def test_validation_alone_is_tuned_too():
    module = harness.module_for(tiny_model("llama"), sampling=Sampling(16, 40))
    trainer = harness.trainer_for(callbacks=[MemoryAutotune(budget_gib=2**-10)])
    trainer.validate(module, PromptDataModule(val=harness.rows()), verbose=False)
    assert 1 < module.sizes.generation_batch < 48


def predicted_over_measured(model, prompt, **arguments):
    options = dict(rollout=Scripted([150]), sampling=Sampling(4, 150)) | arguments
    fit(model, harness.rows(prompt, prompt), [tuner := MemoryAutotune(), watcher := harness.HostPeak()], **options)
    return tuner.predicted_bytes["update"] / watcher.peak


@pytest.mark.crossed
@on_the_host
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("family", "lora"), [("llama", {}), ("gpt_oss", {}), ("lfm2", {}), ("llama", LAST_LAYER)])
def test_the_predicted_peak_is_within_a_fifth_of_the_allocators(family, lora, checkpointing):
    model = adapted(tiny_model(family, max_position_embeddings=2048), **lora)
    assert predicted_over_measured(model, 300, memory=Memory(checkpointing)) == pytest.approx(1, rel=0.2)


@on_the_host
@pytest.mark.parametrize(("layout", "prompt"), [("shared", 1700), ("padded", 300)])
def test_the_prediction_counts_the_scores_that_sdpas_math_kernel_stores(layout, prompt):
    model = adapted(tiny_model("llama", max_position_embeddings=2048))
    with sdpa_kernel(SDPBackend.MATH):
        assert predicted_over_measured(model, prompt, paths={"layout": layout}) == pytest.approx(1, rel=0.2)


class Strike(L.Callback):
    """Runs out of memory once in a phase, after some of its work is done."""

    def __init__(self, phase):
        self.phase, self.calls = phase, 0

    def strike(self, phase):
        self.calls += phase == self.phase
        if phase == self.phase and self.calls == 2:
            raise torch.OutOfMemoryError("out of memory")

    def on_train_start(self, trainer, module):
        def forward(layer, args, output):
            if output.requires_grad:
                output.register_hook(lambda _: self.strike("backward"))
            self.strike("forward" if output.requires_grad else "scoring" if module.groups else "generation")

        module.policy.network.layers[1].register_forward_hook(forward)


@pytest.mark.parametrize("phase", ["generation", "scoring", "forward", "backward"])
def test_running_out_in_any_phase_gives_the_undisturbed_update(phase, caplog):
    options = dict(loss=GRPOLoss(beta=0.1), micro_batch_tokens=70)
    calm = fit(tiny_model("llama"), **options)
    run = fit(tiny_model("llama"), callbacks=[MemoryAutotune(), Strike(phase)], **options)
    assert "Trying again" in caplog.text
    assert harness.lines_of(run.groups[0]) == harness.lines_of(calm.groups[0])
    assert dense.relative_error(run.steps[0].gradient, calm.steps[0].gradient) < 1e-5
    assert run.logged[0]["train/entropy"] == pytest.approx(calm.logged[0]["train/entropy"])


class Shortage(L.Callback):
    """In these steps, the update runs out of memory at the size that it began with."""

    def __init__(self, steps):
        self.steps, self.tried = steps, []

    def on_train_start(self, trainer, module):
        def forward(layer, args, output):
            if output.requires_grad and trainer.global_step in self.steps and module.sizes.micro_batch_tokens == 70:
                raise torch.OutOfMemoryError("out of memory")

        module.policy.network.layers[0].register_forward_hook(forward)

    def on_train_batch_start(self, trainer, module, *_):
        if module.sizes.micro_batch_tokens == 70:
            self.tried.append(trainer.global_step)


@pytest.mark.parametrize(
    ("short", "tried"),
    [([1], range(4)), ([0, 5], range(8)), (range(24), [0, 1, 5, 21]), (range(3), [0, 1, 5, 6])],
    ids=["once", "twice", "lasting", "for a while"],
)
def test_sizes_grow_back_after_a_shortage_and_are_tried_less_often_while_it_lasts(short, tried):
    steps = max(*short, *tried) + 1
    options = dict(rollout=Scripted([2, 3]), micro_batch_tokens=70, trainer={"max_steps": steps})
    callbacks = [MemoryAutotune(), shortage := Shortage(short)]
    run = fit(tiny_model("llama", num_hidden_layers=1), harness.rows(14, 5, 21), callbacks, **options)
    assert shortage.tried == list(tried)
    assert error_of(run, steps - 1) < 1e-4


def test_without_the_callback_the_error_names_the_phase_and_the_setting():
    with pytest.raises(torch.OutOfMemoryError, match=r"in generation. Lower the rollout's max_batch_size"):
        fit(tiny_model("llama"), callbacks=[Strike("generation")], rollout=TransformersRollout(4))


def test_recovery_gives_up_once_nothing_is_left_to_shrink():
    class Always(GRPOLoss):
        def token_loss(self, tokens):
            raise torch.OutOfMemoryError("out of memory")

    with pytest.raises(torch.OutOfMemoryError, match="Out of memory in update"):
        fit(tiny_model("llama"), callbacks=[MemoryAutotune()], loss=Always())


def squeezed():
    class Squeeze(L.Callback):
        """Takes the memory away after the sizes were tuned."""

        def on_train_batch_start(self, *_):
            limit = psutil.Process().memory_info().data + (100 << 20)
            resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY if hard < 0 else hard))
            assert free_bytes(torch.device("cpu")) <= 101 << 20

        def on_before_optimizer_step(self, *_):
            resource.setrlimit(resource.RLIMIT_DATA, (hard, hard))

    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    model = adapted(tiny_model("llama", intermediate_size=4096))
    return error_of(fit(model, harness.rows(*[100] * 6), [MemoryAutotune(), Squeeze()], **LONG))


@pytest.mark.slow
@pytest.mark.skipif(not psutil.LINUX or harness.DEVICE != "cpu", reason="limits the host's memory, by RLIMIT_DATA")
def test_a_real_allocation_failure_is_survived(tmp_path, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")  # or the heap keeps all it may, and Python itself runs out
    assert launch.results(squeezed, tmp_path, ranks=1)[0] < 1e-4
    assert "Out of memory in" in (tmp_path / "rank-0.log").read_text()


def test_a_parent_cgroups_limit_counts(tmp_path):
    (tmp_path / "job" / "task").mkdir(parents=True)
    files = {"own": "0::/job/task", "job/task/memory.max": "max", "job/memory.max": "1000", "job/memory.current": "700"}
    for name, text in (files | {"job/memory.stat": "anon 500\ninactive_file 200"}).items():
        (tmp_path / name).write_text(text + "\n")
    assert list(cgroup_room(tmp_path, tmp_path / "own")) == [500]
