import functools
import re

import keras
import numpy as np
import pytest

import keras_optim
from keras_optim import SGD
from keras_optim import SOAP
from keras_optim import Adagrad
from keras_optim import AdamW
from keras_optim import Group
from keras_optim import Muon
from keras_optim import RMSprop
from keras_optim import RowwiseAdagrad
from tests.helpers import Run
from tests.helpers import array

SCHEDULE = keras.optimizers.schedules.CosineDecay(0.1, 10)
BAD = {
    Muon: {
        "learning_rate": [
            -1,
            1e39,
            float("nan"),
            "0.1",
            None,
            True,
            lambda step: 0.1,
        ],
        "momentum": [2, 1.0],
        "weight_decay": [-0.1],
        "adam_weight_decay": ["same"],
        "adam_beta_2": [1],
        "ns_steps": [0, 2.5, 10**12],
        "ns_dtype": ["int8", None],
        "ns_coefficients": ["quintic", [(1, 2)], []],
        "scale": ["rms"],
        "rms_rate": [0],
        "nesterov": ["no"],
        "model": ["my_model"],
        "groups": ["dense", ["dense"]],
        "exclude_layers": [3, "dense_.*"],
        "state_dtype": ["int8"],
        "fast_path": ["yes"],
        "weight_decay_mode": ["l2"],
        "gradient_scale": [float("inf")],
        "clipnorm": [-1],
        "gradient_accumulation_steps": [1, 2.5],
        "ema_momentum": [1.5],
        "ema_update_frequency": [0, 2**32],
        "ema_overwrite_frequency": [2**32],
        "ema_start_step": [-1],
        "loss_scale_factor": [0],
    },
    AdamW: {
        "beta_1": [1, np.ones(2)],
        "epsilon": [-1e-8],
        "epsilon_mode": ["torch"],
    },
    Adagrad: {"initial_accumulator_value": [-1]},
    RMSprop: {"rho": [1.1], "epsilon": [0]},
    RowwiseAdagrad: {"max_norm": [-1]},
    keras_optim.Adafactor: {"beta_2_decay": [0.8], "clip_threshold": [0]},
    keras_optim.Ftrl: {"learning_rate_power": [0.5], "beta": [-1]},
    keras_optim.ScheduleFreeAdamW: {"beta_1": [0], "warmup_steps": [-1, 0.1]},
    functools.partial(
        keras_optim.schedules.WarmupStableDecay, peak=1, total_steps=10
    ): {
        "peak": [-1],
        "total_steps": [0, 1.5],
        "warmup_steps": [9],
        "decay_steps": [11],
        "end_fraction": [2],
        "shape": ["exponential"],
    },
    SOAP: {"precondition_frequency": [0]},
    keras_optim.SOAPMuon: {
        "precondition_beta": [1.0],
        "max_precondition_dim": [-1],
    },
    lambda match="dense", **fields: Group(match, **fields): {
        "match": [3, ""],
        "rule": ["lyon"],
        "name": ["a/b", 3],
        "learning_rate_scale": [-1],
        "input_axes": [[], [0, 0], 1.5],
        "splits": [0, [2, -1], 10**9],
    },
}


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (make, name, x)
        for make, table in BAD.items()
        for name, values in table.items()
        for x in values
    ],
)
def test_a_bad_argument_is_named_with_its_value_and_what_is_allowed(
    make, name, value
):
    message = (
        rf"`{name}` must be .+\. Received: {name}={re.escape(repr(value))}"
    )
    with pytest.raises(ValueError, match=message):
        make(**{name: value})


def test_unknown_and_conflicting_arguments():
    with pytest.raises(ValueError, match="not recognized: {'betas'"):
        AdamW(betas=(0.9, 0.99))
    with pytest.raises(ValueError, match="Only one of `clipnorm`"):
        AdamW(clipnorm=1, clipvalue=1)


@pytest.mark.parametrize(
    ("options", "name", "value", "message"),
    [
        ({}, "momentum", 0.9, "needs new state"),
        ({"clipvalue": 1.0}, "clipnorm", 1.0, "Only one of"),
        ({}, "use_ema", True, "once the optimizer is built"),
        ({}, "weight_decay", -1, "must be a finite number"),
        ({"weight_decay": SCHEDULE}, "weight_decay", 0.1, "is a schedule"),
        (
            {"learning_rate": SCHEDULE},
            "learning_rate",
            0.1,
            "ReduceLROnPlateau",
        ),
    ],
)
def test_an_assignment_that_cannot_take_effect_raises(
    options, name, value, message
):
    optimizer = (
        Run(SGD(fast_path=False, **options), [np.ones(2)])
        .step([np.ones(2)])
        .optimizer
    )
    config = optimizer.get_config()
    # As in Keras, a number in place of a schedule is a `TypeError`.
    error = TypeError if SCHEDULE in options.values() else ValueError
    with pytest.raises(error, match=message):
        setattr(optimizer, name, value)
    assert optimizer.get_config() == config


def test_a_hyperparameter_of_another_optimizer_cannot_be_assigned_in_silence():
    with pytest.raises(ValueError, match="AutoMuon has no `beta_1`"):
        keras_optim.AutoMuon().beta_1 = 0.5
    with pytest.warns(UserWarning, match="AdamW has no `momentum`"):
        AdamW().momentum = 0.5  # Keras's class accepts it.


def test_assignments_read_back_and_reach_the_config():
    optimizer = AdamW(beta_1=0.8)
    optimizer.amsgrad = True
    Run(optimizer, [np.ones(2)])
    optimizer.epsilon = 1e-6
    optimizer.learning_rate.assign(0.5)
    config = optimizer.get_config()
    assert (optimizer.beta_1, optimizer.epsilon) == (0.8, 1e-6)
    assert [config[k] for k in ("amsgrad", "epsilon", "learning_rate")] == [
        True,
        1e-6,
        0.5,
    ]


def test_a_schedule_may_replace_a_number_before_the_first_step():
    run = Run(SGD(1.0), [np.zeros(1)])
    run.optimizer.learning_rate = SCHEDULE
    assert run.step([np.ones(1)]).updates[0] == pytest.approx(-0.1)
    assert array(run.optimizer.learning_rate) < 0.1


def test_keras_s_config_is_accepted():
    config = keras.optimizers.Muon(
        momentum=0.9, exclude_layers=["head"]
    ).get_config()
    assert Muon.from_config(config).momentum == 0.9


def test_an_argument_of_adam_s_points_to_muon_s():
    with pytest.raises(
        ValueError, match="`momentum` for its own rule, and `adam_beta_1` for"
    ):
        Muon(beta_1=0.5)
    with pytest.raises(ValueError, match="`beta_2`, pass `adam_beta_2` for"):
        Muon(beta_2=0.5)
