"""Who holds which page of the cache. These are numbers only: `cache.py` has the tensors."""

import heapq
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

NO_PAGE = 0  # in a table, for tokens behind a window. Idle rows write to this page, and nothing reads it


@dataclass(eq=False)
class Prefix:
    """A node in the tree of all prefixes, which is one page longer than its parent."""

    children: dict[Hashable, "Prefix"] = field(default_factory=dict)  # by the tokens of their last page
    pages: dict["PagePool", int] = field(default_factory=dict)  # that last page, in the pools that still have it
    experts: Any = None  # with `replay_routing`, those of that page's tokens, on the host


class PagePool:
    """The pages of the layers that have one window. A page has the same number in each of those layers."""

    def __init__(self, window: int | None) -> None:
        self.window = window
        self.limit = 0  # pages that it may have
        self.readers = [0]  # for each page that it has, how many rows hold it
        self._free: list[int] = []  # a heap: the lowest goes first, so that pages in use stay together
        self._prefixes: dict[int, Prefix] = {}  # of the pages that a later request can find
        self._idle: OrderedDict[int, None] = OrderedDict()  # those of them that no row holds, the oldest first

    @property
    def size(self) -> int:
        return len(self.readers) - 1

    @property
    def available(self) -> int:
        return self.limit - self.size + len(self._free) + len(self._idle)

    def take(self, keep_idle: bool) -> int:
        """A page for one row. With `keep_idle`, the pool grows to its limit before it overwrites an idle page."""
        if self._free:
            page = heapq.heappop(self._free)
        elif self._idle and (not keep_idle or self.size >= self.limit):
            page, _ = self._idle.popitem(last=False)
            del self._prefixes.pop(page).pages[self]
        else:
            page = len(self.readers)
            self.readers.append(0)
        self.readers[page] = 1
        return page

    def share(self, page: int) -> int:
        if page != NO_PAGE:
            self.readers[page] += 1
            self._idle.pop(page, None)
        return page

    def release(self, page: int) -> None:
        if page == NO_PAGE:
            return
        self.readers[page] -= 1
        if self.readers[page] == 0 and page in self._prefixes:
            self._idle[page] = None
        elif self.readers[page] == 0:
            heapq.heappush(self._free, page)

    def publish(self, page: int, prefix: Prefix) -> None:
        """Lets later requests find a full page by the tokens that lead to it."""
        if page != NO_PAGE and self not in prefix.pages:
            prefix.pages[self] = page
            self._prefixes[page] = prefix
