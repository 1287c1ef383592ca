"""A run that has ended leaves nothing to resume, and that is said."""

import keras
import numpy as np
import pytest
from keras.optimizers.schedules import CosineDecay

from keras_optim import SGD
from keras_optim import Adam
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import saved_state

ONE = [np.ones(1)]


@pytest.mark.parametrize("package", [keras.optimizers, None])
@pytest.mark.parametrize("is_built", [False, True])
def test_a_schedule_that_has_ended_starts_again(package, is_built):
    first = Run((package.SGD if package else SGD)(CosineDecay(0.5, 4)), ONE)
    state, optimizer = (
        saved_state(first.steps([ONE] * 4).optimizer),
        SGD(CosineDecay(0.5, 4)),
    )
    run = Run(optimizer, ONE) if is_built else None
    with pytest.warns(UserWarning, match="at its step 0") as caught:
        optimizer.load_own_variables(state)
        run = run or Run(optimizer, ONE)
    assert [w.category for w in caught].count(UserWarning) == 1
    assert run.step(ONE).updates[0] == -0.5


def test_fit_trains_after_load_weights(tmp_path):
    def compiled():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile(Adam(CosineDecay(1e-2, 2)), "mse")
        return model

    first, second, x = compiled(), compiled(), np.ones((4, 1))
    first.fit(x, 5 * x, batch_size=2, verbose=0)
    first.save_weights(tmp_path / "run.weights.h5")
    with pytest.warns(UserWarning, match="The saved run has ended"):
        second.load_weights(tmp_path / "run.weights.h5")
    second.fit(x, 5 * x, batch_size=4, verbose=0)
    moved = array(second.weights[0]) - array(first.weights[0])
    assert moved == pytest.approx(1e-2, 0.01)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_schedule_that_is_0_only_for_now_goes_on():
    def paused():
        schedules = keras.optimizers.schedules
        return SGD(schedules.PiecewiseConstantDecay([0, 9], [0.5, 0.0, 0.5]))

    first, second = Run(paused(), ONE).steps([ONE] * 2), Run(paused(), ONE)
    second.optimizer.load_own_variables(saved_state(first.optimizer))
    assert array(second.optimizer.iterations) == 2


def test_a_rate_that_has_all_but_vanished_is_named():
    first, second = Run(Adam(), ONE).step(ONE), Run(Adam(), ONE)
    first.optimizer.learning_rate = 1e-7
    with pytest.warns(UserWarning, match=r"to 1e-07.*learning_rate = 0.001"):
        second.optimizer.load_own_variables(saved_state(first.optimizer))
    assert array(second.optimizer.learning_rate) == np.float32(1e-7)
