"""`check`: says on one screen whether a job can learn, and what a step costs. It keeps nothing."""

import math
import time
from dataclasses import dataclass, replace
from itertools import chain, islice, product
from statistics import fmean, pstdev
from typing import Any

import lightning as L
import torch

from lightning_grpo import rollout
from lightning_grpo.command.trainer import make_trainer
from lightning_grpo.data.feed import PromptBatch
from lightning_grpo.data.module import PromptDataModule
from lightning_grpo.errors import require, visible
from lightning_grpo.log import log
from lightning_grpo.memory.meter import peak_bytes
from lightning_grpo.model.anatomy import tokenizer_of
from lightning_grpo.module import GRPOModule
from lightning_grpo.plugin import loops
from lightning_grpo.plugin.run import Run, evidence_of
from lightning_grpo.plugin.start_up import in_words
from lightning_grpo.records import Group, Row
from lightning_grpo.reporting import diagnostics
from lightning_grpo.reporting.entries import entries_of, number
from lightning_grpo.reporting.evidence import Evidence, within_groups
from lightning_grpo.rewards.python_tests import PythonTests
from lightning_grpo.rewards.scorer import Scoring
from lightning_grpo.step import Batch, Step

GROUPS = 16  # that a verdict rests on, at least
_FEWEST_SAMPLED = 8  # groups before the step, which also warm the engine up
_SHOWN_COMPLETIONS = 4
_PROMPT_CHARACTERS = 500
_COMPLETION_CHARACTERS = 200
_LEAST_AGREEMENT = 0.4  # which a random judge reaches on 16 groups in about one check of 200
_NO_KL = 1e-5
_RESULT = "check/result"


@dataclass(frozen=True)
class Findings:
    groups: list[Group]  # this rank's
    evidence: Evidence
    agreement: dict[str, float]  # of each reward that varies, with its own second opinion
    references: list[str | None]  # why each sampled row's reference solution fails its tests; None where it passes
    logged: dict[str, float]  # the step's metrics
    has_gradient: bool  # whether the timed step had anything to train on
    learning_rates: list[float]
    step_seconds: float
    peak_bytes: int


def _step_of(trainer: L.Trainer) -> Step:
    return loops.callbacks_of(trainer, Run)[0].step


def _agreement(groups: list[Group], module: GRPOModule) -> dict[str, float]:
    """Scores the groups again, in the reverse order. An episode's environment has closed by now."""
    if module.episodes is not None:
        return {}
    again = [Group(group.prompt, [replace(completion) for completion in group.completions[::-1]]) for group in groups]
    state = replace(loops.trainer_state(module.trainer), global_step=0)
    Scoring(module.scorer, state, with_metrics=False).finish(again, check=lambda: None)
    found = {}
    for name in module.scorer.weights:
        both = (zip(a.scores[name], b.scores[name][::-1], strict=True) for a, b in zip(groups, again, strict=True))
        own = [[pair for pair in group if not math.isnan(sum(pair))] for group in both]
        pairs = list(chain(*module.ranks.gather(own)))
        if any(len({first for first, _ in group}) > 1 for group in pairs):
            found[name] = within_groups(pairs)
    return found


def _references(groups: list[Group], module: GRPOModule) -> list[str | None]:
    rewards = [reward.function for reward in module.scorer.functions if isinstance(reward.function, PythonTests)]
    failures = []
    for reward, row in product(rewards, [group.prompt.row for group in groups]):
        if result := reward.run_reference(row.prompt, row.columns):
            failures.append(result.failure and f"{row.where}: {result.failure}")
    return list(chain(*module.ranks.gather(failures)))


class Trial(L.Callback):
    """Ends a fit after its first step, and leaves `findings`. That step has a learning rate of 0."""

    def __init__(self) -> None:
        self.findings: Findings | None = None
        self._groups: list[Group] = []
        self._step_start = 0.0

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        self._rates = [float(group.get("initial_lr", group["lr"])) for group in groups]
        for group in groups:
            group["lr"] *= 0
        trainer.limit_val_batches = 0  # Lightning would validate as it stops

    def on_train_batch_start(self, trainer: L.Trainer, pl_module: GRPOModule, batch: PromptBatch, *_: Any) -> None:  # type: ignore[override]
        if self._step_start:  # a later batch of an accumulated step
            return
        wanted = max(GROUPS - len(batch.row_ids) * trainer.accumulate_grad_batches, _FEWEST_SAMPLED)
        wanted = math.ceil(wanted / trainer.world_size)
        rows: list[Row] = []
        for following, _ends_pass in islice(batch.following(), wanted):
            rows += following.rows
            if pl_module.ranks.most(len(rows)) >= wanted:
                break
        drawn = Batch(rows[:wanted], loops.trainer_state(trainer), pl_module.ranks.seed(pl_module.seed), drawn=None)
        self._groups = _step_of(trainer).sample(drawn)
        self._step_start = time.perf_counter()

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: GRPOModule, *_: Any, **__: Any) -> None:  # type: ignore[override]
        self._groups += pl_module.groups
        if trainer.global_step == 0:
            return
        trainer.should_stop = True
        self.findings = Findings(
            step_seconds=time.perf_counter() - self._step_start,
            groups=self._groups,
            evidence=evidence_of(_step_of(trainer), self._groups),
            agreement=_agreement(self._groups, pl_module),
            references=_references(self._groups, pl_module),
            logged=pl_module.logged,
            has_gradient=_step_of(trainer).updater.has_gradient,
            learning_rates=self._rates,
            peak_bytes=pl_module.ranks.most(peak_bytes(pl_module.device)),
        )


def _one_line(text: str, limit: int) -> str:
    """A text in which nothing can pass for a line of ours, or act on the terminal."""
    return visible(text, limit).replace("\n", "\\n").replace("\t", "\\t")


def _example_lines(findings: Findings, module: GRPOModule) -> list[str]:
    """A prompt, and its completions from the best to the worst. A group with signal says most."""
    if not findings.groups:
        return []
    group = max(findings.groups, key=lambda group: len({r for r in group.rewards if not math.isnan(r)}) > 1)
    entries = entries_of(group, "train", 1, module.scorer)
    entries.sort(key=lambda entry: math.inf if entry["reward"] is None else -entry["reward"])
    half = _SHOWN_COMPLETIONS // 2
    shown = entries if len(entries) <= _SHOWN_COMPLETIONS else entries[:half] + entries[-half:]
    ids = group.prompt.ids if group.prompt.images is None else group.prompt.images.unexpanded_ids
    prompt = tokenizer_of(module.processor).decode(ids)
    lines = [f"A prompt as the model sees it ({_one_line(group.prompt.row.where, 80)}):"]
    lines.append(f"  {_one_line(prompt, _PROMPT_CHARACTERS)}")
    lines += [f"  {_one_line(f'{name}: {value}', 100)}" for name, value in entries[0]["expected"].items()]
    lines.append("Some of its completions, after their rewards:")
    for entry in shown:
        note = " [cut off]" if entry["truncated"] else ""
        lines.append(f"  {number(entry['reward']):>5}  {_one_line(entry['completion'], _COMPLETION_CHARACTERS)}{note}")
    return lines


def _reward_lines(evidence: Evidence) -> list[str]:
    if not evidence.weights:
        return []
    width = max(len("Reward"), *map(len, evidence.weights))
    lines = [f"{'Reward':<{width}}      mean    spread    lowest   highest  varies in"]
    for name in evidence.weights:
        scores = evidence.scores(name)
        figures = [fmean(scores), pstdev(scores), min(scores), max(scores)] if scores else [None] * 4
        cells = "".join(f"{number(figure):>10}" for figure in figures)
        lines.append(f"{visible(name):<{width}}{cells}  {evidence.varying_share(name):.0%} of the groups")
    return lines


def _figure_lines(findings: Findings, module: GRPOModule, overlaps: bool) -> list[str]:
    evidence = findings.evidence
    with_signal = sum(group.has_signal for group in evidence.groups)
    step = f"{findings.step_seconds:.1f} s" if findings.step_seconds < 100 else f"{findings.step_seconds / 60:.1f} min"
    if not findings.has_gradient:
        step += ", and more once it has something to train on"
    if overlaps:
        step += ", without the overlap that max_staleness brings"
    figures = {
        "Groups with signal": f"{evidence.signal_share:.0%} ({with_signal} of {len(evidence.groups)})",
        "Cut off": f"{evidence.truncated_share:.0%} of the completions, at {evidence.max_new_tokens} tokens",
        "A step": step,
        "Peak memory": f"{in_words(findings.peak_bytes)} on {module.device.type}",
    }
    if references := findings.references:
        first = "".join([f"; {_one_line(failure, 200)}" for failure in references if failure][:1])
        figures["Reference solutions"] = f"{references.count(None)} of {len(references)} pass{first}"
    for name, agreement in findings.agreement.items():
        if agreement < 0.99:
            figures[f"{visible(name, 19)} "] = f"agrees with itself at {agreement:.2f}, as a correlation within groups"
    return [f"{label:<20}{text}" for label, text in figures.items()]


def _fault(findings: Findings, module: GRPOModule) -> str | None:
    """Why the update cannot teach anything, even where groups have signal."""
    has_scaler = module.trainer.precision == "16-mixed"  # which finds its scale by overflowing
    if findings.logged["non_finite_steps"] and not has_scaler:
        return "The gradient is not finite. Look for a division by 0 in the loss, or try precision: 32-true."
    if findings.references.count(None) < len(findings.references) / 2:
        return "Most reference solutions fail their own tests. Check the columns and the timeout of PythonTests."
    if not any(findings.learning_rates):
        return "The learning rate is 0. Leave it unset, for the default."
    evidence = findings.evidence
    rounding = _NO_KL + module.loaded_policy().plan.honest_gap / 10
    if module.has_teacher and abs(findings.logged.get("teacher_kl", 1.0)) > rounding:
        return None
    if module.has_teacher and evidence.signal_share < diagnostics.LEAST_SIGNAL:
        return "The teacher predicts what the model does. Give a better teacher, or a teacher_hint."
    agreement = {name: value for name, value in findings.agreement.items() if evidence.weights.get(name)}
    if agreement and max(agreement.values()) < _LEAST_AGREEMENT:
        names = visible(" and ".join(agreement))
        return f"Asked again, {names} ranks the same completions differently, as noise would. Use a steadier judge."
    return None


def _verdict(findings: Findings, module: GRPOModule) -> tuple[bool, list[str]]:
    """Whether the job can learn, and the lines that say so."""
    fault = _fault(findings, module)
    if fault is not None:
        return False, ["Verdict: this job cannot learn.", fault]
    evidence = findings.evidence
    found = diagnostics.advice_for(evidence)
    change = "Nothing needs to change." if found is None else found.text
    if not diagnostics.can_learn(evidence):
        return False, ["Verdict: this job cannot learn.", change]
    if not diagnostics.lacks_signal(evidence):
        is_easy = found is not None and found.cause == "easy"
        return True, [f"Verdict: this job can learn{', but not much' if is_easy else ''}.", change]
    if evidence.signal_share < diagnostics.WEAK_SIGNAL:
        return True, ["Verdict: this job can learn, but slowly.", change]
    return True, [f"Verdict: this job can learn, but hardly from the reward {evidence.main_reward}.", change]


class _Screen(L.Callback):
    """Judges inside the fit, since a strategy may run that in other processes. Lightning hands tensors back."""

    def __init__(self, trial: Trial, overlaps: bool) -> None:
        self.trial = trial
        self.overlaps = overlaps

    def on_train_end(self, trainer: L.Trainer, pl_module: GRPOModule) -> None:  # type: ignore[override]
        findings = self.trial.findings
        if findings is None:
            return
        can_learn, verdict = _verdict(findings, pl_module)
        figures = _figure_lines(findings, pl_module, self.overlaps)
        parts = [_example_lines(findings, pl_module), _reward_lines(findings.evidence), figures, verdict]
        text = "\n\n".join("\n".join(lines) for lines in parts if lines) if trainer.is_global_zero else ""
        trainer.callback_metrics[_RESULT] = torch.tensor([can_learn, *text.encode()], dtype=torch.uint8)


@dataclass(frozen=True, repr=False)
class CheckResult:
    can_learn: bool
    text: str  # on the first rank

    def __repr__(self) -> str:
        return self.text


def check(module: GRPOModule, data: PromptDataModule, **arguments: Any) -> CheckResult:
    """Say whether a job can learn, and what a step costs.

    `arguments` are those of `make_trainer`. It keeps only a warm start, which `fit` reuses, and moves no weight.
    """
    run = make_trainer(**arguments)
    run.name_start(module)
    run.start_from(module, None)
    twin = module.twin()
    if not run.has_warm_start:  # which trains a model of its own
        twin.take_policy_from(module)
    twin.max_staleness = 0  # the first step of a lag draws several batches, and would not be a typical one
    # An engine outside this process may hold a live run's weights.
    if twin.rollout.separate_weights and not isinstance(twin.rollout, rollout.VLLMRollout):
        log.info("%s is left alone, so the times and the memory are the default engine's.", type(twin.rollout).__name__)
        twin.rollout = rollout.TransformersRollout()
    if run.has_warm_start:
        run.num_sanity_val_steps = 0
        run.warm_up(twin, data.twin(), None, None)
    trial = Trial()
    limits = {"max_epochs": 1} if run.max_steps == -1 and run.max_epochs is None else {}
    unchecked = {"num_sanity_val_steps": 0, "min_steps": None, "min_epochs": None}
    trainer = run.quiet(trial, _Screen(trial, module.max_staleness > 0), **limits, **unchecked)
    twin.moves_weights = False
    trainer.fit(twin, data.twin())
    if not run.has_warm_start and module.policy is None:
        module.take_policy_from(twin)
    require(_RESULT in trainer.callback_metrics, "The Trainer's settings allow no step. Raise max_steps.")
    can_learn, *text = trainer.callback_metrics[_RESULT].tolist()
    return CheckResult(bool(can_learn), bytes(text).decode())
