"""`LossScaleOptimizer`, beside Keras's."""

import keras
import numpy as np
import pytest

from keras_optim import SGD
from keras_optim import Adam
from keras_optim import LossScaleOptimizer
from keras_optim import RowwiseAdagrad
from keras_optim import SparseRows
from tests.helpers import BACKEND
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import gradient_series
from tests.helpers import normal

SHAPES = [(4, 3), (3,)]


def scale_of(run):
    return float(array(run.optimizer.dynamic_scale))


def skipped(run):
    return int(array(run.optimizer.inner_optimizer.skipped_steps))


def step(run, grads):
    """On JAX, Keras's wrapper has only its stateless form."""
    if BACKEND != "jax":
        return run.step(grads)
    state, weights = (
        [v.value for v in x] for x in (run.optimizer.variables, run.variables)
    )
    new = run.optimizer.stateless_apply(
        state, list(map(run.tensor, grads)), weights
    )
    for variable, value in zip(
        run.variables + run.optimizer.variables, sum(new, [])
    ):
        variable.assign(value)


@pytest.mark.parametrize("inner", [Adam, keras.optimizers.Adam])
def test_equals_keras_s(inner):
    options = {"learning_rate": 0.1, "epsilon": 1.0, "global_clipnorm": 2.0}
    ours, theirs = (
        Run(wrapper(cls(**options), 8.0, 3), normal(SHAPES, 0))
        for wrapper, cls in (
            (LossScaleOptimizer, inner),
            (keras.optimizers.LossScaleOptimizer, keras.optimizers.Adam),
        )
    )
    for t, grads in enumerate(gradient_series(SHAPES, 12)):
        factor = np.inf if t in (1, 2, 9) else scale_of(theirs)
        for run in (ours, theirs):
            step(run, [g * factor for g in grads])
        assert scale_of(ours) == scale_of(theirs)
    assert_close(ours.updates, theirs.updates)
    assert inner is not Adam or skipped(ours) == 3


@pytest.mark.parametrize("step", [Run.step, Run.compiled_step])
def test_a_veto_is_counted_and_leaves_the_scale_alone(step):
    run = Run(
        LossScaleOptimizer(SGD(1, skip_nonfinite=False), 4.0, 1), [np.zeros(1)]
    )
    step(run, [[4.0]], skip=True)
    assert (scale_of(run), skipped(run), run.updates[0]) == (4, 1, 0)
    step(run, [[np.nan]])
    assert (scale_of(run), skipped(run), run.updates[0]) == (2, 2, 0)
    step(run, [[6.0]])
    assert (scale_of(run), skipped(run), run.updates[0]) == (4, 2, -3)


def test_sparse_rows_pass_and_the_inner_optimizer_alone_does_not_unscale():
    run = Run(
        LossScaleOptimizer(RowwiseAdagrad(1, epsilon=1), 4.0),
        [np.zeros((3, 1))],
    )
    run.step([SparseRows([2, 2], [[4.0], [8.0]])])
    run.optimizer.inner_optimizer.apply([run.tensor([[3.0], [0], [0]])])
    assert run.updates[0].ravel() == pytest.approx([-0.75, 0, -0.75])


@pytest.mark.filterwarnings("ignore:SGD has skipped its last")
def test_the_scale_recovers_from_any_number_of_bad_steps():
    run = Run(LossScaleOptimizer(SGD(1), 1.0, 1), [np.zeros(1)])
    run.steps([[[np.nan]]] * 160).step([[2.0**-24]])
    assert run.updates[0] == -1 and scale_of(run) == 2.0**-23


def test_skip_needs_an_optimizer_of_this_package():
    run = Run(LossScaleOptimizer(keras.optimizers.SGD()), [np.zeros(1)])
    with pytest.raises(ValueError, match="`skip` must be None"):
        run.step([[1.0]], skip=True)


def test_compile_adds_this_wrapper_under_mixed_float16():
    dense = keras.layers.Dense(1, name="head", dtype="mixed_float16")
    model = keras.Sequential([keras.Input((1,)), dense])
    model.dtype_policy = "mixed_float16"
    model.compile(SGD(), "mse")
    assert type(model.optimizer) is LossScaleOptimizer
    with pytest.warns(UserWarning, match="skipped 1 step.*head/bias"):
        model.fit(np.full((1, 1), np.nan), np.ones((1, 1)), verbose=0)
    assert array(model.optimizer.dynamic_scale) == 2**14
    model.compile(keras.optimizers.SGD(), "mse")
    assert type(model.optimizer) is keras.optimizers.LossScaleOptimizer
