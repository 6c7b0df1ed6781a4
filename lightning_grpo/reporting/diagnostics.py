"""From the evidence of some groups to the likeliest cause of trouble, for `check` and for a run's own warnings."""

import math
from collections import deque
from dataclasses import dataclass
from functools import reduce
from operator import add, lt
from statistics import fmean, stdev

from lightning_grpo.errors import visible, warn
from lightning_grpo.log import log
from lightning_grpo.reporting.evidence import Evidence, share

LEAST_SIGNAL = 1 / 8  # of the groups; with less, a job counts as one that cannot learn
WEAK_SIGNAL = 1 / 4
_MOST = 3 / 4
_NEARLY_ALL = 0.9
_OVERLOOKED = 0.1  # of the finished completions
_FEWEST_OVERLOOKED = 3
WINDOW = 3  # the latest steps, on which a warning rests
_NOTICEABLE = 0.05  # seconds
_FULL_BATCH_LAG = 3
_OF_A_STEP = ("wait_rollout", "wait_reward", "sync", "reference", "teacher", "update")


@dataclass(frozen=True)
class Advice:
    cause: str  # a name for it, by which a run knows what it has said
    text: str  # the cause and the change, in sentences


def can_learn(evidence: Evidence) -> bool:
    return evidence.has_teacher or evidence.signal_share >= LEAST_SIGNAL


def lacks_signal(evidence: Evidence) -> bool:
    """Whether few groups have signal, or few have it from the reward that stands for the task."""
    if evidence.has_teacher or not evidence.weights:
        return False
    reward = evidence.main_reward
    if reward is None or evidence.signal_share < WEAK_SIGNAL:
        return True
    judges_answers = any(reward in group.has_reference for group in evidence.groups)
    return judges_answers and evidence.varying_share(reward) < WEAK_SIGNAL


def is_mostly_truncated(evidence: Evidence) -> bool:
    return evidence.truncated_share > 1 / 2


def _chat_template(evidence: Evidence) -> Advice | None:
    if share([group.lacks_template for group in evidence.groups]) <= 1 / 2:
        return None
    return Advice(
        "chat",
        "This is a chat model, and it gets its prompts without its chat template, so it continues the text and does "
        "not answer it. Remove `chat: false` from the data's settings.",
    )


def _token_limit(evidence: Evidence, change: str) -> Advice | None:
    if not is_mostly_truncated(evidence):
        return None
    cut_off = f"{evidence.truncated_share:.0%} of the completions are cut off at {evidence.max_new_tokens} tokens"
    if (reward := evidence.length_reward) is not None:
        return Advice("length", f"{cut_off}, and the reward {reward} pays for length. Cap that reward, or drop it.")
    return Advice("tokens", f"There may be too few tokens: {cut_off}. {change}")


def _too_easy(evidence: Evidence, reward: str, least: float) -> Advice | None:
    scores = evidence.scores(reward)
    top = max(scores, default=0.0)
    solved = share([score == top for score in scores])
    if top < 1 or solved < least:
        return None
    return Advice(
        "easy",
        f"The task is too easy: the reward {reward} gives full marks to {solved:.0%} of the completions, so little is "
        "left to learn. Use harder prompts, or a stricter reward.",
    )


def _other_format(evidence: Evidence, reward: str) -> Advice | None:
    """For a model that reaches the reference answers, and gets nothing for them."""
    lowest = min(evidence.scores(reward), default=0.0)
    finished = [attempt for attempt in evidence.attempts if not attempt.truncated]
    right = [attempt for attempt in finished if reward in attempt.on_reference]
    overlooked = [attempt for attempt in right if attempt.scores.get(reward, lowest) <= lowest]
    if len(overlooked) < max(_FEWEST_OVERLOOKED, _OVERLOOKED * len(finished), _MOST * len(right)):
        return None
    change = "Ask for its format in the prompt, or have it read what the model writes. Mind the column's type."
    return Advice(
        "format",
        f"The reward {reward} reads another format than the model writes: {len(overlooked)} of "
        f"{len(evidence.attempts)} completions end on the reference answer and get no credit, such as "
        f"{visible(repr(overlooked[0].ending))}. {change}",
    )


def _too_hard(evidence: Evidence, reward: str) -> Advice:
    if share([group.is_uniform for group in evidence.groups]) >= _MOST:
        return Advice("uniform", "The completions of a prompt are all the same. Raise sampling.temperature.")
    if len({scores[0] for group in evidence.groups if len(set(scores := group.scores(reward))) == 1}) > 1:
        return Advice(
            "mixed",
            f"The reward {reward} differs between prompts but hardly within one: some are too easy, and others too "
            "hard. Set dynamic_sampling_rounds, or raise sampling.num_generations.",
        )
    if any(reward in group.has_reference for group in evidence.groups):
        finding = f"the model does not reach the reference answers, so the reward {reward} stays flat"
    else:
        finding = f"hardly a completion earns anything from the reward {reward}, which may also misread them"
    change = "Teach it with worked examples first (warm_start), or use easier prompts, partial credit or a teacher."
    return Advice("hard", f"The task is too hard: {finding}. {change}")


def _why_no_signal(evidence: Evidence) -> Advice | None:
    reward = evidence.main_reward
    if reward is None:
        return Advice("weights", "Every reward has the weight 0. Set reward_weights.")
    if share([group.is_masked for group in evidence.groups]) >= _MOST:
        return _token_limit(evidence, "mask_truncated_completions leaves them out. Raise sampling.max_new_tokens.")
    if not evidence.scores(reward):
        return Advice("unscored", f"The reward {reward} gives no score at all. Have it return 0 for a wrong answer.")
    return (
        _too_easy(evidence, reward, least=_MOST)
        or _other_format(evidence, reward)
        or _chat_template(evidence)
        or _token_limit(evidence, "Raise sampling.max_new_tokens, or have the model reason less.")
        or _too_hard(evidence, reward)
    )


def advice_for(evidence: Evidence) -> Advice | None:
    """The one change that would help most. None if nothing stands out."""
    if lacks_signal(evidence):
        return _why_no_signal(evidence)
    reward = evidence.main_reward
    return (
        _chat_template(evidence)
        or _token_limit(evidence, "Raise sampling.max_new_tokens, unless the model is meant to learn to be brief.")
        or (None if reward is None else _too_easy(evidence, reward, least=_NEARLY_ALL))
    )


def signs_of(evidence: Evidence, varied: set[str]) -> list[str]:
    """What is amiss in these groups, whatever its cause. `varied` are the rewards that have varied in earlier ones."""
    flat = [name for name in evidence.rewards if name not in varied and not evidence.varying_share(name)]
    signs = [f"The reward {name} never varies within a group, so it teaches nothing." for name in flat]
    if lacks_signal(evidence) and evidence.signal_share < WEAK_SIGNAL:
        signs.append("Most groups have no signal.")
    if is_mostly_truncated(evidence):
        signs.append("Most completions are truncated.")
    return signs


class Diagnostics:
    """Only the first rank needs one."""

    def __init__(self) -> None:
        self._recent: deque[dict[str, float]] = deque(maxlen=WINDOW)
        self._recent_evidence: deque[Evidence] = deque(maxlen=WINDOW)
        self._evidence: Evidence | None = None  # of the step under way
        self._varied: set[str] = set()
        self._said: set[str] = set()
        self._first: tuple[Evidence, list[dict[str, float]]] | None = None  # of the first steps
        self._steps = 0
        self._peak_entropy = 0.0

    def note(self, evidence: Evidence) -> None:
        """Takes one batch of the step under way."""
        self._evidence = evidence if self._evidence is None else self._evidence + evidence
        self._varied.update(name for name in evidence.rewards if evidence.varying_share(name))

    def observe(self, values: dict[str, float], max_staleness: int = 0, concurrent: bool = False) -> None:
        """Ends a step, whose metrics these are."""
        if self._evidence is not None:
            self._recent_evidence.append(self._evidence)
        self._evidence = None
        self._recent.append(values)
        self._steps += 1
        self._peak_entropy = max(self._peak_entropy, values.get("entropy", 0.0))
        if self._steps >= WINDOW:
            evidence = reduce(add, self._recent_evidence)
            self._first = self._first or (evidence, list(self._recent))
            self._warn_of_gaming(evidence)
            # Gives the signs that are new, with the advice that `check` would give.
            if signs := list(filter(self._is_new, signs_of(evidence, self._varied))):
                found = advice_for(evidence)
                warn(" ".join([*signs, found.text] if found and self._is_new(found.cause) else signs))
            floor = max(0.01, 0.1 * self._peak_entropy)
            if all(step.get("entropy", floor) < floor for step in self._recent) and self._is_new("entropy"):
                warn(
                    "Entropy has collapsed: the model hardly explores any more. Unless the task is solved, lower the "
                    "learning rate, or set entropy_coef or beta."
                )
            self._advise_lag(max_staleness, concurrent)

    def _warn_of_gaming(self, evidence: Evidence) -> None:
        """While the sum rises, one reward collapses, or the completions grow."""
        assert self._first is not None
        first, first_steps = self._first

        def ends(name: str) -> tuple[float, float]:
            before, now = (fmean(step.get(name, 0.0) for step in steps) for steps in (first_steps, self._recent))
            return before, now

        if not lt(*ends("reward")):
            return
        signs = {}
        for name in evidence.rewards:
            before, now = ends(f"rewards/{name}")
            means = [fmean(scores) for group in first.groups if (scores := group.scores(name))]
            is_sure = len(means) > 1 and before - now > 3 * stdev(means) / math.sqrt(len(means))
            if evidence.weights[name] > 0 and before > 0 and now < before / 4 and is_sure:
                signs[f"fall of {name}"] = f"{name} has fallen from {before:.3g} to {now:.3g}"
        length, cut_off = ends("completion_length"), ends("truncated")
        if length[1] > 2 * length[0] or cut_off[1] > cut_off[0] + 1 / 3:
            growth = "completions have grown from {:.0f} to {:.0f} tokens, and those cut off from {:.0%} to {:.0%}"
            signs["tokens"] = growth.format(*length, *cut_off)  # so no later advice asks for more of them
        for cause in filter(self._is_new, signs):
            warn(f"The reward may be gamed: it rises, while {signs[cause]}. Read some completions.")

    def _is_new(self, cause: str) -> bool:
        is_new = cause not in self._said
        self._said.add(cause)
        return is_new

    def _advise_lag(self, max_staleness: int, concurrent: bool) -> None:
        """Says where a longer lag would save over a third of a step. Each stage beside the update needs one step."""

        def seconds(phase: str) -> float:
            return sum(step.get(f"time/{phase}", 0.0) for step in self._recent) / WINDOW

        step = sum(map(seconds, _OF_A_STEP))
        worthwhile = max(step / 3, _NOTICEABLE)
        waits = {"the rewards": seconds("wait_reward")}
        if concurrent and not max_staleness:
            waits["generation"] = seconds("wait_rollout")
        if sum(waits.values()) > worthwhile and max_staleness < 1 + concurrent and self._is_new("overlap"):
            message = "The trainer waits %.0f%% of a step, mostly for %s. Set max_staleness=%d to update meanwhile."
            log.warning(message, 100 * sum(waits.values()) / step, max(waits, key=waits.__getitem__), 1 + concurrent)
        if seconds("tail") > worthwhile and max_staleness < _FULL_BATCH_LAG and self._is_new("tail"):
            log.warning(
                f"{seconds('tail') / step:.0%} of a step goes to a rollout's few longest completions. Set "
                f"max_staleness={_FULL_BATCH_LAG} to fill the free rows with later steps' prompts."
            )
