"""`SFTModule`: supervised training on worked examples, with the tokens and the fast paths that GRPO uses."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_grpo.data.replies import ReplyEncoder, example_size
from lightning_grpo.data.rows import RowMaker
from lightning_grpo.memory.plan import Workload
from lightning_grpo.metrics import Metrics
from lightning_grpo.plugin import loops, prompts
from lightning_grpo.plugin.sizing import UNKNOWN_PROMPT, SizedRun
from lightning_grpo.plugin.start_up import announce, encoder_for, make_plans, worth_compiling
from lightning_grpo.plugin.trainer_call import TrainerCall
from lightning_grpo.plugin.training_module import TrainingModule
from lightning_grpo.records import Row, Sample
from lightning_grpo.reporting.scores import ScoreTable
from lightning_grpo.settings import Memory, Paths
from lightning_grpo.update.updater import Updater

_TAKES_REPLIES = RowMaker(takes_replies=True)  # for a user's own DataLoader
RATE_OVER_GRPO = 10  # each token is a signal, and no noise of sampling limits the step


class SFTModule(TrainingModule[TrainerCall]):
    """Trains a model to write the data's replies. The loss is the mean over all of an update's reply tokens.

    The arguments are those of `GRPOModule`. The default learning rate is ten times as high: 1e-2 / lora_alpha, or
    without an adapter 1e-5.
    """

    stage = "SFT"
    headline: ClassVar = {"loss": "loss"}

    def __init__(
        self,
        model: Any,
        *,
        processor: Any = None,
        model_kwargs: dict[str, Any] | None = None,
        lora: dict[str, Any] | Any = None,
        optimizer: Callable[[Iterable], Optimizer] | None = None,
        scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        learning_rate: float | None = None,
        weight_decay: float = 0.0,
        micro_batch_tokens: int | None = None,
        train_vision: bool | None = None,
        memory: Memory | None = None,
        paths: Paths | None = None,
        lr_scheduler_type: str = "constant",
        warmup_steps: float = 0,
        lr_scheduler_kwargs: dict[str, Any] | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__(given)
        self.tool_schemas: Sequence[dict[str, Any]] = ()  # shown in every prompt, beside a row's own

    def _default_rate(self) -> float:
        return RATE_OVER_GRPO * super()._default_rate()

    def setup(self, stage: str) -> None:
        """Refuses a row without a reply, before the model loads."""
        super().setup(stage)
        self._longest_rows = prompts.largest_rows(self.trainer, example_size)
        self._samples: list[Sample] = []  # of one batch, or of several under accumulation
        self._held_out = Metrics()
        self._attach(TrainerCall(self.trainer, self.latest_results))

    def _start(self) -> None:
        if self._run.has_started:
            return
        trainer = self.trainer
        policy = self.loaded_policy()
        self._run.sizing.begin(trainer, policy, None)
        encoder = encoder_for(policy, self.processor, self.tool_schemas)
        self._encode = ReplyEncoder(encoder)
        known = [sample for row in prompts.few_with_images(self._longest_rows) for sample in self._encode(row)]
        encoder.announce(self._longest_rows)
        lengths = [(len(sample.prompt.ids), len(sample.ids)) for sample in known]
        prompt, reply = max(lengths, key=sum, default=(UNKNOWN_PROMPT, UNKNOWN_PROMPT))

        def workload(training: bool) -> Workload:
            return Workload(prompt, reply, 1, loops.prompts_a_step(trainer, training))

        policy.compiled |= worth_compiling(trainer, policy.network, 0, workload(True).prompts * (prompt + reply) / 2)
        updater = Updater(policy, None, None, self.ranks, make_plans(trainer, policy, None), Metrics())
        announce(trainer, policy, None, None)
        shown = [sample.prompt for sample in known]
        self._run.tune(SizedRun(trainer, updater, shown, self.latest_results, None, workload))

    def _samples_of(self, rows: list[Row], metrics: Metrics) -> list[Sample]:
        examples = list(map(self._encode, rows))
        metrics.add("skipped_prompts", examples.count([]), "sum")
        metrics.add("completion_length", [sum(len(sample.targets) for sample in some) for some in examples if some])
        return [sample for some in examples for sample in some]

    def on_train_batch_start(self, batch: object, batch_idx: int) -> None:
        rows = prompts.rows_of(batch, self.trainer, batch_idx, _TAKES_REPLIES)
        self._note_trained(rows)
        self._samples += self._samples_of(rows, self._run.updater.metrics)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        """The closure runs `training_step`, clipping and the precision plugin."""
        self._run.signals.is_updating = True
        rate = float(optimizer.param_groups[0]["lr"])
        updater = self._run.updater
        with updater.metrics.timing("update"):
            updater.check_samples(self._samples)
            super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
        updater.after_optimizer_step()
        self._samples = []
        self._log_step(updater.metrics.drain(self.ranks), rate)

    def training_step(self, batch: object, batch_idx: int) -> Tensor:
        if not self._run.signals.is_updating:  # accumulating: the mean is over all of an update's tokens
            return torch.zeros((), device=self.device, requires_grad=True)
        return self._run.updater.imitate(self._samples, self._scale) + self.loaded_policy().sync_loss()

    def validation_step(self, batch: object, batch_idx: int) -> None:
        with self._run.signals.interruptible():
            samples = self._samples_of(prompts.rows_of(batch, self.trainer, batch_idx, _TAKES_REPLIES), self._held_out)
            self._run.updater.check_samples(samples)
            for scores in self._run.updater.score(samples, 1.0).values():
                self._held_out.add("loss", -scores.logprobs)

    def on_validation_epoch_end(self) -> None:
        self._log_validation(self._held_out.drain(self.ranks), ScoreTable())
