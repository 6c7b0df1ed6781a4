"""Which rows a curriculum draws. It costs one byte a row, and depends on nothing but the seed and past groups."""

import zlib
from typing import Any

import numpy as np
import torch

from lightning_grpo.records import RowId

Indices = np.ndarray | range

PERIODS = (1, 3, 6, 12)  # a row is drawn once in so many sweeps, by how many of its latest groups were flat


def row_order(seed: int, data_pass: int, count: int, shuffle: bool) -> Indices:
    """The indices of the rows, in the order of one pass over the data."""
    if not shuffle:
        return range(count)
    # RandomState, unlike Generator, promises the same stream in every release of NumPy.
    return np.random.RandomState([seed % 2**32, data_pass]).permutation(count)


class CurriculumSampler:
    """Goes through the rows in a feed's order, and skips those whose latest groups had no signal until they are due."""

    def __init__(self, count: int, shuffle: bool) -> None:
        self.shuffle = shuffle
        self.flat_runs = np.zeros(count, np.uint8)  # for each row, its latest groups that had no signal
        self.skipped = 0  # rows skipped since the count was last logged
        self._cursor: RowId | None = None  # the sweep, and the place in it
        self._chosen: dict[RowId, int] = {}  # for the latest row ids, which a resume may read again
        self._order: Indices = range(0)
        self._order_key: tuple[int, int] | None = None  # the seed and the sweep that `_order` is for

    def choose(self, row_id: RowId, seed: int) -> int:
        """The index of the row to draw at this position of the feed."""
        sweep, place = self._cursor or row_id
        count = len(self.flat_runs)
        while row_id not in self._chosen:
            if self._order_key != (seed, sweep):
                self._order = row_order(seed, sweep, count, self.shuffle)
                self._order_key = (seed, sweep)
            index = int(self._order[place])
            phase = zlib.crc32(f"{seed} {index}".encode())  # so that the rows do not all come back in one sweep
            if (sweep + phase) % PERIODS[self.flat_runs[index]] == 0:
                self._chosen[row_id] = index
            else:
                self.skipped += 1
            sweep, place = (sweep, place + 1) if place + 1 < count else (sweep + 1, 0)
            self._cursor = (sweep, place)
        return self._chosen[row_id]

    def observe(self, index: int, has_signal: bool) -> None:
        self.flat_runs[index] = 0 if has_signal else min(self.flat_runs[index] + 1, len(PERIODS) - 1)

    def forget_all_but(self, latest: int) -> None:
        """Keeps only so many of the latest choices."""
        first_kept = max(0, len(self._chosen) - latest)
        self._chosen = dict(list(self._chosen.items())[first_kept:])

    def state_dict(self) -> dict[str, Any]:
        return {"flat_runs": torch.tensor(self.flat_runs), "cursor": self._cursor, "chosen": dict(self._chosen)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.flat_runs = state["flat_runs"].cpu().numpy().copy()
        self.skipped = 0
        self._cursor = state["cursor"]
        self._chosen = dict(state["chosen"])
