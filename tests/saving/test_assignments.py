"""Bias correction fits the moments, however they were assigned."""

import copy
import pickle

import keras
import numpy as np
import pytest

import keras_optim
from keras_optim._step import assignments
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import python_branches

SHAPES = [(3, 4), (5,)]
SERIES = gradient_series(SHAPES, 8)


def both(name, **options):
    start = normal(SHAPES, 0)
    ours = getattr(keras_optim, name)(0.1, **options)
    return Run(getattr(keras.optimizers, name)(0.1), start), Run(ours, start)


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {}),
        ("Adam", {"use_global_beta_pow": False}),
        ("Adamax", {}),
        ("Lamb", {}),
        ("Nadam", {}),
    ],
)
def test_keras_s_moments_assigned_by_name_resume(name, options, order):
    theirs, ours = both(name, **options)
    with python_branches():
        theirs.steps(SERIES[:5])
    values = {v.name: v for v in theirs.variables + theirs.optimizer.variables}
    for variable in order(ours.variables + ours.optimizer.variables):
        if variable.name in values:
            variable.assign(array(values[variable.name]))
    theirs.start = ours.start = theirs.weights
    with python_branches():
        theirs.steps(SERIES[5:])
    assert_close(ours.steps(SERIES[5:]).updates, theirs.updates)


@pytest.mark.parametrize("moments", [0.0, 1.0])
@pytest.mark.parametrize("is_compiled_before", [False, True])
def test_an_assigned_count_sets_the_powers(moments, is_compiled_before):
    run = Run(keras_optim.Adam(0.1), [np.zeros(1)])
    if is_compiled_before:
        run.compiled_step([[0.0]])
    run.optimizer.iterations.assign(keras.ops.array(1000))
    named = {v.name: v for v in run.optimizer.variables}
    named["w0_momentum"].assign([moments])
    named["w0_velocity"].assign([moments])
    m, v = 0.9 * moments + 0.1, 0.999 * moments + 0.001
    truth = -0.1 * m / np.sqrt(v / (1 - 0.999**1001))
    assert run.compiled_step([[1.0]]).weights[0] == pytest.approx(truth, 1e-4)


def test_as_in_keras_step_0_starts_bias_correction_anew():
    runs = both("Adam")
    for run in runs:
        run.steps(SERIES[:5]).optimizer.iterations.assign(0)
        run.steps(SERIES[5:])
    assert_close(runs[1].updates, runs[0].updates)


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_steps_do_not_wait_for_a_look_at_the_state(name, monkeypatch):
    run, reads = both(name)[1].step(SERIES[0]), []
    monkeypatch.setattr(assignments, "to_numpy", lambda x: reads.append(x) or 0)
    run.step(SERIES[1]).compiled_step(SERIES[2])
    assert not reads


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_of_a_variable_is_not_tied_to_the_optimizer(clone):
    run = both("Adam")[1].step(SERIES[0])
    before, twin = run.snapshot(), clone(run.optimizer.iterations)
    twin.assign(0)
    assert (array(twin), run.snapshot()) == (0, before)
