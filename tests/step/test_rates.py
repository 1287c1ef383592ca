"""Rates of groups, rates that are not finite, and pending micro-batches."""

import json
import warnings

import keras
import numpy as np
import pytest
from keras import ops

from keras_optim import SGD
from keras_optim import Group
from keras_optim import Muon
from keras_optim.callbacks import OptimizerMonitor
from tests.helpers import Run
from tests.helpers import array

ONES = [np.ones(1)] * 2


def grouped(rate, own=0.1):
    return SGD(rate, groups=[Group("w1", options={"learning_rate": own})])


def moves(optimizer):
    return np.ravel(Run(optimizer, [np.zeros(1)] * 2).step(ONES).updates)


def line(optimizer):
    """The one kernel's gradient is 1, on inputs of 1."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(optimizer, lambda _, output: output)
    return model


def fit(model, steps, **options):
    x = np.ones((steps, 1))
    model.fit(x, x, batch_size=1, verbose=0, **options)
    return model.get_weights()[0].item()


def test_a_group_s_rate_follows_a_callback():
    group = Group("kernel", options={"learning_rate": 0.1})
    rates = keras.callbacks.LearningRateScheduler(
        [0.005, 0.0, 0.02].__getitem__
    )
    model = line(SGD(0.01, groups=[group]))
    assert fit(model, 1, epochs=3, callbacks=[rates]) == pytest.approx(-0.25)
    assert model.optimizer.routing[0].learning_rate_scale == 10


@pytest.mark.parametrize("reached", [0.0, 0.005, 0.01])
def test_a_config_keeps_the_proportion(reached):
    optimizer = grouped(0.01)
    optimizer.learning_rate = reached
    copy = SGD.from_config(json.loads(json.dumps(optimizer.get_config())))
    copy.learning_rate = 0.02
    assert moves(copy) == pytest.approx([-0.02, -0.2])


@pytest.mark.parametrize(
    ("rate", "own", "shown"),
    [
        (0.0, 0.1, "1 × a fixed 0.1"),
        (lambda: 0.0, 0.1, "1 × a fixed 0.1"),
        (0.0, lambda: 0.1, "1 × its group's"),
    ],
)
def test_a_rate_with_nothing_to_follow_is_shown(rate, own, shown, capsys):
    optimizer = grouped(rate, own)
    assert moves(optimizer) == pytest.approx([0, -0.1])
    optimizer.summary()
    assert shown in capsys.readouterr().out


def test_a_group_s_rate_is_not_scaled_by_adam_lr_ratio():
    group = Group("w1", options={"learning_rate": 0.1})
    optimizer = Muon(0.01, adam_lr_ratio=3, groups=[group])
    assert moves(optimizer) == pytest.approx([-0.03, -0.1], 1e-4)
    assert [r.learning_rate_scale for r in optimizer.routing] == [3, 10]


class InverseRoot(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, pole=0):
        self.pole = pole

    def __call__(self, step):
        return 0.1 / ops.sqrt(ops.abs(ops.cast(step, "float32") - self.pole))


def test_fit_goes_on_after_a_rate_that_is_infinite_at_step_0():
    with pytest.warns(UserWarning, match="skipped 1 step.*hyperparameter"):
        end = fit(line(SGD(InverseRoot())), 4)
    assert end == pytest.approx(-0.1 * (1 + 2**-0.5 + 3**-0.5))


@pytest.mark.parametrize("step", [Run.step, Run.compiled_step])
def test_passing_over_a_bad_rate_keeps_the_micro_batches(step):
    run = Run(SGD(InverseRoot(1), gradient_accumulation_steps=2), [np.zeros(1)])
    for gradient in (1.0, 100.0, 3.0):
        step(run, [[gradient]])
    assert run.skipped == 1
    assert run.updates[0] == pytest.approx(-2 * 0.1 / 2**0.5)


def test_the_monitor_stops_a_schedule_that_stays_nan():
    model = line(SGD(InverseRoot(np.nan)))
    with pytest.warns(UserWarning) as caught:
        fit(model, 5, callbacks=[OptimizerMonitor(max_consecutive_skips=2)])
    assert any("training stops" in str(w.message) for w in caught)
    assert array(model.optimizer.skipped_steps) == 2


def test_pending_micro_batches_are_told_once_and_stay_pending():
    model = line(SGD(1.0, gradient_accumulation_steps=3))
    with pytest.warns(UserWarning, match="2 of 3 micro-batches pending"):
        assert fit(model, 5) == pytest.approx(-1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*pending")
        assert fit(model, 2) == pytest.approx(-2)
