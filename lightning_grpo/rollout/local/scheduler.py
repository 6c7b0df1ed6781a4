"""Decides which sequences run, and on which pages. It knows no tensor, and goes by token counts, never by the clock."""

import math
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice, takewhile

from lightning_grpo.records import Prompt
from lightning_grpo.rollout.local.pages import NO_PAGE, PagePool, Prefix
from lightning_grpo.rollout.local.sampler import Sequence


@dataclass(frozen=True)
class Limits:
    page_size: int  # tokens
    reach: int  # tokens that a row may gain on the device before the scheduler's next call knows of them
    rows: int
    cache_tokens: int | None  # in each pool; None for no limit


@dataclass(frozen=True)
class Traits:
    """What the scheduler must know of a model."""

    windows: tuple[int | None, ...]  # one pool for each; None is attention over all tokens
    recurrent: bool = False  # it can go on only from a prefix whose state was saved
    keys_follow_length: bool = False  # as under longrope, so that different prompts share nothing


@dataclass(eq=False)
class Slot:
    """A running sequence."""

    sequence: Sequence
    index: int  # its row in the batch
    tables: list[list[int]]  # for each pool, the page of every `page_size` tokens
    position_offsets: list[int] = field(default_factory=list)  # for each axis, a token's position less its index


@dataclass(eq=False)
class Read:
    """Tokens for the model to read into the first slot's pages. The other slots have the same tokens."""

    slots: list[Slot]
    ids: list[int]
    start: int  # those before it are in the cache
    state: object = None  # a recurrent model's, at `start`
    save_at: tuple[int, Prefix] | None = None  # where that state is to be saved for later requests

    @property
    def prompt(self) -> Prompt:
        return self.slots[0].sequence.request.prompt


class Scheduler:
    """Call `admit` and `retire` until nothing more is admitted, then `reserve`, decode, and `retire` again."""

    def __init__(self, limits: Limits, traits: Traits) -> None:
        self.limits = limits
        self.traits = traits
        self.pools = [PagePool(window) for window in traits.windows]
        self.waiting: deque[Sequence] = deque()
        self.running: list[Slot] = []  # the oldest first
        self.longest = 0  # pages that one sequence may come to need
        self.pauses = 0
        self._root = Prefix()
        self._states: OrderedDict[Prefix, object] = OrderedDict()  # the oldest first
        self._chats = 0  # that later requests may go on from

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.limits.page_size)

    def submit(self, sequences: list[Sequence]) -> None:
        self.waiting += sequences
        for sequence in sequences:
            self._chats = max(self._chats, min(sequence.request.chats, self.limits.rows))
            self.longest = max(self.longest, self.pages_for(sequence.length + sequence.tokens_left))
        allowed = math.inf if self.limits.cache_tokens is None else self.limits.cache_tokens // self.limits.page_size
        for pool in self.pools:  # one sequence always fits, so a full pool can only pause the others
            pool.limit = max(pool.limit, self.longest, int(min(allowed, self._worst_case(pool))))

    def _worst_case(self, pool: PagePool) -> int:
        """Enough pages never to pause a row."""
        sequences = [*self.waiting, *(slot.sequence for slot in self.running)]
        prompts = {id(sequence.request): sequence.length - len(sequence.ids) for sequence in sequences}
        own = self.pages_for(max((s.request.max_new_tokens for s in sequences), default=0)) + 2
        if pool.window is not None:
            own = min(own, self.pages_for(pool.window + self.limits.reach) + 3)
        largest = sorted(map(self.pages_for, prompts.values()), reverse=True)[: self.limits.rows]
        rows = min(len(sequences), self.limits.rows)
        # A group that is admitted in parts may hold its prompt once for each.
        shared = sum(largest) if len(sequences) <= self.limits.rows else rows * max(largest)
        return max(shared + rows * own, self._chats * (self.longest + 1))

    # Admitting

    def admit(self) -> list[Read]:
        """Starts waiting sequences, in order, while there are rows and pages. The reads must run in this order."""
        reads = []
        while self.waiting and len(self.running) < self.limits.rows and (read := self._admit_next()) is not None:
            reads.append(read)
        return reads

    def _admit_next(self) -> Read | None:
        first = self.waiting[0]
        ids = first.request.ids + first.ids
        path = self._cached_path(first, ids)
        nearest = islice(self.waiting, self.limits.rows + 1)
        twins = sum(1 for _ in takewhile(lambda other: _have_same_tokens(first, other), nearest))
        free = self.limits.rows - len(self.running)
        members = min(twins, free, self._members_that_fit(first, path))
        # Each read is a pass over the weights. So a group waits until it can start together, or many rows are idle.
        if members <= 0 or free < min(twins, self.limits.rows // 4):
            return None
        tables = [[pool.share(page) for page in self._cached_pages(pool, path)] for pool in self.pools]
        taken = {slot.index for slot in self.running}
        free_rows = (index for index in count() if index not in taken)
        slots = [Slot(self.waiting.popleft(), next(free_rows), tables)]
        self._extend(slots[0], len(ids))
        for _ in range(members - 1):
            slots.append(Slot(self.waiting.popleft(), next(free_rows), self._forked(tables, len(ids))))
        self.running += slots
        read = Read(slots, ids, len(path) * self.limits.page_size, self._states.get(path[-1]) if path else None)
        if not self.traits.recurrent:
            self._publish(slots[0], ids)
        elif self._chats or members < twins:
            tokens, prefix = self._publish(slots[0], ids[:-2])
            if tokens > read.start and self._can_start_at(first, tokens):
                read.save_at = tokens, prefix
        return read

    def _members_that_fit(self, sequence: Sequence, path: list[Prefix]) -> int:
        """Of those with these tokens. Every row keeps a page in hand, or the next token would pause one again."""
        full = sequence.length // self.limits.page_size
        each = self.pages_for(sequence.length + min(sequence.tokens_left, self.limits.reach + 1)) - full
        fit = self.limits.rows
        for pool in self.pools:
            idle = sum(page != NO_PAGE and not pool.readers[page] for page in self._cached_pages(pool, path))
            spare = pool.available - idle - (full - len(path)) - len(self.running)
            fit = min(fit, spare // (each + 1))
        return fit if self.running else max(1, fit)

    def _extend(self, slot: Slot, tokens: int) -> None:
        for pool, table in zip(self.pools, slot.tables, strict=True):
            table += [pool.take(self._chats > 0) for _ in range(self.pages_for(tokens) - len(table))]

    def _forked(self, tables: list[list[int]], tokens: int) -> list[list[int]]:
        """Shares the full pages. The last may have room left, so each row gets a page for its own copy of that."""
        full = tokens // self.limits.page_size
        return [
            [*map(pool.share, table[:full]), *(pool.take(self._chats > 0) for _ in table[full:])]
            for pool, table in zip(self.pools, tables, strict=True)
        ]

    # Prefixes

    def _page_keys(self, sequence: Sequence, ids: list[int]) -> Iterator[Hashable]:
        """One for each full page. The first also stands for whatever else the keys depend on."""
        prompt = sequence.request.prompt
        size = self.limits.page_size
        context: Hashable = None
        if prompt.images is not None:
            context = prompt
        elif self.traits.keys_follow_length:
            context = tuple(prompt.ids)
        for end in range(size, len(ids) + 1, size):
            tokens = tuple(ids[end - size : end])
            yield (context, tokens) if end == size else tokens

    def prefixes(self, sequence: Sequence, ids: list[int]) -> Iterator[tuple[slice, Prefix]]:
        """For each full page of these tokens: their places, and the prefix that ends with them."""
        node = self._root
        for index, key in enumerate(self._page_keys(sequence, ids)):
            node = node.children.setdefault(key, Prefix())
            yield slice(index * self.limits.page_size, (index + 1) * self.limits.page_size), node

    def _can_start_at(self, sequence: Sequence, start: int) -> bool:
        """A prompt with images is read in one pass."""
        return sequence.request.prompt.images is None or start >= len(sequence.request.prompt.ids)

    def _cached_path(self, sequence: Sequence, ids: list[int]) -> list[Prefix]:
        """To the longest prefix that the model can go on from. The last token is always read, for its logits."""
        path: list[Prefix] = []
        node = self._root
        usable = 0
        last_missing = dict.fromkeys(self.pools, -1)
        for index, key in enumerate(self._page_keys(sequence, ids[: -2 if self.traits.recurrent else -1])):
            if key not in node.children:
                break
            node = node.children[key]
            path.append(node)
            last_missing |= {pool: index for pool in self.pools if pool not in node.pages}
            tokens = len(path) * self.limits.page_size
            has_keys = all(last_missing[pool] < self.first_page_seen(pool, tokens) for pool in self.pools)
            has_state = not self.traits.recurrent or node in self._states
            if has_keys and has_state and self._can_start_at(sequence, tokens):
                usable = len(path)
        return path[:usable]

    def _cached_pages(self, pool: PagePool, path: list[Prefix]) -> list[int]:
        first = self.first_page_seen(pool, len(path) * self.limits.page_size)
        return [NO_PAGE] * first + [prefix.pages[pool] for prefix in path[first:]]

    def first_page_seen(self, pool: PagePool, token: int) -> int:
        """By the token at this index, through the pool's window."""
        return 0 if pool.window is None else max(0, token - pool.window + 1) // self.limits.page_size

    def _publish(self, slot: Slot, ids: list[int]) -> tuple[int, Prefix]:
        """Offers the full pages of these tokens to later requests. Returns their count and their prefix."""
        path = [prefix for _, prefix in self.prefixes(slot.sequence, ids)]
        for pool, table in zip(self.pools, slot.tables, strict=True):
            for page, prefix in zip(table, path, strict=False):
                pool.publish(page, prefix)
        return len(path) * self.limits.page_size, path[-1] if path else self._root

    def save_state(self, prefix: Prefix, state: object) -> None:
        """A chat needs its last state, and its siblings may still need the one before."""
        self._states[prefix] = state
        while len(self._states) > 2 * self._chats + 1:
            self._states.popitem(last=False)

    # Decoding

    def reserve(self) -> None:
        """Gives each row the pages for its next tokens. Where they run out, the youngest rows pause."""
        for slot in self.running:
            self._release_behind_window(slot)
        served = 0
        while served < len(self.running):
            slot = self.running[served]
            # A row that ends before the others goes on writing one place past its last token.
            tokens = slot.sequence.length + min(slot.sequence.tokens_left, self.limits.reach)
            tables = zip(self.pools, slot.tables, strict=True)
            if all(self.pages_for(tokens) - len(table) <= pool.available for pool, table in tables):
                self._extend(slot, tokens)
                served += 1
            else:
                paused = self.running.pop()
                self._release(paused, publish=True)
                self.waiting.appendleft(paused.sequence)
                self.pauses += 1

    def _release_behind_window(self, slot: Slot) -> None:
        """A later turn goes on from the start of the newest page, so the window counts from there."""
        newest = (slot.sequence.length - 1) // self.limits.page_size * self.limits.page_size
        for pool, table in zip(self.pools, slot.tables, strict=True):
            index = self.first_page_seen(pool, newest) - 1
            while index >= 0 and table[index] != NO_PAGE:
                pool.release(table[index])
                table[index] = NO_PAGE
                index -= 1

    def retire(self) -> list[Sequence]:
        """Frees the rows and the pages of the sequences that have ended, and returns those."""
        ended = [slot for slot in self.running if slot.sequence.done]
        for slot in ended:
            self._release(slot, publish=self._chats > 0)
        self.running = [slot for slot in self.running if not slot.sequence.done]
        return [slot.sequence for slot in ended]

    def _release(self, slot: Slot, publish: bool) -> None:
        if publish and not self.traits.recurrent:  # the last token has no keys yet
            self._publish(slot, (slot.sequence.request.ids + slot.sequence.ids)[:-1])
        for pool, table in zip(self.pools, slot.tables, strict=True):
            for page in reversed(table):  # so that the end of a prefix is overwritten before its start
                pool.release(page)

    def compact(self, rows: int) -> list[tuple[int, int]]:
        """Moves every running sequence into the first so many rows. Returns each move's old and new row."""
        free = sorted(set(range(rows)) - {slot.index for slot in self.running}, reverse=True)
        moves = []
        for slot in self.running:
            if slot.index >= rows:
                moves.append((slot.index, free[-1]))
                slot.index = free.pop()
        return moves


def _have_same_tokens(one: Sequence, other: Sequence) -> bool:
    a = one.request
    b = other.request
    same_prompt = a.prompt is b.prompt or (a.prompt.images is b.prompt.images is None and a.prompt.ids == b.prompt.ids)
    return one.ids == other.ids and (a is b or (same_prompt and a.prefix == b.prefix))
