"""Optimizers that users write with `keras_optim.rules`."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_optim
from keras_optim import SGD
from keras_optim import Group
from keras_optim import rules
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import assert_same
from tests.helpers import float64_enabled
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import saved_state
from tests.lars import LARS
from tests.lars import LarsRule
from tests.lars import lars
from tests.references import rules as references
from tests.references.step import train

SHAPES = [(32, 40), (32, 40), (32, 40), (7,), (7,)]
WEIGHTS, SERIES = normal(SHAPES, 0), gradient_series(SHAPES, 6)


def optimizer_of(rule, name="mine"):
    @rules.register(name, rule)
    class Mine(rules.Optimizer):
        def __init__(self, learning_rate=0.1, **kwargs):
            super().__init__(**rules.passed(locals()))

    return Mine


def rule_with(**members):
    def update(self, weight, gradient, state, hyper, view):
        return hyper.learning_rate * gradient, state

    return type("MyRule", (rules.Rule,), {"update": update} | members)


def test_lars_equals_the_reference(fast_path):
    options = {"weight_decay": 0.1, "global_clipnorm": 1.0}
    run = Run(LARS(0.1, fast_path=fast_path, **options), WEIGHTS).steps(SERIES)
    assert_close(run.updates, train(lars, WEIGHTS, SERIES, 0.1, **options))


def test_lars_with_8_bit_state_and_an_average_resumes():
    def start(weights):
        options = {"state_dtype": "sfp8", "use_ema": True, "ema_momentum": 0.5}
        return Run(LARS(0.1, **options), weights)

    first = start(WEIGHTS).steps(SERIES[:3])
    second = start(first.weights)
    second.optimizer.load_own_variables(saved_state(first.optimizer))
    assert (
        second.steps(SERIES[3:]).snapshot()
        == first.steps(SERIES[3:]).snapshot()
    )
    assert saved_state(first.optimizer)["0.momentum"].dtype == "uint8"

    path = [train(lars, WEIGHTS, SERIES[: t + 1], 0.1) for t in range(6)]
    shares = [0.5**5, *(0.5 ** (6 - t) for t in range(1, 6))]
    average = [sum(map(np.multiply, shares, x)) for x in zip(*path)]
    # Three mantissa bits leave an error of 3% in the momentum of each step.
    assert_close(first.updates, path[-1], 0.05)
    with first.optimizer.averaged_weights():
        assert_close(first.updates, average, 0.05)
        assert_close(first.updates[3:], average[3:])  # These stay in float32.


def test_lars_as_the_rule_of_a_group_in_a_saved_model(tmp_path):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    group = Group("kernel", rule="lars", options={"momentum": 0.5})
    model.compile(SGD(0.1, groups=[group]), "mse")
    start, series = model.get_weights(), gradient_series([(4, 3), (3,)], 4)
    for grads in series:
        model.optimizer.apply(list(map(ops.array, grads)), model.weights)
        model.save(tmp_path / "model.keras")
        model = keras.saving.load_model(tmp_path / "model.keras")
    updates = list(map(np.subtract, model.get_weights(), start))
    assert_close(
        updates[:1],
        train(lars, start[:1], [g[:1] for g in series], 0.1, momentum=0.5),
    )
    assert_close(
        updates[1:],
        train(references.sgd, start[1:], [g[1:] for g in series], 0.1),
    )


def test_check_passes_lars():
    assert rules.check(LARS, momentum=0.5) is None


@pytest.mark.parametrize("scope", ["entry", "row", "matrix"])
def test_check_catches_a_norm_in_a_narrow_scope(scope):
    rule = type("Narrow", (LarsRule,), {"scope": scope})
    narrow = rules.register("narrow", rule)(type("NarrowLars", (LARS,), {}))
    with pytest.raises(AssertionError, match=f"scope='{scope}'.*wider scope"):
        rules.check(narrow, fast_path=False)


def test_check_catches_state_outside_the_slots():
    def update(self, weight, gradient, state, hyper, view):
        self.calls = getattr(self, "calls", 0) + 1
        return self.calls * gradient, {}

    with pytest.raises(AssertionError, match="resume: .*in slots"):
        rules.check(optimizer_of(rule_with(update=update)), fast_path=False)


def test_a_slot_may_have_any_name(fast_path):
    names = ["average", "weight", "remainder", "a.b/c", "count"]

    def update(self, weight, gradient, state, hyper, view):
        new = {
            k: x + (i + 1) * gradient for i, (k, x) in enumerate(state.items())
        }
        return hyper.learning_rate * hyper.count * sum(new.values()), new

    rule = rule_with(
        slots=lambda self, view: dict.fromkeys(names, rules.Slot()),
        update=update,
        clock={"count": 0.0},
        shared_clock=False,
        tick=lambda self, clock, hyper: {"count": clock["count"] + 1},
    )

    def start(weights):
        make = optimizer_of(rule)
        return Run(make(use_ema=True, fast_path=fast_path), weights)

    first = start([np.zeros(3)]).step([np.ones(3)])
    second = start(first.weights)
    second.optimizer.load_own_variables(saved_state(first.optimizer))
    assert_close(second.step([np.ones(3)]).weights, [np.full(3, -1.5 - 6.0)])


def test_a_rule_may_own_its_decay_and_project(fast_path):
    rule = rule_with(
        scope="entry",
        owns_decay=True,
        update=lambda self, w, g, state, hyper, view: (
            g + 2 * hyper.decay * w,
            {},
        ),
        project=lambda self, w, state, hyper, view: ops.clip(w, -1, 1),
    )
    optimizer = optimizer_of(rule)(weight_decay=0.5, fast_path=fast_path)
    run = Run(optimizer, WEIGHTS).step(SERIES[0])
    assert_close(
        run.weights,
        [np.clip(0.9 * w - g, -1, 1) for w, g in zip(WEIGHTS, SERIES[0])],
    )


def test_a_slot_may_start_from_the_weight_and_be_evaluated(fast_path):
    rule = rule_with(
        slots=lambda self, view: {"start": rules.Slot(initial="weight")},
        evaluation_weight=lambda self, w, state, hyper: (
            (w + state["start"]) / 2
        ),
    )
    run = Run(optimizer_of(rule)(fast_path=fast_path), [np.zeros(3)])
    run.variables[0].assign(np.full(3, 4.0))  # As `load_weights` after build.
    run.steps([[np.ones(3)]] * 2)
    with run.optimizer.averaged_weights():
        assert_close(run.weights, [np.full(3, 3.9)])
    assert_close(run.weights, [np.full(3, 3.8)])


def test_a_rule_may_hand_back_its_inputs(fast_path):
    rule = rule_with(
        slots=lambda self, view: {"last": rules.Slot(), "older": rules.Slot()},
        update=lambda self, w, g, state, hyper, view: (
            state["older"],
            {"last": w, "older": state["last"]},
        ),
    )
    run = Run(optimizer_of(rule)(fast_path=fast_path), [np.ones(3)])
    assert_same(run.steps([[np.ones(3)]] * 4).weights, [np.full(3, -1.0)])


@pytest.mark.parametrize(
    ("members", "error", "message"),
    [
        (
            {"update": lambda s, w, g, *_: (g, {"m": g})},
            ValueError,
            "its slots",
        ),
        ({"update": lambda s, w, g, *_: (g[:, None], {})}, ValueError, "shape"),
        (
            {"update": lambda s, w, g, _, hyper, v: (hyper.beta * g, {})},
            AttributeError,
            "no `beta`.*rules.Hyper",
        ),
        ({"lazy": True}, ValueError, "must be 'entry' or 'row'"),
        (
            {
                "scope": "entry",
                "slots": lambda *_: {"m": rules.Slot(shape=(77,))},
            },
            ValueError,
            "the weight's shape",
        ),
    ],
)
def test_a_faulty_rule_fails_at_build(members, error, message):
    optimizer = optimizer_of(rule_with(**members))()
    with pytest.raises(error, match=message):
        optimizer.build([keras.Variable(np.ones(3, "float32"))])
    assert not optimizer.built and len(optimizer.variables) == 4


@pytest.mark.parametrize(
    ("name", "rule", "message"),
    [
        ("adam", LarsRule, "none that keras_optim uses"),
        ("My rule", LarsRule, "snake case"),
        ("mine", LARS, "a subclass of `rules.Rule`"),
        ("mine", rule_with(scope="element"), "must be one of 'entry'"),
    ],
)
def test_bad_registration(name, rule, message):
    with pytest.raises(ValueError, match=message):
        rules.register(name, rule)


def test_a_class_without_a_rule_is_refused():
    with pytest.raises(TypeError, match="rules.register"):
        type("Bare", (rules.Optimizer,), {})(learning_rate=0.1)


def test_a_rate_in_the_place_of_the_name_is_explained():
    bare = type("Bare", (rules.Optimizer,), {})
    with pytest.raises(ValueError, match=r"name.*`learning_rate=`.*0\.1"):
        rules.register("bare", LarsRule)(bare)(0.1)


def test_a_saved_rule_that_is_not_registered_is_named():
    config = Run(SGD(), [np.ones(3)]).optimizer.get_config()
    config["resolved_routing"]["routes"][0]["rule"] = "gone"
    with pytest.raises(ValueError, match="'gone', which is not registered"):
        Run(SGD.from_config(config), [np.ones(3)])


def test_the_package_s_own_optimizers_pass_the_check():
    assert rules.check(keras_optim.Muon, normuon=True) is None


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_once_changes_no_value(dtype):
    values = np.array([-0.0, 1 / 3, -3e38, 2e-38, np.inf, -np.inf], dtype)
    with float64_enabled():
        result = array(rules.once(ops.convert_to_tensor(values, dtype)))
    assert result.astype(dtype).tobytes() == values.tobytes()
