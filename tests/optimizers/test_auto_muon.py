"""AutoMuon's schedule, and what users bring to it."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_optim import AdamW
from keras_optim import AutoMuon
from keras_optim import Group
from keras_optim import rules
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import assert_same
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import saved_state
from tests.references.auto_muon import auto_muon
from tests.references.step import train

SHAPES = [(6, 4), (4,)]
WEIGHTS, SERIES = normal(SHAPES, 0, 0.01), gradient_series(SHAPES, 6)


def exact(*args, **options):
    return AutoMuon(*args, ns_dtype="float32", **options)


@pytest.mark.slow
@pytest.mark.backend("jax")
@pytest.mark.parametrize("total_steps", [None, 720])
def test_a_run_past_the_plateau_equals_the_reference(total_steps):
    series = gradient_series(SHAPES, 740)
    run = Run(exact(total_steps=total_steps), WEIGHTS).steps(series)
    truth = train(auto_muon, WEIGHTS, series, 1, 1, total_steps=total_steps)
    assert_close(run.updates, truth)


@pytest.mark.parametrize(
    "options", [{}, {"total_steps": 9}, {"pretrained": True}]
)
def test_each_role_equals_the_reference(options):
    """The head's entries are near and far, under gentle and steep gradients."""
    stack = [layers.Embedding(5, 40), layers.Dense(4), layers.Dense(3)]
    model = keras.Sequential([keras.Input((), dtype="int32"), *stack])
    shapes = [w.shape for w in model.weights]
    starts = normal(shapes, 0, 0.1)
    starts[3][::2] *= 50
    model.set_weights(starts)
    series = gradient_series(shapes, 4)
    optimizer = exact(8.0, **{"pretrained": False} | options)
    for grads in series:
        grads[3][:, 0] *= 500
        optimizer.apply(list(map(keras.ops.array, grads)), model.weights)
    for i, role in enumerate(["table", "hidden", "vector", "head"]):
        own = [grads[i : i + 1] for grads in series]
        truth = train(auto_muon, [starts[i]], own, 8, 1, role=role, **options)
        assert_close([array(model.weights[i]) - starts[i]], truth, 1e-3)


@pytest.mark.backend("torch")
def test_it_passes_the_check_for_users_rules():
    assert rules.check(AutoMuon, total_steps=10, pretrained=False) is None


def test_automatic_strips_go_by_the_shorter_side():
    shapes = [(70, 130), (64, 130)]
    weights, series = normal(shapes, 0, 0.01), gradient_series(shapes, 1)
    auto, whole = (
        Run(exact(strip_width=x), weights).steps(series).updates
        for x in ("auto", None)
    )
    assert_close(auto, train(auto_muon, weights, series, 1, 1), 1e-3)
    truth = train(auto_muon, weights, series, 1, 1, strip_width=None)
    assert_close(whole, truth, 1e-3)


def test_a_known_length_keeps_no_average():
    sizes = [
        sum(array(v).size for v in Run(optimizer, WEIGHTS).optimizer.variables)
        for optimizer in (AutoMuon(), AutoMuon(total_steps=9))
    ]
    assert sizes[0] - sizes[1] == sum(w.size for w in WEIGHTS)


@pytest.mark.filterwarnings("error::UserWarning")
def test_training_past_the_end_warns_once():
    run = Run(AutoMuon(total_steps=3), WEIGHTS).steps(SERIES[:3])
    run.optimizer.finalize_variable_values(run.variables)
    with pytest.warns(UserWarning, match="4 updates.*total_steps=3"):
        run.step(SERIES[3]).optimizer.finalize_variable_values(run.variables)
    run.step(SERIES[4]).optimizer.finalize_variable_values(run.variables)


def test_another_length_starts_its_schedule_anew():
    first = Run(exact(total_steps=3), WEIGHTS).steps(SERIES[:3])
    second = Run(exact(total_steps=50), first.weights)
    second.optimizer.load_own_variables(saved_state(first.optimizer))
    state = saved_state(second.step(SERIES[3]).optimizer)
    assert state["clock.auto_muon.count"] == 1
    assert state["clock.auto_adam.beta_1_power"] == pytest.approx(0.7**4)


def test_an_older_remainder_may_come_before_its_weight():
    """The look for pretrained weights listens to that weight too."""
    run = Run(AutoMuon(), [np.full(2, 64.0)], "bfloat16")
    (remainder,) = (v for v in run.optimizer.variables if "remainder" in v.name)
    remainder.assign(np.full(2, 2.0**-9, "float32"))
    run.variables[0].assign(run.tensor(np.ones(2)))
    assert array(remainder).tolist() == [2**14] * 2  # A quarter of 2**-7.


def test_a_rate_of_0_moves_nothing():
    run = Run(AutoMuon(), WEIGHTS).steps(SERIES[:3])
    before, run.optimizer.learning_rate = run.weights, 0.0
    assert_same(run.steps(SERIES[3:]).weights, before)


def test_weights_that_are_set_take_effect():
    """As when `EarlyStopping` restores the best ones, and training goes on."""
    moved, still = (
        Run(exact(weight_decay=0), WEIGHTS).steps(SERIES[:3]) for _ in "ab"
    )
    for variable in moved.variables:
        variable.assign(array(variable) + 0.125)
    moved.start, still.start = moved.weights, still.weights
    for run in (moved, still):
        run.steps(SERIES[3:])
    assert_close(moved.updates, still.updates, 1e-3)


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_adam_rate_warns_but_a_lowered_one_loads():
    with pytest.warns(UserWarning, match="no Adam rate"):
        optimizer = AutoMuon(1e-3)
    copy = AutoMuon.from_config(optimizer.get_config())
    assert array(copy.learning_rate) == pytest.approx(1e-3)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("total_steps", 0),
        ("total_steps", 2**24),
        ("total_steps", 2.5),
        ("strip_width", "wide"),
        ("strip_width", 0),
        ("pretrained", None),
        ("pretrained", 1),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        AutoMuon(**{name: value})


def test_coupled_decay_is_off_unless_it_is_given():
    run = Run(exact(weight_decay_mode="clip_then_decay"), WEIGHTS)
    assert_close(
        run.steps(SERIES).updates, train(auto_muon, WEIGHTS, SERIES, 1)
    )


def test_groups_of_other_rules_keep_their_own_rates():
    auto = Run(exact(groups=[Group("w1", rule="sgd")]), WEIGHTS)
    assert_close(auto.step(SERIES[0]).updates[1:], [-0.01 * SERIES[0][1]])
    group = Group("w0", rule="auto_muon", options={"ns_dtype": "float32"})
    adam = Run(AdamW(1e-3, groups=[group]), WEIGHTS).steps(SERIES)
    assert_close(adam.updates[:1], train(auto_muon, WEIGHTS, SERIES, 1, 1)[:1])


def regression(case):
    """Inputs, targets and a model. A linear function explains the targets."""
    (x,) = normal([(512, 4)], 0)
    y = x @ np.array([[1], [-2], [0], [0.5]], "float32")
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(16, "relu"), layers.Dense(1)]
    if case == "targets":
        y = 5e4 + 1e4 * y
    elif case == "inputs":
        x = 100 + 30 * x
    elif case == "zeros":
        stack[1] = layers.Dense(1, kernel_initializer="zeros")
    elif case == "tiny":
        stack = [layers.Dense(1), layers.Dense(1)]
    elif case == "dead":
        biases = keras.initializers.Constant(np.tile([-1e3, 0], 8))
        stack[0] = layers.Dense(16, "relu", bias_initializer=biases)
    return x, y, keras.Sequential([keras.Input((4,)), *stack])


@pytest.mark.slow
@pytest.mark.backend("jax")
@pytest.mark.parametrize("case", ["targets", "inputs", "zeros", "tiny", "dead"])
def test_it_learns_from_what_users_bring(case):
    x, y, model = regression(case)
    model.compile(AutoMuon(), "mse")
    model.fit(x, y, batch_size=8, epochs=15, verbose=0)
    assert model.evaluate(x, y, verbose=0) < 0.02 * y.var()


@pytest.mark.slow
def test_fit_with_callbacks_and_then_again():
    x, y, model = regression("plain")
    model.compile(AutoMuon(), "mse")
    never = {"monitor": "loss", "min_delta": 1e9}
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=2, **never),
        keras.callbacks.EarlyStopping(
            patience=2, restore_best_weights=True, **never
        ),
    ]
    first = model.fit(x, y, epochs=9, callbacks=callbacks, verbose=0).history
    assert len(first["loss"]) == 3 and model.optimizer.learning_rate == 0.5
    second = model.fit(x, y, epochs=12, verbose=0).history
    assert second["loss"][-1] < 0.02 * y.var()
    assert saved_state(model.optimizer)["clock.auto_muon.count"] == 15 * 16
