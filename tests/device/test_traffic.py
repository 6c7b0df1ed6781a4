"""What moves between the simulated accelerator and the host, and the sizes that a device gets."""

from functools import partial

import harness
import lightning as L
import pytest
import simulated_device as device
import torch
from decoding import assert_plain, request
from harness import Scripted, adapted, error_of, fit, rows
from recorded import as_on_a_gpu
from tiny_models import tiny_model
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_grpo import GRPOLoss, Memory, Sampling
from lightning_grpo.callbacks import MemoryAutotune, memory_autotune
from lightning_grpo.distributed import Ranks
from lightning_grpo.metrics import Metrics

TARGETS = ["q_proj", "in_proj"]
# Transformers looks whether a hybrid's mask is all ones, once in each pass over a pack.
READS_A_PACK = {"qwen3": 0, "lfm2": 1}


class Traffic(TorchDispatchMode):
    reads = writes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
            source = args[-1 if func is torch.ops.aten._to_copy.default else 1]
            self.reads += result.is_cpu and not source.is_cpu
            self.writes += source.is_cpu and not result.is_cpu
        self.reads += func is torch.ops.aten._local_scalar_dense.default and not args[0].is_cpu
        return result


@pytest.mark.parametrize("family", ["qwen3", "lfm2"])
def test_the_device_is_read_only_at_a_look_in_eight_tokens(family, monkeypatch):
    class Watch(L.Callback):
        def on_train_start(self, trainer, module):
            assert module.rollout.describe() == "shared, captured" and records
            with traffic:
                completions.extend(module.rollout.generate([asked], Sampling(max_new_tokens=65, top_k=2))[0])

    records = as_on_a_gpu(monkeypatch, device="sim")
    traffic, asked, completions = Traffic(), request(range(10, 20), new=65), []
    run = fit(tiny_model(family), rows(4), [Watch()], sampling=Sampling(2, 2))
    assert max(len(completion.ids) for completion in completions) == 65
    # The prompt, the first token, and the two copies that a look awaits together.
    assert traffic.reads == READS_A_PACK[family] + 1 + 2 * (64 // 8)
    assert_plain(run.plain, asked, completions)


@pytest.mark.parametrize("family", ["qwen3", "lfm2"])
def test_the_device_is_not_read_in_the_loop_over_micro_batches(family):
    options = dict(rollout=Scripted(), micro_batch_tokens=80, loss=GRPOLoss(beta=0.1, entropy_coef=0.1))
    harness.watched(traffic := Traffic(), adapted(tiny_model(family), target_modules=TARGETS), rows(), **options)
    assert traffic.writes > 8
    assert traffic.reads == 2 * READS_A_PACK[family]


def test_metrics_move_nothing_until_they_are_read_once():
    values, metrics = torch.arange(4.0, device=device.DEVICE), Metrics()
    with Traffic() as traffic:
        for kind in ("mean", "max", "sum"):
            metrics.add(kind, values, kind)
            metrics.add(kind, 9.0, kind)
        assert (traffic.reads, traffic.writes) == (0, 0)
        assert metrics.drain(Ranks()) == {"mean": 3, "max": 9, "sum": 15}
    assert (traffic.reads, traffic.writes) == (1, 0)


def test_offloading_copies_on_a_side_stream():
    before = device.side_copies.value
    assert error_of(fit(tiny_model("llama"), memory=Memory(offload_activations=True), rollout=Scripted())) < 1e-4
    assert device.side_copies.value - before >= 4


def test_an_accelerator_gets_larger_sizes_with_no_callback_unless_the_user_set_them():
    sizes = fit(tiny_model("llama"), rollout=Scripted()).module.sizes
    assert (sizes.micro_batch_tokens, sizes.head_tile) == (65536, (4096, 8192))
    assert fit(tiny_model("llama"), rollout=Scripted(), micro_batch_tokens=99).module.sizes.micro_batch_tokens == 99


def test_the_temporary_of_a_foreach_optimizer_is_counted():
    def predicted(**options):
        fit(
            model,
            callbacks=[tuner := MemoryAutotune()],
            rollout=Scripted(),
            optimizer=partial(torch.optim.AdamW, **options),
        )
        return tuner.predicted_bytes["update"]

    model = tiny_model("llama")
    assert predicted() - predicted(foreach=False) == pytest.approx(sum(p.nbytes for p in model.parameters()))


def test_the_tuner_does_not_offload_to_a_host_that_has_no_room(monkeypatch):
    def tuned(budget_mib):
        model = adapted(tiny_model("llama", num_hidden_layers=16, max_position_embeddings=8192), r=1)
        tuner = MemoryAutotune(budget_mib / 1024, headroom=0)
        options = dict(rollout=Scripted([2]), sampling=Sampling(2, 4000))
        return fit(model, harness.rows(9), [tuner], **options).module.sizes

    assert tuned(24).offload_activations
    monkeypatch.setattr(memory_autotune, "free_bytes", lambda *_: 1 << 20)
    with pytest.raises(torch.OutOfMemoryError, match="What would help"):
        tuned(24)
