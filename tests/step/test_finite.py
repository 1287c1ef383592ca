"""Finite input never gives a weight or state that is not finite."""

import inspect

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings
from hypothesis import strategies as st

import keras_optim
from keras_optim import SGD
from keras_optim import Adagrad
from keras_optim import AdamW
from keras_optim import Muon
from keras_optim._optimizers import muon_coefficients
from tests.cases import EXPORTED
from tests.cases import make
from tests.cases import swept
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import path_of
from tests.helpers import saved_state
from tests.references import rules

LARGEST = float(np.finfo("float32").max)
SIZES = [0, 1e-42, 1e-25, 1e-12, 1, 1e9, 1e16, 9e17, 1e21, 1e29, 1e35, LARGEST]
# A size for all entries, and one for a single entry.
TENSOR = st.tuples(st.sampled_from(SIZES), st.sampled_from(SIZES))
SHAPES = [(32, 32), (3,)]
OPTIONS = {
    None: {"weight_decay_mode": "clip_then_decay", "use_ema": True},
    "bfloat16": {"global_clipnorm": 1e39, "gradient_accumulation_steps": 2},
    "sfp8": {},
}


def filled(sizes):
    tensors = [np.sign(x) * np.float32(sizes[0]) for x in normal(SHAPES, 0)]
    for x in tensors:
        x.flat[1] = -sizes[1]
    return tensors


def assert_finite(run):
    for variable in run.variables + run.optimizer.variables:
        values = array(variable).astype("float64")
        assert np.isfinite(values).all(), variable.name


@pytest.mark.filterwarnings("ignore:.* has skipped its last")
@pytest.mark.parametrize("state_dtype", OPTIONS)
@pytest.mark.parametrize("name", EXPORTED)
def test_any_finite_weights_and_gradients(name, state_dtype):
    optimizer = make(name, state_dtype=state_dtype, **OPTIONS[state_dtype])
    run = Run(optimizer, normal(SHAPES, 0))

    @settings(max_examples=30, deadline=None, derandomize=True, database=None)
    @given(weights=TENSOR, series=st.lists(TENSOR, min_size=3, max_size=3))
    def check(weights, series):
        optimizer.reset_state()
        for variable, value in zip(run.variables, filled(weights)):
            variable.assign(value)
        assert_finite(run.steps(map(filled, series)).step(filled((1, 1))))

    check()


def with_entry(size, shape=(1000, 16), rest=1.0):
    gradient = np.full(shape, rest)
    gradient[3, 5] = size
    return [gradient]


@pytest.mark.parametrize(
    ("name", "options", "size", "count"),
    [
        ("AdamW", {"state_dtype": "sfp8"}, 1e21, 1),
        ("Muon", {}, 2e38, 1),
        (
            "SGD",
            {"global_clipnorm": 1, "gradient_accumulation_steps": 4},
            1e38,
            4,
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.* has skipped its last")
def test_a_gradient_that_would_overflow_is_skipped(name, options, size, count):
    spiked, calm = (
        Run(make(name, **options), normal([(1000, 16)], 0)) for _ in range(2)
    )
    spiked.steps([with_entry(size)] * count)
    for run in (spiked, calm):
        run.steps([with_entry(1)] * count)
    assert spiked.snapshot() == calm.snapshot() and spiked.skipped == count


def test_a_sum_of_squares_saturates():
    run = Run(Adagrad(), [np.zeros(1)]).steps([[[9e17]]] * 450)
    assert_finite(run)
    assert run.skipped == 0


def test_a_16_bit_weight_saturates():
    run = Run(SGD(1e3), [np.full(2, 6e4)], "float16").step([[-1e3, 1e3]])
    assert run.weights[0].tolist() == [65504, -65504]


@pytest.mark.parametrize("name", [x for x in EXPORTED if x != "RMSprop"])
def test_epsilon_0_leaves_an_entry_without_gradient_alone(name):
    arguments = inspect.signature(getattr(keras_optim, name)).parameters
    options = {key: 0 for key in arguments if key in ("epsilon", "epsilon_1")}
    options |= {key: 0 for key in arguments if key.startswith("initial_acc")}
    run = Run(
        make(name, weight_decay=0, **options), [np.zeros(2), np.zeros((2, 2))]
    )
    run.steps([[[0, 1], np.zeros((2, 2))]] * 2)
    assert_finite(run)
    assert run.updates[0][0] == 0 > run.updates[0][1]
    assert not run.updates[1].any()


@pytest.mark.parametrize("clip", ["clipnorm", "global_clipnorm", "clipvalue"])
def test_a_limit_beyond_float32_clips_nothing(clip):
    run = Run(SGD(0.5, **{clip: 1e39}), [np.zeros(2)]).step([[3, 4]])
    assert run.updates[0].tolist() == [-1.5, -2]


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": lambda: float("nan")},
        {"weight_decay": lambda: keras.ops.convert_to_tensor(np.inf)},
        {"beta_1": lambda: 1.0},
    ],
)
def test_a_function_that_leads_to_nan_skips_the_step(options):
    run = Run(AdamW(**options), [np.ones(2)])
    before = run.snapshot()
    assert run.step([np.ones(2)]).snapshot() == before and run.skipped == 1


def test_coefficients_that_diverge_are_refused():
    with pytest.raises(ValueError, match="muon_b.*stay below 10"):
        Muon(muon_b=4.775)
    with pytest.raises(ValueError, match="ns_coefficients.*stay below 10"):
        Muon(ns_coefficients=[(3, 1, 1)] * 3)


def test_a_table_with_no_room_for_rounding_runs_in_float32():
    table = muon_coefficients._POLAR_EXPRESS
    run = Run(
        Muon(1, weight_decay=0, ns_coefficients=table), [np.zeros((8, 32))]
    )
    gradient = np.ones((8, 32)) + normal([(8, 32)], 0, 0.1)[0]
    truth = -rules.muon(gradient, {}, 1, table=table)
    assert_close(run.step([gradient]).updates, [truth], 0.02)
    assert "Newton-Schulz in float32" in path_of(run.optimizer)


@pytest.mark.parametrize("count", [None, 3])
def test_iterations_do_not_wrap(count):
    schedule = keras.optimizers.schedules.PolynomialDecay(9.0, 100, 1.0)
    run = Run(SGD(schedule, gradient_accumulation_steps=count), [np.zeros(1)])
    run.optimizer.variables[0].assign(2**31 - 2)
    run.steps([[[1.0]]] * 12)
    assert run.updates[0] == pytest.approx(-12 / (count or 1))
    assert array(run.optimizer.variables[0]) > 2**31 - 8


@pytest.mark.parametrize("name", swept())
def test_weights_without_entries(name):
    shapes = [(0, 3), (3, 0), (4, 4)]
    options = {"use_ema": True, "global_clipnorm": 1}
    series = gradient_series(shapes, 2)
    full = Run(make(name, **options), normal(shapes, 0)).steps(series)
    alone = Run(make(name, **options), full.start[2:])
    alone.steps([grads[2:] for grads in series])
    full.optimizer.load_own_variables(saved_state(full.optimizer))
    assert_close(full.updates[2:], alone.updates)
    assert full.updates[2].any()
