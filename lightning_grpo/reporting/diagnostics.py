"""Plain warnings, once each, for a run that cannot learn or that waits without need."""

import math
import warnings
from collections import deque
from collections.abc import Callable

from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.log import log
from lightning_grpo.records import Group

WINDOW = 3  # steps in a row before a warning
_NOTICEABLE = 0.05  # seconds
_OF_A_STEP = ("wait_rollout", "wait_reward", "sync", "reference", "teacher", "update")


class Diagnostics:
    def __init__(self) -> None:
        self._recent: deque[dict[str, float]] = deque(maxlen=WINDOW)
        self._varied: set[str] = set()
        self._said: set[str] = set()
        self._steps = 0
        self._peak_entropy = 0.0

    def note(self, groups: list[Group], ranks: Ranks) -> None:
        """Notes which rewards have varied within a group. All ranks must call it."""
        own = set()
        for group in groups:
            for name, scores in group.scores.items():
                if len({score for score in scores if not math.isnan(score)}) > 1:
                    own.add(name)
        self._varied.update(*ranks.gather(own))

    def observe(self, values: dict[str, float], rewards: list[str]) -> None:
        """`rewards` are those that groups are compared by."""
        if "reward" in values:  # an agent or an environment may leave the scoring to the others
            rewards = [name for name in rewards if name not in ("agent", "environment") or f"rewards/{name}" in values]
        self._recent.append(values)
        self._steps += 1
        self._peak_entropy = max(self._peak_entropy, values.get("entropy", 0.0))
        if self._steps < WINDOW:
            return

        def always(name: str, holds: Callable[[float], bool]) -> bool:
            return all(name in step and holds(step[name]) for step in self._recent)

        collapsed = always("entropy", lambda entropy: entropy < max(0.01, 0.1 * self._peak_entropy))
        flat = always("frac_reward_zero_std", lambda share: share > 0.75) and "teacher_kl" not in values
        findings = {
            f"The reward {name} never varies within a group, so it teaches nothing. Read some completions with "
            "CompletionLogger, and check that it can score them differently.": name not in self._varied
            for name in rewards
        } | {
            "Most groups have no signal: all their completions get the same reward. The prompts may be too easy or too "
            "hard. Raise num_generations or the temperature, or set dynamic_sampling_rounds.": flat,
            "Most completions are truncated at max_new_tokens. Raise it, or read some to see why the model does not "
            "stop: it may reason at length, or lack a stop token.": always("truncated", lambda share: share > 0.5),
            "Entropy has collapsed: the model hardly explores any more. Unless the task is solved, lower the learning "
            "rate, or set entropy_coef or beta.": collapsed,
        }
        for message, found in findings.items():
            if found and message not in self._said:
                self._said.add(message)
                warnings.warn(message, stacklevel=1)

    def advise(self, max_staleness: int, concurrent: bool) -> None:
        """Each stage beside the update needs one step of lag. Past that, the slowest stage sets the pace."""
        enough = 1 + concurrent
        if self._steps < WINDOW or max_staleness >= enough or "overlap" in self._said:
            return
        seconds = {name: sum(step.get(f"time/{name}", 0.0) for step in self._recent) / WINDOW for name in _OF_A_STEP}
        stages = {"the rewards": seconds["wait_reward"]}
        if concurrent and not max_staleness:
            stages["generation"] = seconds["wait_rollout"]
        if (waited := sum(stages.values())) > max(sum(seconds.values()) / 3, _NOTICEABLE):
            self._said.add("overlap")
            share = waited / sum(seconds.values())
            most = max(stages, key=stages.__getitem__)
            advice = "The trainer waits %.0f%% of a step, mostly for %s. Set max_staleness=%d to update meanwhile."
            log.warning(advice, 100 * share, most, enough)
