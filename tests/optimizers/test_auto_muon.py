"""AutoMuon's schedule, and what users bring to it."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_optim import AdamW
from keras_optim import AutoMuon
from keras_optim import Group
from keras_optim import rules
from keras_optim.schedules import WarmupStableDecay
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
    truth = train(auto_muon, WEIGHTS, series, 1e-3, total_steps=total_steps)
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
    optimizer = exact(0.008, model=model, **{"pretrained": False} | options)
    for grads in series:
        grads[3][:, 0] *= 500
        optimizer.apply(list(map(keras.ops.array, grads)), model.weights)
    for i, role in enumerate(["table", "hidden", "vector", "head"]):
        own = [grads[i : i + 1] for grads in series]
        how = {"role": role, "per_example": True} | options
        truth = train(auto_muon, [starts[i]], own, 0.008, **how)
        assert_close([array(model.weights[i]) - starts[i]], truth, 1e-3)


@pytest.mark.backend("torch")
def test_it_passes_the_check_for_users_rules():
    assert rules.check(AutoMuon, total_steps=10, pretrained=False) is None


@pytest.mark.parametrize(
    ("shape", "units", "width"),
    [((520,), 530, 64), ((512,), 530, None), ((2, 520), 530, None)],
)
def test_only_wide_layers_that_see_one_row_get_strips(shape, units, width):
    hidden = layers.Dense(units, use_bias=False)
    model = keras.Sequential([keras.Input(shape), hidden, layers.Dense(1)])
    start = array(hidden.kernel)
    (grads,) = gradient_series([w.shape for w in model.weights], 1)
    optimizer = exact(0.05, model=model)
    optimizer.apply(list(map(keras.ops.array, grads)), model.weights)
    how = {"strip_width": width, "per_example": len(shape) == 1}
    truth = train(auto_muon, [start], [grads[:1]], 0.05, **how)
    assert_close([array(hidden.kernel) - start], truth, 1e-3)


def test_a_known_length_keeps_no_average():
    sizes = [
        sum(array(v).size for v in Run(optimizer, WEIGHTS).optimizer.variables)
        for optimizer in (AutoMuon(), AutoMuon(total_steps=9))
    ]
    # Each of the two rules also has three numbers for its brake.
    assert sizes[0] - sizes[1] == sum(w.size for w in WEIGHTS) + 6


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


def test_a_rate_of_0_moves_nothing():
    run = Run(AutoMuon(), WEIGHTS).steps(SERIES[:3])
    before, run.optimizer.learning_rate = run.weights, 0.0
    assert_same(run.steps(SERIES[3:]).weights, before)


@pytest.mark.parametrize("how", ["rate", "group"])
def test_at_a_tiny_rate_the_model_moves_no_further_than_its_steps(how):
    run = Run(AutoMuon(groups=[Group("*", name="all")]), WEIGHTS)
    for _ in range(30):  # A steady gradient puts z far ahead of the average.
        run.compiled_step(SERIES[0])
    if how == "rate":
        run.optimizer.learning_rate = 1e-6
    else:
        run.optimizer.set_group("all", learning_rate_scale=1e-3)
    run.start = run.weights
    for _ in range(30):
        run.compiled_step(SERIES[0])
    for update, size in zip(run.updates, (0.057 / 32**0.5, 0.02)):
        assert 0 < np.sqrt(np.mean(update**2)) < 1.5 * 30 * 1e-3 * size


@pytest.mark.parametrize(
    "rate",
    [1e-3, keras.optimizers.schedules.CosineDecay(1e-3, 10**6), lambda: 1e-3],
    ids=["number", "schedule", "callable"],
)
def test_adam_s_default_rate_gives_the_default_steps(rate):
    default = Run(exact(), WEIGHTS).steps(SERIES).updates
    assert_close(Run(exact(rate), WEIGHTS).steps(SERIES).updates, default)


@pytest.mark.parametrize(
    ("options", "shrinks"),
    [
        ({}, 2 / 700),
        ({"weight_decay": 1e-4}, 2 / 700 + 1e-7),
        ({"weight_decay": 0.5, "decay_scale": 3.0}, 6 / 700 + 5e-4),
        ({"weight_decay": 0.5, "pretrained": True}, 5e-4),
        ({"groups": [Group("w0", weight_decay=0.5)]}, 2 / 700 + 5e-4),
        ({"groups": [Group("w0", weight_decay=0)], "weight_decay": 0.5}, 0),
        ({"groups": [Group("w0", name="spared", weight_decay=0)]}, 0),
    ],
)
def test_weight_decay_comes_on_top_of_its_own(options, shrinks):
    optimizer = AutoMuon(total_steps=9, **{"pretrained": False} | options)
    run = Run(optimizer, [np.ones(shape) for shape in SHAPES])
    matrix, bias = run.step([np.zeros(shape) for shape in SHAPES]).updates
    assert matrix == pytest.approx(-shrinks, abs=1e-7) and not bias.any()


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": 9000},
        {"learning_rate": 1.0},
        {"learning_rate": np.array(0.5)},
        {"learning_rate": WarmupStableDecay(1.0, 1000, warmup_steps=100)},
        {"groups": [Group("w0", options={"learning_rate": 0.5})]},
    ],
)
def test_a_multiplier_is_refused_as_a_rate(options):
    with pytest.raises(
        ValueError, match="Adam's units.*multiply that by 0.001"
    ):
        AutoMuon(**options)


@pytest.mark.parametrize("into_the_variable", [False, True])
def test_a_large_rate_that_is_assigned_warns_once_and_loads(into_the_variable):
    run = Run(AutoMuon(0.05), WEIGHTS)
    with pytest.warns(UserWarning, match="Adam's units") as caught:
        for rate in (0.125, 0.25):
            if into_the_variable:
                run.optimizer.learning_rate.assign(rate)
            else:
                run.optimizer.learning_rate = rate
            run.optimizer.finalize_variable_values(run.variables)
    assert [w.category for w in caught].count(UserWarning) == 1
    copy = AutoMuon.from_config(run.optimizer.get_config())
    assert array(copy.learning_rate) == 0.25


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("total_steps", 0, "an integer >= 1 .*, or None"),
        ("total_steps", 2**24, "an integer"),
        ("total_steps", 2.5, "an integer"),
        ("strip_width", "64", "an integer >= 1, or 'auto' or None"),
        ("strip_width", 0, "an integer >= 1, or 'auto' or None"),
        ("pretrained", None, "'auto', True, False, or .*pattern"),
        ("pretrained", 1, "'auto', True, False, or .*pattern"),
        ("decay_scale", -1, "a finite number >= 0"),
    ],
)
def test_a_bad_argument_is_named_with_all_that_it_takes(name, value, allowed):
    with pytest.raises(ValueError, match=f"`{name}` must be {allowed}"):
        AutoMuon(**{name: value})


def test_a_whole_float_is_a_count():
    steps = AutoMuon(total_steps=1e4).get_config()["total_steps"]
    assert steps == 10_000 and isinstance(steps, int)


def test_its_own_decay_stays_under_a_coupled_mode():
    run = Run(exact(weight_decay_mode="clip_then_decay"), WEIGHTS)
    assert_close(
        run.steps(SERIES).updates, train(auto_muon, WEIGHTS, SERIES, 1e-3)
    )


def test_groups_of_other_rules_keep_their_own_rates():
    auto = Run(exact(groups=[Group("w1", rule="sgd")]), WEIGHTS)
    assert_close(auto.step(SERIES[0]).updates[1:], [-0.01 * SERIES[0][1]])
    group = Group("w0", rule="auto_muon", options={"ns_dtype": "float32"})
    adam = Run(AdamW(1e-3, groups=[group]), WEIGHTS).steps(SERIES)
    assert_close(adam.updates[:1], train(auto_muon, WEIGHTS, SERIES, 1e-3)[:1])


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
    elif case == "mixed inputs":
        x = x * np.array([1, 1, 20, 3], "float32")
    elif case == "collinear":
        x = np.hstack([x, x, x[:, :1] - x[:, 1:2], 0 * x])
    elif case == "zeros":
        stack[1] = layers.Dense(1, kernel_initializer="zeros")
    elif case == "tiny":
        stack = [layers.Dense(1), layers.Dense(1)]
    elif case == "dead":
        biases = keras.initializers.Constant(np.tile([-1e3, 0], 8))
        stack[0] = layers.Dense(16, "relu", bias_initializer=biases)
    return x, y, keras.Sequential([keras.Input(x.shape[1:]), *stack])


@pytest.mark.slow
@pytest.mark.backend("jax")
@pytest.mark.parametrize(
    "case",
    ["targets", "inputs", "mixed inputs", "collinear", "zeros", "tiny", "dead"],
)
def test_it_learns_from_what_users_bring(case):
    x, y, model = regression(case)
    model.compile(AutoMuon(), "mse")
    model.fit(x, y, batch_size=8, epochs=15, verbose=0)
    assert model.evaluate(x, y, verbose=0) < 0.02 * y.var()


@pytest.mark.slow
@pytest.mark.backend("jax")
@pytest.mark.parametrize("total_steps", [None, 960])
def test_large_targets_are_learned_at_ten_times_the_rate(total_steps):
    x, y, model = regression("targets")
    model.compile(AutoMuon(0.01, total_steps=total_steps), "mse")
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
    assert len(
        first["loss"]
    ) == 3 and model.optimizer.learning_rate == np.float32(5e-4)
    second = model.fit(x, y, epochs=12, verbose=0).history
    assert second["loss"][-1] < 0.02 * y.var()
    assert saved_state(model.optimizer)["clock.auto_muon.count"] == 15 * 16
