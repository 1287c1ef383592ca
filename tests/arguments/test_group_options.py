"""`Group(options=...)`, and `model=` on every optimizer."""

import json

import keras
import numpy as np
import pytest

from keras_optim import SGD
from keras_optim import Adagrad
from keras_optim import AdamW
from keras_optim import Group
from keras_optim import Muon
from tests.cases import make
from tests.cases import swept
from tests.helpers import Run
from tests.helpers import assert_close
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import saved_state
from tests.references import rules
from tests.references.step import train

SHAPES = [(32, 32), (32, 32), (5,)]
WEIGHTS, SERIES = normal(SHAPES, 0), gradient_series(SHAPES, 4)


def alone(i, rule, *arguments, **options):
    series = [grads[i : i + 1] for grads in SERIES]
    return train(rule, WEIGHTS[i : i + 1], series, *arguments, **options)[0]


def test_options_win_over_the_host_s_and_later_groups_over_earlier(fast_path):
    groups = [
        Group("w[12]", options={"beta_2": 0.5, "amsgrad": True}),
        Group("w2", options={"beta_2": 0.8, "learning_rate": lambda: 0.3}),
        Group("w2", options={"weight_decay": 0.2}, learning_rate_scale=0.5),
    ]
    optimizer = AdamW(0.1, 0.1, 0.7, groups=groups, fast_path=fast_path)
    truth = [
        alone(0, rules.adam, 0.1, 0.1, beta_1=0.7),
        alone(1, rules.adam, 0.1, 0.1, beta_1=0.7, beta_2=0.5, amsgrad=True),
        alone(2, rules.adam, 0.15, 0.2, beta_1=0.7, beta_2=0.8, amsgrad=True),
    ]
    assert_close(Run(optimizer, WEIGHTS).steps(SERIES).updates, truth)


def test_each_option_goes_to_the_weights_whose_rule_takes_it():
    options = {"nesterov": False, "beta_2": 0.5, "weight_decay": 0.3}
    options |= {"ns_dtype": np.float32, "epsilon": 0.1}
    optimizer = Muon(0.1, groups=[Group("w*", options=options)])
    truth = [alone(i, rules.muon, 0.1, 0.3, nesterov=False) for i in (0, 1)]
    truth.append(alone(2, rules.adam, 0.1, 0.3, beta_2=0.5, epsilon=0.1))
    assert_close(Run(optimizer, WEIGHTS).steps(SERIES).updates, truth)


def test_a_schedule_and_storage_of_a_group_are_saved_and_resume():
    schedule = keras.optimizers.schedules.PolynomialDecay(0.4, 4, 0.0)
    options = {"learning_rate": schedule, "state_dtype": "sfp8", "beta_1": 0.5}
    first = Run(AdamW(groups=[Group("w1", options=options)]), WEIGHTS)
    config = json.loads(
        json.dumps(first.steps(SERIES[:2]).optimizer.get_config())
    )
    second = Run(AdamW.from_config(config), first.weights)
    state = saved_state(first.optimizer)
    second.optimizer.load_own_variables(state)
    assert [state[f"{i}.momentum"].dtype for i in (0, 1)] == [
        "float32",
        "uint8",
    ]
    assert (
        second.steps(SERIES[2:]).snapshot()
        == first.steps(SERIES[2:]).snapshot()
    )


def test_a_group_s_schedule_sets_its_rate():
    schedule = keras.optimizers.schedules.PolynomialDecay(0.4, 4, 0.0)
    optimizer = SGD(
        0.01, groups=[Group("w1", options={"learning_rate": schedule})]
    )
    run = Run(optimizer, [np.zeros(2)] * 2).steps([[np.ones(2)] * 2] * 3)
    assert_close(run.updates, [np.full(2, -0.03), np.full(2, -0.9)])


def test_state_keeps_its_bias_correction_when_a_group_gains_options():
    first = Run(AdamW(0.1), WEIGHTS).steps(SERIES[:2])
    groups = [Group("w1", options={"epsilon": 1e-7})]
    second = Run(AdamW(0.1, groups=groups), first.weights)
    second.optimizer.load_own_variables(saved_state(first.optimizer))
    assert_close(
        second.steps(SERIES[2:]).weights, first.steps(SERIES[2:]).weights, 1e-6
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta2": 0.9}, "unknown option 'beta2'.*'beta_1', 'beta_2'"),
        ({"clipnorm": 1.0}, "unknown option 'clipnorm'"),
        ({"ns_steps": 3}, "unknown option 'ns_steps'. The options of adamw"),
        ({"beta_2": 1.5}, "`beta_2` must be a number in"),
        ({"state_dtype": "int8"}, "`state_dtype` must be one of"),
        (["lazy"], "a dict of arguments"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        Run(Muon(groups=[Group("w2", options=options)]), WEIGHTS)


@pytest.mark.parametrize("name", swept())
def test_every_optimizer_takes_the_model(name):
    """Only the layer tells that this kernel is a stack of two matrices."""
    layer = keras.layers.EinsumDense("abc,bcd->abd", (2, 3), name="mixer")
    model = keras.Sequential(
        [keras.Input((2, 4)), layer, keras.layers.Dense(1)]
    )
    optimizer = make(name, model=model, groups=[Group("mixer", rule="muon")])
    optimizer.build(model.trainable_variables)
    assert optimizer.routing[0].matrices == [(4, 3)] * 2
    with pytest.raises(ValueError, match="`model` must be a Keras model"):
        make(name, model="model")


@pytest.fixture
def relative(monkeypatch):
    """Adagrad stands in for an optimizer whose rate is a multiplier."""
    monkeypatch.setattr(Adagrad, "has_relative_rates", True, raising=False)
    return Adagrad


def test_a_multiplier_is_not_inherited_as_a_rate(relative):
    optimizer = relative(
        1.0, weight_decay=1.0, groups=[Group("w1", rule="sgd")]
    )
    run = Run(optimizer, [np.ones(2)] * 2).step([np.ones(2)] * 2)
    assert_close(run.updates[1:], [np.full(2, -0.01)])
    # It follows a callback's cut of the rate, also through a config.
    optimizer.learning_rate = 0.5
    run = Run(relative.from_config(optimizer.get_config()), [np.ones(2)] * 2)
    assert_close(run.step([np.ones(2)] * 2).updates[1:], [np.full(2, -0.005)])


def test_a_rate_is_not_inherited_as_a_multiplier(relative):
    optimizer = SGD(0.5, weight_decay=0.5, groups=[Group("w1", rule="adagrad")])
    run = Run(optimizer, [np.zeros(2) + 0.01] * 2).step([np.ones(2)] * 2)
    assert_close(run.updates[1:], [np.full(2, -0.001 / 1.1**0.5)])
