"""From the evidence of some groups to the likeliest cause of trouble, and the change that would help most.

`lightning-grpo check` and a run's own warnings both come from here.
"""

from dataclasses import dataclass

from lightning_grpo.errors import visible
from lightning_grpo.reporting.evidence import Evidence, share
from lightning_grpo.reporting.references import Probe

LEAST_SIGNAL = 1 / 8  # of the groups; with less, a job counts as one that cannot learn
WEAK_SIGNAL = 1 / 4
_MOST = 3 / 4
_NEARLY_ALL = 0.9
_OVERLOOKED = 0.1  # of the finished completions
_FEWEST_OVERLOOKED = 3


@dataclass(frozen=True)
class Advice:
    cause: str  # a name for it, by which a run knows what it has said
    text: str  # the cause and the change, in sentences


@dataclass(frozen=True)
class Trials:
    """What `check` tries on top of the job's own groups. A run tries nothing: it must not call a reward out of turn."""

    probe: Probe | None = None  # of the main reward
    longer: Evidence | None = None  # some of the prompts again, with a higher max_new_tokens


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


def _token_limit(evidence: Evidence, finding: str) -> Advice:
    cut_off = f"{evidence.truncated_share:.0%} of the completions are cut off at {evidence.max_new_tokens} tokens"
    return Advice("tokens", f"There are too few tokens: {cut_off}. {finding}")


def _full_marks(evidence: Evidence, reward: str, probe: Probe | None) -> float:
    """The share of the completions that have the best score there is. Without a probe, that is taken to be 1."""
    scores = evidence.scores(reward)
    top = max(scores, default=0.0)
    best_possible = probe.best if probe is not None and probe.read_forms else 1.0
    return share([score == top for score in scores]) if top >= best_possible else 0.0


def _too_easy(evidence: Evidence, reward: str, probe: Probe | None, least: float) -> Advice | None:
    solved = _full_marks(evidence, reward, probe)
    if solved < least:
        return None
    if probe is not None and probe.nonsense >= max(evidence.scores(reward)):
        return Advice(
            "lenient",
            f"The task is too easy as the reward {reward} judges it: it gives full marks to {solved:.0%} of the "
            "completions, and to nonsense too. Make the reward stricter.",
        )
    return Advice(
        "easy",
        f"The task is too easy: the reward {reward} gives full marks to {solved:.0%} of the completions, so little is "
        "left to learn. Use harder prompts, or a stricter reward.",
    )


def _other_format(evidence: Evidence, reward: str, probe: Probe | None) -> Advice | None:
    """For a model that reaches the reference answers, and gets nothing for them."""
    lowest = min(evidence.scores(reward), default=0.0)
    finished = [attempt for attempt in evidence.attempts if not attempt.truncated]
    right = [attempt for attempt in finished if reward in attempt.on_reference]
    overlooked = [attempt for attempt in right if attempt.scores.get(reward, lowest) <= lowest]
    if len(overlooked) < max(_FEWEST_OVERLOOKED, _OVERLOOKED * len(finished), _MOST * len(right)):
        return None
    if probe is not None and probe.read_forms:
        form = probe.read_forms[0]
        wanted = "the answer alone, with no other word" if form == "X" else f"an answer X in the form {form!r}"
        change = f"It reads {wanted}. Ask for that in the prompt, or have the reward read what the model writes."
    else:
        change = "Have the reward read what the model writes, or ask for its format in the prompt."
    return Advice(
        "format",
        f"The reward {reward} reads another format than the model writes: {len(overlooked)} of "
        f"{len(evidence.attempts)} completions end on the reference answer and get no credit, such as "
        f"{visible(repr(overlooked[0].ending))}. {change}",
    )


def _unreadable(reward: str, probe: Probe | None) -> Advice | None:
    if probe is None or not probe.by_form or probe.read_forms:
        return None
    return Advice(
        "unreadable",
        f"The reward {reward} cannot read the rows' own reference answers: they earn no more than nonsense, alone or "
        "in any usual format. Call it on a completion that you know to be right, and mind the column's type. If that "
        "earns full marks, it is the model that does not write such completions.",
    )


def _too_few_tokens(evidence: Evidence, reward: str, longer: Evidence | None) -> Advice | None:
    if not is_mostly_truncated(evidence):
        return None
    if longer is None:
        return _token_limit(evidence, "Raise sampling.max_new_tokens, or have the model reason less.")
    limit = longer.max_new_tokens
    is_better = share([score > min(evidence.scores(reward), default=0.0) for score in longer.scores(reward)])
    if (longer.signal_share >= WEAK_SIGNAL and longer.varying_share(reward) >= WEAK_SIGNAL) or is_better >= _MOST:
        found = f"With {limit} tokens, {longer.signal_share:.0%} of the groups have signal."
        return _token_limit(evidence, f"{found} Raise sampling.max_new_tokens to {limit}.")
    if longer.truncated_share > _NEARLY_ALL:  # else enough have finished to show that they are wrong
        found = f"With {limit} tokens, {longer.truncated_share:.0%} still are."
        change = "Raise sampling.max_new_tokens further, turn thinking off, or give the model a stop string."
        return _token_limit(evidence, f"{found} {change}")
    return None


def _too_hard(evidence: Evidence, reward: str, trials: Trials) -> Advice:
    if share([group.is_uniform for group in (trials.longer or evidence).groups]) >= _MOST:
        return Advice("uniform", "The completions of a prompt are all the same. Raise sampling.temperature.")
    if len({scores[0] for group in evidence.groups if len(set(scores := group.scores(reward))) == 1}) > 1:
        return Advice(
            "mixed",
            f"The reward {reward} differs between prompts but hardly within one: some are too easy, and others too "
            "hard. Set dynamic_sampling_rounds, or raise sampling.num_generations.",
        )
    if trials.probe is not None and trials.probe.read_forms:
        finding = f"the reward {reward} reads the reference answers, but the model does not reach them"
    elif any(reward in group.has_reference for group in evidence.groups):
        finding = f"the model does not reach the reference answers, so the reward {reward} stays flat"
    else:
        finding = f"hardly a completion earns anything from the reward {reward}, which may also misread them"
    if trials.longer is not None:
        finding += f", even with {trials.longer.max_new_tokens} tokens"
    change = "Teach it with worked examples first (warm_start), or use easier prompts, partial credit or a teacher."
    return Advice("hard", f"The task is too hard: {finding}. {change}")


def _why_no_signal(evidence: Evidence, trials: Trials) -> Advice:
    reward = evidence.main_reward
    if reward is None:
        return Advice("weights", "Every reward has the weight 0. Set reward_weights.")
    if share([group.is_masked for group in evidence.groups]) >= _MOST:
        masked = "mask_truncated_completions leaves them out. Raise sampling.max_new_tokens."
        return _token_limit(evidence, f"The setting {masked}")
    found = (
        _too_easy(evidence, reward, trials.probe, least=_MOST)
        or _other_format(evidence, reward, trials.probe)
        or _chat_template(evidence)
        or (_other_format(trials.longer, reward, trials.probe) if trials.longer is not None else None)
        or _too_few_tokens(evidence, reward, trials.longer)
        or _unreadable(reward, trials.probe)
    )
    if found is None and not evidence.scores(reward):
        return Advice("unscored", f"The reward {reward} gives no score at all. Have it return 0 for a wrong answer.")
    return found or _too_hard(evidence, reward, trials)


def advice_for(evidence: Evidence, trials: Trials) -> Advice | None:
    """The one change that would help most. None if nothing stands out."""
    if lacks_signal(evidence):
        return _why_no_signal(evidence, trials)
    found = _chat_template(evidence)
    if found is None and is_mostly_truncated(evidence):
        cut_off = f"{evidence.truncated_share:.0%} of the completions are cut off"
        change = "Raise sampling.max_new_tokens, unless the model is meant to learn to be brief."
        found = Advice("tokens", f"{cut_off} at {evidence.max_new_tokens} tokens. {change}")
    if found is None and evidence.main_reward is not None:
        found = _too_easy(evidence, evidence.main_reward, trials.probe, least=_NEARLY_ALL)
    return found
