"""A pytest plugin. A test marked `crossed` runs each value of its `parametrize` lists, but not each combination."""

from collections import Counter, defaultdict
from itertools import combinations


def pytest_addoption(parser):
    meaning = "for tests marked crossed: a few that hold every value, another such few, or all"
    parser.addoption("--combinations", choices=["few", "others", "all"], default="few", help=meaning)


def pytest_configure(config):
    config.addinivalue_line("markers", "crossed: too costly to run in every combination; see --combinations")


def covering(cases):
    """The indices of a few of these cases, in which every value appears, and pairs of values seldom repeat."""
    missing, pairs, chosen = set().union(*cases), Counter(), []

    def gain(index):
        return len(missing.intersection(cases[index])), -sum(pairs[pair] for pair in combinations(cases[index], 2))

    while missing:
        chosen.append(best := max(range(len(cases)), key=gain))
        missing.difference_update(cases[best])
        pairs.update(combinations(cases[best], 2))
    return chosen


def few_of(items):
    cases = [[(name, repr(value)) for name, value in item.callspec.params.items()] for item in items]
    return [items[index] for index in covering(cases)]


def pytest_collection_modifyitems(config, items):
    wanted, tests, dropped = config.getoption("combinations"), defaultdict(list), []
    for item in items:
        if item.get_closest_marker("crossed") and wanted != "all":
            tests[item.parent, item.originalname].append(item)
    for cases in tests.values():
        kept = few_of(cases)
        if wanted == "others":
            kept = few_of(sorted(cases, key=kept.__contains__))
        dropped += [item for item in cases if item not in kept]
    config.hook.pytest_deselected(items=dropped)
    items[:] = [item for item in items if item not in dropped]
