"""The table of held-out scores, from which the logged values and every verdict come.

A prompt's completions resemble each other, so every interval here counts prompts.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist, fmean, stdev

from lightning_grpo.errors import visible
from lightning_grpo.records import Group

Interval = tuple[float, float]

STDERR = "_stderr"  # ends the name of a logged value's standard error
RISK = 0.05
Weights = Mapping[str, float]
_SAMPLE_CHARACTERS = 300


def t_quantile(degrees: float, risk: float = RISK) -> float:
    """Student's two-sided t, by Fisher's expansion around the normal quantile."""
    z = NormalDist().inv_cdf(1 - risk / 2)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / degrees**power for power, term in enumerate(terms, 1))


def _interval(values: Sequence[float], ends: Interval, added: Interval, risk: float) -> Interval | None:
    """Student's interval, with values added at both `ends` as Agresti and Coull do. None for a single value.

    `added` is their weight without ties, and with many: ties show that other values are rare, and may have been missed.
    """
    if len(values) < 2:
        return None
    tied = (max(Counter(values).values()) - 1) / (len(values) - 1)
    weights = [1.0] * len(values) + [max(added[0], added[1] * min(1, 3 * tied))] * 2
    padded = [*values, *ends]
    centre = fmean(padded, weights)
    degrees = sum(weights) - 1
    margin = t_quantile(degrees, risk) * math.sqrt(fmean([(x - centre) ** 2 for x in padded], weights) / degrees)
    return min(centre - margin, fmean(values)), max(centre + margin, fmean(values))


def _ends(lowest: float, highest: float) -> Interval:
    """Where all scores are equal, the others that are likely."""
    if lowest < highest:
        return lowest, highest
    return min(lowest, 0), abs(highest) or 1


@dataclass(frozen=True)
class Scores:
    """One model's, by one reward or metric."""

    by_prompt: Mapping[int, float]  # the mean of each prompt's completions
    lowest: float  # of any completion
    highest: float

    @property
    def mean(self) -> float:
        return fmean(self.by_prompt.values())

    @property
    def standard_error(self) -> float | None:
        count = len(self.by_prompt)
        return stdev(self.by_prompt.values()) / math.sqrt(count) if count > 1 else None

    @property
    def interval(self) -> Interval | None:
        found = _interval(list(self.by_prompt.values()), _ends(self.lowest, self.highest), (0.75, 2), RISK)
        is_share = self.lowest >= 0 and self.highest <= 1
        return (max(found[0], 0), min(found[1], 1)) if found and is_share else found


@dataclass(frozen=True)
class Gain:
    """A paired difference: each prompt is compared with itself, so its own difficulty cancels."""

    difference: float
    interval: Interval | None  # None for a single prompt
    won: int
    lost: int
    risk: float

    @classmethod
    def between(cls, before: Scores, after: Scores, tests: int = 1) -> "Gain | None":
        """None if the two share no prompt. The interval is wider where it is one of several `tests`."""
        moves = [mean - before.by_prompt[key] for key, mean in after.by_prompt.items() if key in before.by_prompt]
        if not moves:
            return None
        low, high = _ends(min(before.lowest, after.lowest), max(before.highest, after.highest))
        largest = max(*map(abs, moves), (high - low) * (moves.count(0) / len(moves)) ** 2)  # that another might make
        interval = _interval(moves, (-largest, largest), (0.2, 1), RISK / tests)
        return cls(fmean(moves), interval, sum(x > 0 for x in moves), sum(x < 0 for x in moves), RISK / tests)

    @property
    def is_sure(self) -> bool:
        """By chance alone, five prompts all change the same way more often than 1 time in 20."""
        return self.interval is not None and self.won + self.lost > 5 and self.interval[0] * self.interval[1] > 0

    @property
    def is_one_sided(self) -> bool:
        """The sign test, which needs fewer prompts to show a collapse."""
        changed = self.won + self.lost
        against = self.lost if self.difference > 0 else self.won
        return sum(math.comb(changed, count) for count in range(against + 1)) / 2**changed <= self.risk

    @property
    def verdict(self) -> str:
        return "beyond noise" if self.is_sure else "within noise"

    def __str__(self) -> str:
        interval = "" if self.interval is None else " (95% interval {:+.3g} to {:+.3g})".format(*self.interval)
        return f"{self.difference:+.3g}{interval}, which is {self.verdict}"


def _pass_at_k(group: Group, judges: Collection[str]) -> dict[str, float]:
    """The chance that k completions include one with a score of 1, from the first judge that applies to the row."""
    applies = (name for name in judges if name in group.failed or not all(map(math.isnan, group.scores[name])))
    judge = next(applies, None)
    failures = _failures(group, judge)
    scores = [math.nan] * len(group.completions) if judge is None else group.scores[judge]
    known = [0.0 if index in failures else score for index, score in enumerate(scores)]
    total = sum(not math.isnan(score) for score in known)
    wrong = total - sum(score >= 1 for score in known)
    counts = {len(scores), *(2**n for n in range(len(scores).bit_length()))} if total else ()
    return {f"pass@{k}": 1 - math.comb(wrong, min(k, total)) / math.comb(total, min(k, total)) for k in counts}


def _failures(group: Group, name: str | None) -> set[int]:
    unfinished = {index for index, completion in enumerate(group.completions) if completion.error or completion.overran}
    return unfinished.union(group.failed.get(name or "", ()))


@dataclass
class ScoreTable:
    """For each distinct prompt, each reward's and metric's scores and failures. It is plain data, for a checkpoint."""

    # By a function's name and a prompt's key: the sum of its scores, their number, and the failures.
    cells: dict[str, dict[int, list[float]]] = field(default_factory=dict)
    # By the same name: the lowest and the highest score, each with its completion.
    extremes: dict[str, list[tuple[float, str]]] = field(default_factory=dict)
    scored: dict[int, int] = field(default_factory=dict)  # by key: the completions with a reward or a failure
    sources: dict[int, str] = field(default_factory=dict)
    trained: list[int] = field(default_factory=list)  # the prompts that this model has trained on

    def add(self, key: int, group: Group, weights: Weights, judge: str | None = None) -> None:
        """`judge` is the reward that counts for pass@k, if the user has named one."""
        counted: set[int] = set()
        for name, scores in group.scores.items():
            failures = _failures(group, name)
            known = [index for index, score in enumerate(scores) if not math.isnan(score) and index not in failures]
            self._add(name, key, [(scores[index], group.completions[index].text) for index in known], len(failures))
            counted |= {*known, *failures} if name in weights else set()
        for name, chance in _pass_at_k(group, [judge] if judge else weights).items():
            self._add(name, key, [(chance, "")], 0)
        self.scored[key] = self.scored.get(key, 0) + len(counted)
        if group.prompt.row.source:
            self.sources[key] = group.prompt.row.source

    def _add(self, name: str, key: int, scores: list[tuple[float, str]], failures: int) -> None:
        cell = self.cells.setdefault(name, {}).setdefault(key, [0.0, 0, 0])
        cell[0] += math.fsum(score for score, _ in scores)
        cell[1] += len(scores)
        cell[2] += failures
        if seen := self.extremes.get(name, []) + [(score, text[:_SAMPLE_CHARACTERS]) for score, text in scores]:
            self.extremes[name] = [min(seen), max(seen)]

    @property
    def failures(self) -> int:
        return int(sum(max(column[key][2] for column in self.cells.values() if key in column) for key in self.scored))

    def columns(
        self, weights: Weights, beside: Collection["ScoreTable"] = (), with_trained: bool = False
    ) -> dict[str, Scores]:
        """By each function's name, and under "reward" their weighted sum.

        Tables that are compared must be alike in two things, so `beside` are the others. A failure counts as the
        worst score in any of them, or as 0. A prompt that any has trained on is left out.
        """
        tables = [self, *beside]
        left_out = set() if with_trained else {key for table in tables for key in table.trained}
        found = {}
        sums = {key: 0.0 for key, count in self.scored.items() if count and key not in left_out}
        ends = [0.0, 0.0]
        for name, cells in self.cells.items():
            weight = weights.get(name, 0.0)
            seen = [score for table in tables for score, _ in table.extremes.get(name, ())]
            worst = (max if weight < 0 else min)([0.0, *seen])
            has_failures = any(cell[2] for cell in cells.values())
            own = [score for score, _ in self.extremes.get(name, ())] + [worst] * has_failures
            means = {}
            for key, (total, count, failures) in cells.items():
                if count + failures and key not in left_out:
                    means[key] = (total + failures * worst) / (count + failures)
                    if key in sums:
                        sums[key] += weight * (total + failures * worst) / self.scored[key]
            if means:
                found[name] = Scores(means, min(own), max(own))
                low, high = sorted((weight * min(own), weight * max(own)))
                ends = [ends[0] + low, ends[1] + high]
        return ({"reward": Scores(sums, *ends)} if sums else {}) | found

    def logged(self, weights: Weights, with_trained: bool) -> dict[str, float]:
        """The means and their standard errors, over all prompts and for each source."""
        values = {}
        columns = self.columns(weights, with_trained=with_trained) or self.columns(weights, with_trained=True)
        for name, scores in columns.items():
            is_function = name != "reward" and not name.startswith("pass@")
            name = f"{'rewards' if name in weights else 'metrics'}/{name}" if is_function else name
            parts = {name: scores.by_prompt}
            for source in set(self.sources.values()):
                parts[f"{source}/{name}"] = {k: x for k, x in scores.by_prompt.items() if self.sources.get(k) == source}
            for label, part in parts.items():
                if part:
                    own = Scores(part, scores.lowest, scores.highest)
                    values[label] = own.mean
                    values |= {} if own.standard_error is None else {label + STDERR: own.standard_error}
        return values


def gains(before: ScoreTable, after: ScoreTable, weights: Weights, tests: int = 1) -> dict[str, Gain]:
    """Of the sum, and of each reward and metric with an allowance for their number."""
    old = before.columns(weights, [after])
    new = after.columns(weights, [before])
    names = [name for name in new if name in old]
    functions = max(1, sum(name != "reward" and not name.startswith("pass@") for name in names))
    found = {name: Gain.between(old[name], new[name], tests * (1 if name == "reward" else functions)) for name in names}
    return {name: gain for name, gain in found.items() if gain is not None}


def gaming(before: ScoreTable, after: ScoreTable, weights: Weights, quotes: bool = True) -> list[str]:
    """Lines on each reward or metric that got worse while the sum rose. With `quotes`, two completions show it."""
    found = gains(before, after, weights)
    if "reward" not in found or found.pop("reward").difference <= 0:
        return []
    lines = []
    for name, gain in found.items():
        sign = -1 if weights.get(name, 0.0) < 0 else 1
        if name.startswith("pass@") or sign * gain.difference >= 0 or not (gain.is_sure or gain.is_one_sided):
            continue
        old, new = (table.columns(weights, [before, after])[name].mean for table in (before, after))
        counts = f"It fell on {gain.lost} prompts, and rose on {gain.won}."
        lines.append(f"The reward may be gamed: it rose while {name} went from {old:.3g} to {new:.3g}. {counts}")
        for label, table, place in (("Before", before, sign > 0), ("After", after, sign < 0)):
            if quotes and name in table.extremes:
                score, text = table.extremes[name][place]
                lines.append(f"  {label}, with {score:.3g}: {text!r}")
    return list(map(visible, lines))


def verdict_lines(stages: Mapping[str, ScoreTable], weights: Weights, quotes: bool = True) -> list[str]:
    """What a run's stages come to, in order. What got worse comes first."""
    tables = list(stages.values())
    columns = {label: table.columns(weights, tables) for label, table in stages.items()}
    trained = len({key for table in tables for key in table.trained})
    notes = [f"Held-out prompts that were trained on, and are left out: {trained:,}."] if trained else []
    if len(stages) < 2 or not all("reward" in scores for scores in columns.values()):
        return notes
    lines = gaming(tables[-2], tables[-1], weights, quotes)
    means = [f"{own['reward'].mean:.3g} ({label.removeprefix('the ')})" for label, own in columns.items()]
    lines.append(f"Held-out reward: {', '.join(means)}.")
    for (earlier, before), (label, after) in zip(stages.items(), list(stages.items())[1:], strict=False):
        found = {name: gain for name, gain in gains(before, after, weights).items() if not name.startswith("pass@")}
        if "reward" in found:
            lines.append(f"From {earlier} to {label}: {found.pop('reward')}.")
        if len(found) > 1 and after is tables[-1]:
            lines += [visible(f"  {name}: {gain}.") for name, gain in found.items()]
    return lines + notes
