"""Sequences together: as a tree, in which what several begin with is computed once, or in few padded batches."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TypeVar

MIN_SHARED = 16  # tokens; fewer are computed again faster than they are kept apart
T = TypeVar("T")


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """Tokens that stand together in the pack. They attend to their ancestors', and causally to their own."""

    start: int  # in the pack
    length: int
    ancestors: tuple["Node", ...] = field(default=(), repr=False)  # from the root

    @property
    def prefix(self) -> int:
        """The tokens before it in its sequences, which is the position of its first."""
        return sum(node.length for node in self.ancestors)


def common_length(a: Sequence[object], b: Sequence[object]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def cuts(prompts: Sequence[list[int]]) -> list[list[tuple[int, int]]]:
    """For each prompt, its parts: where each ends, and the index of the first prompt that has it.

    Only neighbours share, so sorted prompts share the most.
    """
    parts: list[list[tuple[int, int]]] = [[] for _ in prompts]
    waiting = [(0, list(range(len(prompts))))]
    while waiting:
        start, alike = waiting.pop()
        for _, members in groupby(alike, key=lambda i: prompts[i][start : start + MIN_SHARED]):
            first, *others = members
            end = min((common_length(prompts[first], prompts[i]) for i in others), default=len(prompts[first]))
            for i in (first, *others):
                parts[i].append((end, first))
            waiting.append((end, [i for i in (first, *others) if len(prompts[i]) > end]))
    return parts


@dataclass
class PrefixTree:
    """The pack holds, group by group, what no earlier prompt has brought of its prompt, and then its completions."""

    nodes: list[Node]  # in the order of the pack
    prompts: list[tuple[Node, ...]]  # each group's, from the root
    completions: list[list[Node]]

    @classmethod
    def of(cls, groups: Sequence[tuple[list[int], Sequence[int]]], share: bool) -> "PrefixTree":
        """From each group's prompt and the lengths of its completions. Without `share`, prompts stay apart."""
        prompts = [prompt for prompt, _ in groups]
        tree = cls([], [], [])
        parts = cuts(prompts) if share else [[(len(prompt), i)] for i, prompt in enumerate(prompts)]
        for index, (_, lengths) in enumerate(groups):
            path: tuple[Node, ...] = ()
            for depth, (end, owner) in enumerate(parts[index]):
                begin = parts[index][depth - 1][0] if depth else 0
                path += (tree._add(end - begin, path) if owner == index else tree.prompts[owner][depth],)
            tree.prompts.append(path)
            tree.completions.append([tree._add(length, path) for length in lengths])
        return tree

    @property
    def tokens(self) -> int:
        return self.nodes[-1].start + self.nodes[-1].length if self.nodes else 0

    def _add(self, length: int, ancestors: tuple[Node, ...]) -> Node:
        self.nodes.append(Node(self.tokens, length, ancestors))
        return self.nodes[-1]

    def joined(self) -> list[Node]:
        """The same tokens in the fewest nodes: an only child, such as a lone completion, continues its parent."""
        children = Counter(node.ancestors[-1] for node in self.nodes if node.ancestors)
        lengths: dict[Node, int] = {}
        for node in self.nodes:
            if node.ancestors and children[node.ancestors[-1]] == 1:
                lengths[next(reversed(lengths))] += node.length
            else:
                lengths[node] = node.length
        new: dict[Node, Node] = {}
        for node, length in lengths.items():
            new[node] = Node(node.start, length, tuple(new[old] for old in node.ancestors if old in new))
        return list(new.values())


def of_like_lengths(items: list[T], length: Callable[[T], int], price: int) -> list[list[T]]:
    """Cuts a list, whose longest items come first, wherever that saves more than `price` tokens of padding."""
    saved = [(len(items) - index) * (length(items[0]) - length(item)) for index, item in enumerate(items)]
    if max(saved) <= price:
        return [items]
    cut = saved.index(max(saved))
    return of_like_lengths(items[:cut], length, price) + of_like_lengths(items[cut:], length, price)
