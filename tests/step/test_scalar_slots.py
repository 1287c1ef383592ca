"""A slot of shape `()` is one number for each weight, under every scope."""

import re

import numpy as np
import pytest

from keras_optim import Group
from keras_optim import SparseRows
from keras_optim import rules
from keras_optim._backends import BACKEND as ENGINE
from tests.gpu import simulation
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import path_of

SHAPES = [(6, 4)] * 3 + [(5,), (), (40, 8)]
SIZES = [0.5 + i for i in range(len(SHAPES))]


class SizedRule(rules.Rule):
    """Step `t` is `t` times the gradient, times the weight's own size."""

    scope = "entry"
    shown_slots = ("step_size", "is_odd")

    def __init__(self, options):
        super().__init__(options)
        self.lazy = options.lazy

    def slots(self, view):
        names = ("step_size", "is_odd", "count")
        return dict.fromkeys(names, rules.Slot("exact", ()))

    def update(self, weight, gradient, state, hyper, view):
        count = state["count"] + 1
        step = hyper.learning_rate * state["step_size"] * count * gradient
        return step, state | {"count": count}


@rules.register("sized", SizedRule)
class Sized(rules.Optimizer):
    lazy = rules.Option(rules.checks.flag, False)


def started(shapes=SHAPES, **options):
    run = Run(Sized(learning_rate=0.1, **options), normal(shapes, 0))
    for i, variable in enumerate(named(run, "step_size")):
        variable.assign(SIZES[i])
    named(run, "is_odd")[1].assign(1.0)
    return run


def named(run, slot):
    return [v for v in run.optimizer.variables if v.name.endswith(slot)]


def assert_sized(run):
    first, second = series = gradient_series(SHAPES, 2)
    truth = [-0.1 * s * (a + 2 * b) for s, a, b in zip(SIZES, first, second)]
    assert_close(run.steps(series).updates, truth)
    assert list(map(array, named(run, "step_size"))) == SIZES
    assert list(map(array, named(run, "count"))) == [2] * len(SHAPES)


@pytest.mark.parametrize("lazy", [False, True])
def test_in_stacks_and_slices(lazy, fast_path, monkeypatch):
    monkeypatch.setattr(ENGINE, "chunk_size", lambda device: 100)
    assert_sized(started(lazy=lazy, fast_path=fast_path))


def test_with_sparse_rows(fast_path):
    run = started([(4, 2), (3,)], lazy=True, fast_path=fast_path)
    rows = SparseRows([2, 0, 2], np.ones((3, 2))), SparseRows([1], [1.0])
    truth = [-0.15 * np.array([[1], [0], [2], [0]]) * [1, 1], [0, -0.45, 0]]
    assert_close(run.steps([rows] * 2).updates, truth)


@pytest.mark.backend("torch")
def test_in_triton_s_kernels(monkeypatch):
    simulation.start(monkeypatch)
    assert_sized(run := started(fast_path=True))
    assert "compiled by Triton" in path_of(run.optimizer)


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.backend("torch")
def test_in_inductor_s_kernels(monkeypatch):
    from keras_optim._backends.torch import sizes

    for name in ("LARGE_MODEL", "LARGE_SHAPE", "SMALLEST_WEIGHT"):
        monkeypatch.setattr(sizes, name, 100)
    assert_sized(run := started(fast_path=True))
    assert "compiled by Inductor" in path_of(run.optimizer)


def test_summary_has_a_column_for_each_shown_slot(capsys):
    started(SHAPES[:3], groups=[Group("w2", rule="sgd")]).optimizer.summary()
    lines = capsys.readouterr().out.splitlines()
    table = [re.split(r"\s*[│┃]\s*", x)[6:8] for x in lines if x[0] in "│┃"]
    assert table == [
        ["Step size", "Odd"],
        ["0.5", "no"],
        ["1.5", "yes"],
        ["", ""],
    ]
