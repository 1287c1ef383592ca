"""How AutoMuon answers to the size of gradients, over time and by input."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_optim import AutoMuon
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import assert_same
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import saved_state
from tests.references.auto_muon import auto_muon
from tests.references.auto_muon import brake
from tests.references.step import train

pytestmark = pytest.mark.all_cases
SHAPES = [(6, 4), (4,)]
WEIGHTS = normal(SHAPES, 0, 0.01)


def exact(*args, **options):
    return AutoMuon(*args, ns_dtype="float32", **options)


def scaled(sizes):
    series = gradient_series(SHAPES, len(sizes))
    return [[g * size for g in grads] for grads, size in zip(series, sizes)]


def run_of(series, weights=WEIGHTS, optimizer=None):
    run = Run(optimizer or exact(), weights)
    step = run.step if keras.backend.backend() == "torch" else run.compiled_step
    for grads in series:
        step(grads)
    return run


def test_the_brake_equals_the_reference_and_resumes():
    """The gradients fall, with zeros and an outlier on the way."""
    sizes = [0, 1, 1, 0, 1, 1e6, *0.8 ** np.arange(60), 0, 1, 1]
    factors = [brake(sizes[:t]) for t in range(len(sizes))]
    assert min(factors) == 0.05 and sum(0.1 < x < 0.9 for x in factors) > 5
    series = scaled(sizes)
    whole = run_of(series)
    assert_close(whole.updates, train(auto_muon, WEIGHTS, series, 1e-3))
    first, optimizer = run_of(series[:28]), exact()
    optimizer.load_own_variables(saved_state(first.optimizer))
    second = run_of(series[28:], first.weights, optimizer)
    assert_same(second.weights, whole.weights)


@pytest.mark.parametrize("odd", [0, 1e-12, 1e12])
def test_one_odd_gradient_does_not_brake_a_run(odd):
    run = run_of(scaled([1] * 20 + [odd] + [1] * 40))
    state = saved_state(run.optimizer)
    recent, usual = (
        state[f"clock.auto_muon.log_{x}_norm"] for x in ("recent", "usual")
    )
    assert np.exp(recent - usual) > 0.6


def moves(rows, **options):
    """A Dense kernel's update and its reference, under gradients so scaled."""
    stack = [layers.Dense(12, use_bias=False), layers.Dense(1, use_bias=False)]
    model = keras.Sequential([keras.Input((len(rows),)), *stack])
    starts = normal([w.shape for w in model.weights], 0, 0.01)
    model.set_weights(starts)
    series = gradient_series([w.shape for w in model.weights], 3)
    optimizer = exact(0.05, model=model, pretrained=False, **options)
    for grads in series:
        grads[0] *= np.array(rows, "float32")[:, None]
        optimizer.apply(list(map(keras.ops.array, grads)), model.weights)
    own = [grads[:1] for grads in series]
    truth = train(auto_muon, starts[:1], own, 0.05, per_example=True)
    return array(model.weights[0]) - starts[0], truth[0]


@pytest.mark.parametrize(
    "rows",
    [[1, 1, 20, 0], [0, 0, 0, 0], [1e-9, 1e-8, 0, 1e-9], [1e15, 1e16, 1e15, 0]],
    ids=["mixed", "zero", "tiny", "huge"],
)
def test_each_input_s_steps_equal_the_reference(rows, fast_path):
    update, truth = moves(rows, fast_path=fast_path)
    assert_close([update], [truth], 1e-3)


def test_a_large_input_gets_small_steps_under_8_bit_state_too():
    update, truth = moves([1, 1, 1, 20], state_dtype="softsign8")
    sizes = np.linalg.norm(update, axis=1)
    assert 2.5 * sizes[3] < min(sizes[:3])
    assert_close([update], [truth], 0.1)


def test_a_shallow_model_of_known_length_takes_larger_steps():
    def size(depth, **options):
        run = Run(AutoMuon(**options), normal([(64, 4)] * depth, 0))
        return saved_state(run.optimizer)["0.step_size"] / (0.057 / 8)

    assert size(2, total_steps=9) == pytest.approx(6**0.2)
    assert size(2) == size(13, total_steps=9) == pytest.approx(1)
