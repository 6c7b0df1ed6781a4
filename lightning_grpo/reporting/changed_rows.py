"""Finds the held-out rows whose reward has moved most since a run's first validation."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import TypedDict

from lightning_grpo.distributed.ranks import Ranks
from lightning_grpo.errors import visible
from lightning_grpo.records import Row
from lightning_grpo.reporting.entries import COMPLETIONS_ON_PAGE, Entry, Example, example_of, thumbnails
from lightning_grpo.reporting.intervals import prompt_key

ROWS_EACH_WAY = 3
_KEPT_CHARACTERS = 2_000_000  # of the first validation, which every checkpoint carries
_FEWEST_CHARACTERS = 200  # for one row
_OF_THE_COMPLETION = ("stage", "step", "reward", "truncated", "error")
_OF_THE_ROW = ("row", "prompt", "expected")  # alike in both validations, so they are not kept


class FirstSeen(TypedDict):
    """A row in the first validation."""

    mean: float | None
    entries: list[Entry]


def most_changed(moves: dict[int, float], count: int) -> tuple[list[int], list[int]]:
    """The keys that rose most and those that fell most, the largest move first."""
    by_size = sorted(moves, key=lambda key: -abs(moves[key]))
    rose = [key for key in by_size if moves[key] > 0]
    fell = [key for key in by_size if moves[key] < 0]
    return rose[:count], fell[:count]


def _mean_reward(entries: list[Entry]) -> float | None:
    rewards = [entry["reward"] for entry in entries if entry["reward"] is not None]
    return fmean(rewards) if rewards else None


def _within(entries: list[Entry], characters: int) -> list[Entry]:
    """As many of a row's completions as fit. If not even one does, it loses its middle."""
    longest = max(len(entry["completion"]) for entry in entries)
    count = min(max(characters // (longest + _FEWEST_CHARACTERS), 1), COMPLETIONS_ON_PAGE)
    kept = []
    for entry in entries[:count]:
        short: Entry = {name: entry[name] for name in _OF_THE_COMPLETION if name in entry}
        short["completion"] = visible(entry["completion"], characters)
        if "turns" in entry and longest <= characters:
            short["turns"] = entry["turns"]
        kept.append(short)
    return kept


@dataclass
class ChangedRows:
    first: dict[int, FirstSeen] = field(default_factory=dict)  # of all ranks, by each prompt's key
    _own: dict[int, tuple[Row, list[Entry]]] = field(default_factory=dict)  # this rank's, in the validation under way

    def begin(self) -> None:
        self._own = {}

    def add(self, row: Row, entries: list[Entry]) -> None:
        self._own[prompt_key(row)] = (row, entries)

    def choose(self, step: int, ranks: Ranks) -> tuple[list[Example], list[Example]]:
        """Ends a validation. Returns the chosen rows as they were at first, and as they are. All ranks must call it."""
        own_means = {key: _mean_reward(entries) for key, (_, entries) in self._own.items()}
        means = {key: mean for some in ranks.gather(own_means) for key, mean in some.items()}
        if step == 0 or not means.keys() & self.first.keys():
            self._keep_as_first(means, ranks)
        chosen = self._chosen_keys(means)
        own = {key: example_of(entries, thumbnails(row)) for key, (row, entries) in self._own.items() if key in chosen}
        self._own = {}
        examples = {key: example for some in ranks.gather(own) for key, example in some.items()}
        early = []
        late = []
        for key in chosen:
            example = examples[key]
            of_the_row = {name: example["entries"][0][name] for name in _OF_THE_ROW}
            first_entries = [entry | of_the_row for entry in self.first[key]["entries"]]
            early.append(example_of(first_entries, example["images"]))
            has_moved = self.first[key]["mean"] != means[key]
            late.append(example | {"means": [self.first[key]["mean"], means[key]] if has_moved else None})
        return early, late

    def _keep_as_first(self, means: dict[int, float | None], ranks: Ranks) -> None:
        characters = max(_KEPT_CHARACTERS // max(len(means), 1), _FEWEST_CHARACTERS)
        own = {key: _within(entries, characters) for key, (_, entries) in self._own.items()}
        self.first = {}
        for some in ranks.gather(own):
            self.first |= {key: FirstSeen(mean=means[key], entries=entries) for key, entries in some.items()}

    def _chosen_keys(self, means: dict[int, float | None]) -> list[int]:
        """The largest gains and losses. Where few rows have moved, the first of the others fill up."""
        known = [key for key in means if key in self.first]
        moves = {}
        for key in known:
            before = self.first[key]["mean"]
            after = means[key]
            if before is not None and after is not None:
                moves[key] = after - before
        rose, fell = most_changed(moves, ROWS_EACH_WAY)
        moved = sorted([*rose, *fell], key=lambda key: -abs(moves[key]))
        others = [key for key in known if key not in moved]
        return moved + others[: max(ROWS_EACH_WAY - len(moved), 0)]
