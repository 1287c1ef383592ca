"""The shared step: precision, hyperparameters, groups and bad gradients."""

import keras
import numpy as np
import pytest
from keras import ops

from keras_optim import SGD
from keras_optim import Adam
from keras_optim import AdamW
from keras_optim import Group
from keras_optim import Muon
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import assert_same
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.references import rules
from tests.references.step import train

schedules = keras.optimizers.schedules


def test_bfloat16_adam_moves_from_zero(fast_path):
    for cls in (AdamW, Muon):
        run = Run(cls(1e-3, fast_path=fast_path), [np.zeros(4)], "bfloat16")
        assert_close(run.step([np.ones(4)]).updates, [np.full(4, -1e-3)], 2**-8)


@pytest.mark.parametrize(
    ("dtype", "spacing"), [("bfloat16", 2**-7), ("float16", 2**-10)]
)
def test_16_bit_weights_and_their_average_track_float32(
    dtype, spacing, fast_path
):
    grads = [np.sign(g) for g in normal([(8, 8), (8,)], 0)]
    runs = [
        Run(
            Muon(
                1e-3,
                weight_decay=0.5,
                use_ema=True,
                ema_momentum=0.9,
                ns_dtype="float32",
                fast_path=fast_path,
            ),
            [np.ones((8, 8)), np.ones(8)],
            kind,
        ).steps([grads] * 20)
        for kind in (dtype, "float32")
    ]
    for _ in ("weights", "averages"):
        for half, full in zip(runs[0].updates, runs[1].updates):
            assert np.abs(half - full).max() <= spacing * 0.501
            assert half.any()
        for run in runs:
            run.optimizer.finalize_variable_values(run.variables)


def test_a_16_bit_weight_set_from_outside_takes_effect(fast_path):
    run = Run(
        SGD(0.2, fast_path=fast_path), [np.full(3, 100.0)], "bfloat16"
    ).step([np.ones(3)])
    run.variables[0].assign(np.zeros(3))
    assert not run.step([np.zeros(3)]).weights[0].any()


def test_float16_gradients_are_squared_in_float32(fast_path):
    run = Run(AdamW(1e-3, 0, fast_path=fast_path), [np.zeros(4)], "float16")
    assert_close(
        run.step([np.full(4, 1e-3)]).updates, [np.full(4, -1e-3)], 5e-3
    )
    run = Run(
        Muon(weight_decay=0, fast_path=fast_path), [np.ones((4, 4))], "float16"
    )
    assert not run.step([np.zeros((4, 4))]).updates[0].any()


def test_one_nan_is_a_counted_skip_unless_the_check_is_off(fast_path):
    gradient = np.where(np.eye(8) * np.arange(8) == 3, np.nan, 1)
    checked, unchecked = (
        Run(
            Muon(skip_nonfinite=x, fast_path=fast_path), [np.ones((8, 8))]
        ).step([gradient])
        for x in (True, False)
    )
    assert checked.skipped == 1 and not checked.updates[0].any()
    assert unchecked.skipped == 0 and np.isnan(unchecked.weights[0]).all()


@pytest.mark.parametrize("clip", ["clipnorm", "global_clipnorm"])
def test_gradients_whose_squares_overflow_are_clipped(clip, fast_path):
    weights, series = (
        normal([(3, 4), (5,)], 0),
        gradient_series([(3, 4), (5,)], 1, 1e30),
    )
    run = Run(SGD(1, fast_path=fast_path, **{clip: 1}), weights).steps(series)
    assert_close(run.updates, train(rules.sgd, weights, series, 1, **{clip: 1}))


def test_each_group_decays_at_its_own_rate():
    def decayed(cls, **options):
        run = Run(
            cls(0.5, fast_path=False, **options),
            [np.ones((2, 2)), np.ones((2, 2)), np.ones(2)],
        )
        return [
            -u.mean()
            for u in run.step([np.zeros_like(w) for w in run.start]).updates
        ]

    adam = {"exclude_layers": "w1", "weight_decay": 0.5}
    assert decayed(Muon, **adam) == [0.25, 0.25, 0]
    assert decayed(Muon, **adam | {"weight_decay": 0}) == [0, 0, 0]
    assert decayed(Muon, adam_lr_ratio=0, **adam) == [0.25, 0, 0]
    assert decayed(Muon, adam_weight_decay=None, **adam) == [0.25, 0, 0]
    assert decayed(Muon, adam_weight_decay=1, adam_lr_ratio=0.25, **adam) == [
        0.25,
        0.125,
        0,
    ]
    groups = [Group("w*", learning_rate_scale=0.5), Group("w2", weight_decay=1)]
    assert decayed(Muon, groups=groups, **adam) == [0.125, 0.125, 0.25]
    assert decayed(AdamW, weight_decay=0.5) == [0.25] * 3


def test_groups_mix_rules_and_are_clipped_together(fast_path):
    shapes = [(4, 6), (5, 3), (4,), (3,)]
    weights, series = normal(shapes, 0), gradient_series(shapes, 3)
    names = ["muon", "rowwise_adagrad", "sgd"]
    optimizer = AdamW(
        0.1,
        0,
        epsilon=0.01,
        global_clipnorm=1,
        fast_path=fast_path,
        groups=[Group(f"w{i}", rule=name) for i, name in enumerate(names)],
    )
    updates = Run(optimizer, weights).steps(series).updates
    clipped = [
        [g / np.sqrt(sum(np.sum(x**2) for x in grads)) for g in grads]
        for grads in series
    ]
    for i, name in enumerate([*names, "adam"]):
        options = {} if name == "sgd" else {"epsilon": 0.01}
        truth = train(
            getattr(rules, name),
            weights[i : i + 1],
            [g[i : i + 1] for g in clipped],
            0.1,
            **options,
        )
        assert_close(
            updates[i : i + 1], truth, 0.05 if name == "muon" else 1e-4
        )


@pytest.mark.parametrize("form", ["assigned", "schedule", "variable"])
@pytest.mark.parametrize("epsilon_mode", ["hat", "paper"])
def test_changing_betas_use_running_products(form, epsilon_mode, fast_path):
    values = {
        "beta_1": [0.5, 0.9, 0.7],
        "beta_2": [0.9, 0.6, 0.99],
        "epsilon": [0.1, 1.0, 0.01],
    }
    given = {
        name: {
            "assigned": lambda x: x[0],
            "schedule": lambda x: schedules.PiecewiseConstantDecay([0, 1], x),
            "variable": lambda x: keras.Variable(x[0], trainable=False),
        }[form](series)
        for name, series in values.items()
    }
    run = Run(
        Adam(0.1, epsilon_mode=epsilon_mode, fast_path=fast_path, **given),
        normal([(5,)], 0),
    )
    state, truth = {}, 0
    for t, grads in enumerate(gradient_series([(5,)], 3)):
        now = {name: series[t] for name, series in values.items()}
        for name, value in now.items():
            if form == "assigned":
                setattr(run.optimizer, name, value)
            elif form == "variable":
                given[name].assign(value)
        run.compiled_step(grads)
        truth -= rules.adam(
            grads[0], state, 0.1, epsilon_mode=epsilon_mode, **now
        )
    assert_close(run.updates, [truth])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: lambda: x,
        ops.convert_to_tensor,
        np.float64,
        lambda x: schedules.PolynomialDecay(float(x), 5, float(x)),
    ],
    ids=["callable", "tensor", "numpy", "schedule"],
)
def test_every_form_of_a_hyperparameter(wrap, fast_path):
    numbers = {
        "learning_rate": 1,
        "momentum": 0.5,
        "weight_decay": 0.25,
        "gradient_scale": 2,
    }
    weights, series = normal([(5,)], 0), gradient_series([(5,)], 3)
    optimizer = SGD(
        fast_path=fast_path, **{k: wrap(x) for k, x in numbers.items()}
    )
    assert_close(
        Run(optimizer, weights).steps(series).updates,
        train(rules.sgd, weights, series, **numbers),
    )


def test_schedules_count_unskipped_micro_batches():
    rate = schedules.PolynomialDecay(1.0, 10, 0.0)
    run = Run(SGD(rate, gradient_accumulation_steps=2), [np.zeros(1)])
    run.steps([[[1.0]], [[np.nan]], [[1.0]], [[1.0]], [[1.0]]])
    assert_close(run.updates, [[-(0.9 + 0.7)]])
    assert int(array(run.optimizer.iterations)) == 2


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_accumulation_with_missing_gradients(fast_path):
    optimizer = SGD(
        1, weight_decay=0.5, gradient_accumulation_steps=2, fast_path=fast_path
    )
    run = Run(optimizer, [np.ones(2)] * 4)
    g = np.full(2, 4.0)
    run.steps([[g, g, None, None], [g, None, g, None]])
    assert [u[0] for u in run.updates] == [-4.5, -2.5, -2.5, 0]


def test_a_missing_gradient_is_reported_and_its_weight_left_alone():
    run = Run(AdamW(0.1, 0.5), [np.ones(2)] * 2)
    with pytest.warns(UserWarning, match=r"Gradients do not exist.*w1"):
        run.step([np.ones(2), None])
    assert run.updates[0].all() and not run.updates[1].any()


def test_constraints_come_before_the_average():
    optimizer = SGD(1, use_ema=True, ema_momentum=0.5)
    run = Run(optimizer, [np.ones(1)], constraint=keras.constraints.NonNeg())
    run.steps([[[5.0]], [[-2.0]]])
    with optimizer.averaged_weights():
        assert run.weights[0] == 1


@pytest.mark.parametrize(
    ("grads", "options", "message"),
    [
        (
            [np.ones(3), np.ones((1, 2))],
            {},
            r"'w1' must have its shape, \(2, 2\)",
        ),
        ([np.ones(3)], {}, "1 gradients for 2 variables"),
        ([None, None], {}, "No gradients provided"),
        (
            [np.ones(3), np.eye(2)],
            {"skip": [True, False]},
            "`skip` must be a boolean",
        ),
        ([np.ones(3), np.eye(2)], {"skip": 0.5}, "`skip` must be a boolean"),
    ],
)
def test_a_bad_call_changes_nothing(grads, options, message):
    run = Run(AdamW(), [np.ones(3), np.eye(2)])
    before = run.snapshot()
    with pytest.raises(ValueError, match=message):
        run.step(grads, **options)
    assert run.snapshot() == before


def test_the_caller_s_gradients_are_not_changed():
    shapes = [(4, 4), (3,)]
    run = Run(Muon(global_clipnorm=0.1, gradient_scale=2), normal(shapes, 0))
    grads = list(map(run.tensor, normal(shapes, 1)))
    run.optimizer.apply(grads)
    assert_same(grads, normal(shapes, 1))


@pytest.mark.backend("jax", "torch")
def test_stateless_apply_changes_no_variable():
    weights, series = (
        normal([(4, 4), (3,)], 0),
        gradient_series([(4, 4), (3,)], 2),
    )
    run = Run(Muon(0.1, weight_decay=0, ns_dtype="float32"), weights)
    before, state = run.snapshot(), [v.value for v in run.optimizer.variables]
    values = [v.value for v in run.variables]
    for grads in series:
        values, state = run.optimizer.stateless_apply(
            state, list(map(run.tensor, grads)), values
        )
    assert run.snapshot() == before
    assert_close(
        [array(v) - w for v, w in zip(values, weights)],
        train(rules.muon, weights, series, 0.1),
    )
