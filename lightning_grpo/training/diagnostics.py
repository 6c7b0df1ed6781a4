"""Plain warnings, once each, for a run that cannot learn."""

import math
import warnings
from collections import deque
from collections.abc import Callable

from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.records import Group

WINDOW = 3  # steps in a row before a warning


class Diagnostics:
    def __init__(self) -> None:
        self._recent: deque[dict[str, float]] = deque(maxlen=WINDOW)
        self._varied: set[str] = set()
        self._said: set[str] = set()
        self._steps = 0
        self._peak_entropy = 0.0

    def note(self, groups: list[Group], ranks: Ranks) -> None:
        """All ranks must call it."""
        own = {n for g in groups for n, scores in g.scores.items() if len({v for v in scores if not math.isnan(v)}) > 1}
        self._varied.update(*ranks.gather(own))

    def observe(self, values: dict[str, float], rewards: list[str]) -> None:
        self._recent.append(values)
        self._steps += 1
        self._peak_entropy = max(self._peak_entropy, values.get("entropy", 0.0))
        if self._steps < WINDOW:
            return

        def always(name: str, holds: Callable[[float], bool]) -> bool:
            return all(name in step and holds(step[name]) for step in self._recent)

        collapsed = always("entropy", lambda entropy: entropy < max(0.01, 0.1 * self._peak_entropy))
        flat = always("frac_reward_zero_std", lambda share: share > 0.75)
        findings = {
            f"The reward {name} never varies within a group, so it teaches nothing. Read some completions with "
            "CompletionLogger, and check that it can score them differently.": name not in self._varied
            for name in rewards
        } | {
            "Most groups have no signal: all their completions get the same reward. The prompts may be too easy or too "
            "hard. Raise num_generations or the temperature, or set dynamic_sampling_rounds.": flat,
            "Most completions are truncated at max_new_tokens. Raise it, or check that the prompts use the model's "
            "chat template (chat=True) and that it can stop.": always("truncated", lambda share: share > 0.5),
            "Entropy has collapsed: the model hardly explores any more. Unless the task is solved, lower the learning "
            "rate, or set epsilon_high, entropy_coef or beta.": collapsed,
        }
        for message, found in findings.items():
            if found and message not in self._said:
                self._said.add(message)
                warnings.warn(message, stacklevel=1)
