"""Weights that a user replaces take effect for good, and no others restart."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_optim import SGD
from keras_optim import AutoMuon
from keras_optim import RowwiseAdagrad
from keras_optim import ScheduleFreeAdamW
from keras_optim import callbacks
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import assert_same
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import saved_state

SHAPES = [(12, 8), (8,)]
START, OTHER = (normal(SHAPES, seed, 0.3) for seed in (0, 1))
SERIES = gradient_series(SHAPES, 4)
ZEROS = [np.zeros(shape) for shape in SHAPES]
OPTIMIZERS = {
    "AutoMuon": lambda: AutoMuon(decay_scale=0, pretrained=False),
    "ScheduleFree": lambda: ScheduleFreeAdamW(0.01),
    "ema": lambda: SGD(0.01, use_ema=True, ema_momentum=0.9),
}
every_average = pytest.mark.parametrize("name", OPTIMIZERS)


def assign(run, values):
    for variable, value in zip(run.variables, values):
        if value is not None:
            variable.assign(np.asarray(value, "float32"))


def resting(run, step=Run.step):
    """The weights to evaluate with, after steps that have no gradient."""
    for variable in run.optimizer.variables:
        if variable.name.endswith("_momentum") and variable.shape:
            variable.assign(np.zeros(variable.shape, "float32"))
    for _ in range(2):
        step(run, ZEROS)
    run.optimizer.finalize_variable_values(run.variables)
    return run.weights


@every_average
@pytest.mark.parametrize("step", [Run.step, Run.compiled_step])
def test_replaced_weights_stay(name, step):
    """One run takes each replacement in turn, so its step compiles once."""
    run = Run(OPTIMIZERS[name](), START)
    for label, new in {"start": START, "other": OTHER, "zeros": ZEROS}.items():
        for grads in SERIES:
            step(run, grads)
        assign(run, new)
        np.testing.assert_allclose(
            np.concatenate(resting(run, step), None),
            np.concatenate(new, None),
            1e-6,
            err_msg=label,
        )


@every_average
def test_one_step_is_taken_back(name):
    run = Run(OPTIMIZERS[name](), START).step(SERIES[0])
    assign(run, START)
    assert_close(resting(run), START, 1e-6)


@every_average
def test_only_the_replaced_weight_restarts(name):
    changed, same = (Run(OPTIMIZERS[name](), START).steps(SERIES) for _ in "ab")
    assign(changed, [None, OTHER[1]])
    assert_close(resting(changed), [resting(same)[0], OTHER[1]], 1e-6)


@every_average
@pytest.mark.parametrize("is_replaced_first", [False, True])
def test_a_checkpoint_knows_whether_weights_were_replaced(
    name, is_replaced_first
):
    first = Run(OPTIMIZERS[name](), START).steps(SERIES)
    if is_replaced_first:
        assign(first, OTHER)
    second = Run(OPTIMIZERS[name](), START).steps(SERIES[:1])
    second.optimizer.load_own_variables(saved_state(first.optimizer))
    assign(second, first.weights)
    assert_same(resting(second), resting(first))


MASK = np.random.default_rng(0).random(SHAPES[0]) < 0.3
EDITS = {
    "mask": lambda w: w * MASK,
    "clip": lambda w: np.clip(w, -0.05, 0.05),
    "round": lambda w: w.astype("bfloat16"),
    "rescale": lambda w: 0.95 * w,
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_between_steps_is_no_replacement(edit):
    start = EDITS[edit](START[0]).astype("float32")
    run, truth = Run(SGD(1e-4, use_ema=True, ema_momentum=0.9), [start]), None
    for grads in SERIES:
        weight = run.step(grads[:1]).weights[0]
        truth = weight if truth is None else 0.9 * truth + 0.1 * weight
        assign(run, [EDITS[edit](weight)])
    with run.optimizer.averaged_weights():
        assert_close([run.weights[0] - start], [truth - start], 2e-3)


def test_a_table_whose_sampled_rows_are_unused_goes_with_the_others():
    starts = normal([(4096, 2), (8,)], 0)
    run = Run(RowwiseAdagrad(0.1, use_ema=True), starts)
    table = np.zeros((4096, 2))
    table[5] = 1
    run.steps([[table, grads[1]] for grads in SERIES])
    assign(run, starts)
    run.optimizer.finalize_variable_values(run.variables)
    assert_same(run.weights, starts)


class Rollback(keras.callbacks.Callback):
    """Within `fit`, it puts the first weights back and stops all movement."""

    def __init__(self, weights):
        self.weights = weights

    def on_epoch_end(self, epoch, logs=None):
        if epoch == 1:
            self.model.set_weights(self.weights)
            self.model.optimizer.learning_rate = 0.0


@pytest.mark.parametrize("name", ["ScheduleFree", "ema"])
@pytest.mark.parametrize("with_averages", [False, True])
def test_a_callback_replaces_weights_within_fit(name, with_averages):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3)])
    model.compile(OPTIMIZERS[name](), "mse")
    start, (x, y) = model.get_weights(), normal([(16, 4), (16, 3)], 0)
    own = [callbacks.AveragedWeights()] * with_averages + [Rollback(start)]
    model.fit(x, y, batch_size=4, epochs=3, callbacks=own, verbose=0)
    assert_close(model.get_weights(), start, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AutoMuon", "ScheduleFree", "ema"])
@pytest.mark.parametrize("renews", ["weights", "model"])
def test_no_fold_learns_from_an_earlier_one(name, renews):
    """The second fold has no gradient, so any move comes from the first."""

    def network():
        keras.utils.set_random_seed(0)
        stack = [layers.Dense(16, "relu"), layers.Dense(1)]
        model = keras.Sequential([keras.Input((20,)), *stack])
        model.compile(optimizer, "mse")
        return model

    optimizer, (x, y) = OPTIMIZERS[name](), normal([(256, 20), (256, 1)], 0)
    model = network()
    start = model.get_weights()
    model.fit(x, y, epochs=5, verbose=0)
    if renews == "weights":
        model.set_weights(start)
    else:
        model = network()
    for variable in optimizer.variables:
        if variable.name.endswith("_momentum") and variable.shape:
            variable.assign(0 * array(variable))
    model.fit(x, y, sample_weight=np.zeros(256), epochs=2, verbose=0)
    assert_close(model.get_weights(), start, 1e-6)
