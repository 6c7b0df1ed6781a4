"""The default engine's stream: a request joins the batch that is already decoding."""

import torch

from lightning_grpo.records import Request
from lightning_grpo.rollout.local.sequence import Sequence
from lightning_grpo.rollout.local.shared import Batch
from lightning_grpo.rollout.stream import Arrival, Stream


class PagedStream(Stream):
    def __init__(self, batch: Batch) -> None:
        self.ticks = batch.granularity.ticks
        self._batch = batch
        self._indices: dict[Sequence, int] = {}  # of each unfinished sequence's seed

    def submit(self, requests: list[Request]) -> None:
        groups = [Sequence.group(request) for request in requests]
        self._indices |= {sequence: index for group in groups for index, sequence in enumerate(group)}
        if sequences := [sequence for group in groups for sequence in group]:
            self._batch.submit(sequences)

    @property
    def busy(self) -> bool:
        return self._batch.busy

    def advance(self) -> list[Arrival]:
        with torch.no_grad(), self._batch.network.precision():
            ended = self._batch.advance()
        return [Arrival(one.request, self._indices.pop(one), one.completion()) for one in ended]
