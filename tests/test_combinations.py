import itertools

import pytest
from combinations import covering


@pytest.mark.parametrize("sizes", [(4, 4), (11, 2, 2), (3, 3, 3), (1, 5)])
def test_the_few_combinations_hold_every_value(sizes):
    cases = [list(enumerate(case)) for case in itertools.product(*map(range, sizes))]
    chosen = [cases[index] for index in covering(cases)]
    assert len(chosen) == max(sizes)
    assert len(set().union(*chosen)) == sum(sizes)
