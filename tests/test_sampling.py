"""Sharing cases out between backends leaves no hole."""

import itertools
import pathlib

import pytest

from tests import sampling
from tests.cases import CASES
from tests.cases import EXPORTED
from tests.sampling import cover
from tests.sampling import share

CONTRACT = pathlib.Path(__file__).parent / "contract" / "test_contract.py"
SIZES = [(5,), (2, 2), (3, 17), (2, 4, 3), (1, 6), (3, 3), (2, 2, 2)]


def taken(sizes, shift, every=1):
    rows = list(itertools.product(*map(range, sizes)))
    return set(itertools.compress(rows, cover(rows, shift, every)))


@pytest.mark.parametrize("sizes", SIZES)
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


@pytest.mark.parametrize("sizes", SIZES)
def test_every_combination_runs_on_one_of_the_two(sizes):
    rows = list(itertools.product(*map(range, sizes)))
    first, second = (
        set(itertools.compress(rows, share(rows, shift))) for shift in (0, 1)
    )
    assert first | second == set(rows)
    assert first >= taken(sizes, 0) and second >= taken(sizes, 1)
    assert first & second == taken(sizes, 0) & taken(sizes, 1)
    assert abs(len(first) - len(second)) <= 1


@pytest.fixture
def contract(request):
    """Every case of the contract suite, collected anew and left whole."""
    module = pytest.Module.from_parent(request.session, path=CONTRACT)
    return list(module.collect())


def test_no_case_of_the_contract_suite_is_left_out_twice(contract):
    first, second = (
        set(sampling.left_out(contract, backend))
        for backend in sampling.SHARING
    )
    assert first and second and not first & second


@pytest.mark.all_cases
@pytest.mark.parametrize(
    ("test", "axis", "values"),
    [
        (
            "test_exact_resume_and_skips_that_leave_no_trace",
            "dtype",
            lambda name: ["float32", "bfloat16"],
        ),
        (
            "test_fast_path_and_plain_rule_equal_the_reference",
            "variant",
            lambda name: range(len(CASES[name].variants)),
        ),
    ],
    ids=["resume", "fast path"],
)
def test_it_runs_for_every_optimizer_on_every_backend(
    test, axis, values, contract
):
    cases = [item for item in contract if item.originalname == test]
    found = {
        (x.callspec.params["name"], x.callspec.params[axis]) for x in cases
    }
    assert found == {(name, x) for name in EXPORTED for x in values(name)}
    for backend in sampling.SHARING:
        assert not sampling.left_out(cases, backend)
    marks = {mark.name for item in cases for mark in item.iter_markers()}
    assert not marks & {"backend", "cpu", "skip", "skipif", "slow", "xfail"}
