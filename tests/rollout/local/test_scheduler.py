"""The scheduler, under a model made of Python: a "key" is the tokens that lead to it, and is checked when read."""

import random

import pytest
from decoding import request
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_grpo.rollout.local.sampler import Sequence
from lightning_grpo.rollout.local.scheduler import Limits, Scheduler, Traits


def next_token(context, number):
    return (hash(tuple(context)) + int(number * 1000)) % 11


def alone(asked, seed):
    """What a completion is with no cache at all. The token 0 ends it."""
    numbers, ids = random.Random(seed), []
    while len(ids) < asked.max_new_tokens and ids[-1:] != [0]:
        ids.append(next_token(asked.ids + ids, numbers.random()))
    return ids


class Engine:
    def __init__(self, limits, traits):
        self.scheduler = Scheduler(limits, traits)
        self.size = limits.page_size
        self.memory = {}
        self.most_pages = 0

    def places(self, slot, index):
        return [(pool, table[index // self.size], index % self.size) for pool, table in enumerate(slot.tables)]

    def write(self, slot, ids, index):
        self.memory |= dict.fromkeys(self.places(slot, index), ids[: index + 1])
        for pool, window in enumerate(self.scheduler.traits.windows):
            for seen in range(max(0, index + 1 - window) if window else 0, index + 1):
                assert self.memory[self.places(slot, seen)[pool]] == ids[: seen + 1]

    def draw(self, sequence):
        sequence.ids.append(next_token(sequence.request.ids + sequence.ids, sequence.next_number()))
        sequence.stopped = sequence.ids[-1] == 0

    def read(self, read):
        if self.scheduler.traits.recurrent:
            assert (read.state or []) == read.ids[: read.start]
        for index in range(read.start, len(read.ids)):
            self.write(read.slots[0], read.ids, index)
        if read.save_at is not None:
            self.scheduler.save_state(read.save_at[1], read.ids[: read.save_at[0]])
        for slot in read.slots[1:]:
            for index in range(len(read.ids) // self.size * self.size, len(read.ids)):
                self.memory |= dict.fromkeys(self.places(slot, index), read.ids[: index + 1])

    def advance(self):
        scheduler = self.scheduler
        while reads := scheduler.admit():
            for read in reads:
                self.read(read)
            for slot in (slot for read in reads for slot in read.slots):
                self.draw(slot.sequence)
            scheduler.retire()
        scheduler.reserve()
        self.most_pages = max(self.most_pages, self.assert_no_page_is_lost())
        for _ in range(scheduler.limits.reach):
            for slot in scheduler.running:
                ids = slot.sequence.request.ids + slot.sequence.ids
                self.write(slot, ids, len(ids) - 1)  # as on a device, even where the row has ended
                if not slot.sequence.done:
                    self.draw(slot.sequence)
        scheduler.retire()

    def assert_no_page_is_lost(self):
        """Returns the pages in use, in the first pool."""
        counts = []
        for index, pool in enumerate(self.scheduler.pools):
            held = [page for slot in self.scheduler.running for page in slot.tables[index] if page]
            assert pool.readers[1:] == [held.count(page) for page in range(1, pool.size + 1)]
            assert pool.available == pool.limit - len(set(held)) >= 0
            counts.append(len(set(held)))
        rows = [slot.index for slot in self.scheduler.running]
        assert len(set(rows)) == len(rows) <= self.scheduler.limits.rows
        return counts[0]

    def run(self, requests):
        groups = [Sequence.group(asked) for asked in requests]
        self.scheduler.submit([sequence for group in groups for sequence in group])
        while self.scheduler.busy:
            self.advance()
        assert self.assert_no_page_is_lost() == 0
        return [[sequence.ids for sequence in group] for group in groups]


def tokens(count, seed=0):
    return random.Random(seed).choices(range(1, 11), k=count)


REQUEST = st.tuples(st.integers(1, 30), st.integers(0, 2), st.integers(1, 5), st.integers(1, 25))
LIMITS = st.builds(Limits, st.sampled_from([1, 4]), st.sampled_from([1, 3, 16]), st.integers(1, 9), st.integers(1, 150))
TRAITS = st.builds(Traits, st.sampled_from([(None,), (5,), (None, 3), (9, 2)]), st.booleans())


@settings(max_examples=200)
@given(st.lists(REQUEST, min_size=1, max_size=6), st.integers(1, 3), LIMITS, TRAITS)
def test_a_small_pool_gives_the_tokens_of_an_ample_one_and_loses_no_page(shapes, turns, limits, traits):
    small = Engine(limits, traits)
    ample = Engine(Limits(limits.page_size, limits.reach, limits.rows, None), traits)
    chats = 4 * (turns > 1)
    asked = [request(tokens(length, seed), range(count), new, chats=chats) for length, seed, count, new in shapes]
    for _ in range(turns):
        expected = [[alone(one, seed) for seed in one.seeds] for one in asked]
        assert small.run(asked) == ample.run(asked) == expected
        asked = [
            request(one.prompt, one.seeds, one.max_new_tokens, [*one.prefix, *some[0], 7], chats)
            for one, some in zip(asked, expected, strict=True)
        ]


@pytest.fixture
def endless(monkeypatch):
    monkeypatch.setitem(globals(), "next_token", lambda context, number: 1 + int(number * 9))


def test_a_full_pool_pauses_the_youngest_row(endless):
    engine = Engine(Limits(4, 1, 8, 120), Traits((None,)))
    (group,) = engine.run([request(tokens(8), range(8), new=40)])
    assert engine.scheduler.pauses > 0
    assert engine.most_pages <= 120 // 4
    assert [len(ids) for ids in group] == [40] * 8


def test_a_window_frees_what_lies_behind_it(endless):
    engine = Engine(Limits(4, 1, 8, None), Traits((8,)))
    engine.run([request(tokens(3), range(2), new=200)])
    assert engine.scheduler.pools[0].size <= 2 * (8 // 4 + 2)


def test_pages_follow_the_tokens_that_are_alive_and_not_the_limit_on_new_ones():
    engine = Engine(Limits(4, 1, 64, None), Traits((None,)))
    groups = engine.run([request(tokens(16, seed), range(8 * seed, 8 * seed + 8), new=10**6) for seed in range(8)])
    lengths = [len(ids) for group in groups for ids in group]
    alive = max(step * sum(length >= step for length in lengths) for step in range(max(lengths)))
    assert engine.scheduler.pools[0].size <= (8 * 16 + alive) // 4 + 64


def test_a_group_waits_for_rows_so_that_one_read_starts_it_whole():
    scheduler = Scheduler(Limits(page_size=4, reach=1, rows=16, cache_tokens=None), Traits(windows=(None,)))
    scheduler.submit([one for first in range(5) for one in Sequence.group(request([first, 9], seeds=range(4)))])
    assert len(scheduler.admit()) == 4
    started = []
    for slot in scheduler.running[:4]:
        slot.sequence.stopped = True
        scheduler.retire()
        started.append([len(read.slots) for read in scheduler.admit()])
    assert started == [[], [], [], [4]]
