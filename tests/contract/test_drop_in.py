"""`import keras_optim as optimizers` works."""

import keras
import numpy as np
import pytest

import keras_optim
from keras_optim import SGD
from keras_optim.schedules import WarmupStableDecay
from tests.cases import EXPORTED
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import assert_same


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (keras.optimizers, keras_optim),
        (keras.optimizers.schedules, keras_optim.schedules),
    ],
)
def test_every_public_name_of_keras_s_exists(theirs, ours):
    names = {name for name in dir(theirs) if not name.startswith("_")}
    assert names - set(ours.__all__) <= {"legacy"}
    assert all(hasattr(ours, name) for name in ours.__all__)


@pytest.mark.parametrize("name", EXPORTED)
def test_get_gives_this_package_s_class(name):
    cls = getattr(keras_optim, name)
    config = {"class_name": name, "config": {"learning_rate": 0.05}}
    for identifier in (name, name.lower(), cls, config):
        assert type(keras_optim.get(identifier)) is cls
    assert type(keras_optim.get(keras_optim.serialize(cls()))) is cls
    assert type(keras_optim.deserialize(keras_optim.serialize(cls()))) is cls


def test_get_passes_on_the_rest_and_lists_the_names():
    theirs = keras.optimizers.SGD()
    assert keras_optim.get(theirs) is theirs and keras_optim.get(None) is None
    with pytest.raises(ValueError, match="one of 'adadelta'.*'adamx'"):
        keras_optim.get("adamx")


@pytest.mark.parametrize(
    ("shape", "halfway"),
    [("linear", 0.75), ("cosine", 0.8535534), ("sqrt", 0.5)],
)
def test_warmup_stable_decay(shape, halfway):
    schedule = WarmupStableDecay(2.0, 10, 2, 4, end_fraction=0.25, shape=shape)
    copy = keras_optim.schedules.deserialize(
        keras_optim.schedules.serialize(schedule)
    )
    run, rates = Run(SGD(copy), [np.zeros(1)]), []
    for _ in range(12):
        before = run.weights[0]
        rates.append((before - run.compiled_step([[1.0]]).weights[0]).item())
    assert rates[:8] == pytest.approx(
        [0, 1, 2, 2, 2, 2, 2, 0.5 + 1.5 * halfway]
    )
    assert rates[10:] == pytest.approx([0.5, 0.5], 1e-5)


def test_the_decay_takes_a_fifth_by_default_and_may_take_nothing():
    values = [WarmupStableDecay(1, 100)(t) for t in (0, 80, 90, 100)]
    values += [WarmupStableDecay(1, 9, decay_steps=0)(t) for t in (8, 9)]
    assert [float(array(x)) for x in values] == [1, 1, 0.5, 0, 1, 0]


def test_ftrl_rests_at_a_rate_of_0():
    run = Run(keras_optim.Ftrl(0.0), [np.ones(2)]).step([np.ones(2)])
    assert not run.updates[0].any()
    run.optimizer.learning_rate = 0.1
    fresh = Run(keras_optim.Ftrl(0.1), run.start).step([[1, 2]])
    assert_same(run.step([[1, 2]]).weights, fresh.weights)
