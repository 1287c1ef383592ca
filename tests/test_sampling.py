import itertools

import pytest

from tests.sampling import cover


def taken(sizes, shift, every=1):
    rows = list(itertools.product(*map(range, sizes)))
    return set(itertools.compress(rows, cover(rows, shift, every)))


@pytest.mark.parametrize("sizes", [(5,), (2, 2), (3, 17), (2, 4, 3), (1, 6)])
def test_each_backend_has_every_value_of_every_axis(sizes):
    for shift in (0, 1):
        rows = taken(sizes, shift)
        assert tuple(len(set(column)) for column in zip(*rows)) == sizes
        assert len(rows) == max(sizes)


def test_the_backends_take_other_cases_and_never_none():
    assert not taken((7, 2), 0) & taken((7, 2), 1)
    assert taken((7,), 0, 3) == {(0,), (3,), (6,)}
    assert taken((7,), 1, 3) == {(2,), (5,)}
    assert taken((1,), 1, 3) and taken((2,), 1, 3)
