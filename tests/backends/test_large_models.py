"""What changes once a model is larger than a chunk, and what must not."""

import keras
import numpy as np
import pytest

import keras_optim
from keras_optim._backends import BACKEND as ENGINE
from tests.cases import CASES
from tests.cases import make
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.references import rules
from tests.references.step import train


@pytest.fixture
def chunks_of(monkeypatch):
    def set_size(size):
        monkeypatch.setattr(ENGINE, "chunk_size", lambda device: size)

    return set_size


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("Adadelta", "float32", {}),
        ("RMSprop", "float32", {"weight_decay_mode": "cautious"}),
        ("RowwiseAdagrad", "float32", {}),
        ("SOAP", "float32", {}),
        ("SOAPMuon", "float32", {}),
        ("Muon", "bfloat16", {"gradient_accumulation_steps": 2}),
        ("AdamW", "float16", {"state_dtype": "bfloat16", "lazy": True}),
    ],
)
def test_small_chunks_give_the_result_of_large_ones(
    name, dtype, options, chunks_of
):
    shapes = CASES[name].shapes
    weights, series = normal(shapes, 0), gradient_series(shapes, 4)
    updates = []
    for size in (2**20, 8):
        chunks_of(size)
        run = Run(make(name, **options), weights, dtype).steps(series)
        updates.append(run.updates)
    assert all(update.any() for update in updates[0])
    assert_close(*updates, CASES[name].tolerance)


@pytest.mark.all_cases
@pytest.mark.parametrize("side", [96, 300])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"clipnorm": 1, "use_ema": True}),
        ("Ftrl", {}),
        ("Lion", {}),
        ("RMSprop", {"momentum": 0}),
        ("ScheduleFreeAdamW", {}),
    ],
)
def test_the_order_of_writes_changes_no_result(name, options, side, chunks_of):
    shapes = [(side, side)] * 3
    weights, series = normal(shapes, 0), gradient_series(shapes, 4)
    series[1][2][5, 5] = np.nan
    plain = Run(make(name, fast_path=False, **options), weights).steps(series)
    chunks_of(96 * 96)
    run = Run(make(name, **options), weights).steps(series)
    assert_close(run.updates, plain.updates)


class LooseRule(keras_optim.rules.Rule):
    """Returns numbers for its clock, and its tensors in another type."""

    scope = "entry"
    clock = {"gain": 0.0, "bonus": 0.0}

    def slots(self, view):
        return {"latest": keras_optim.rules.Slot("signed")}

    def tick(self, clock, hyper):
        total = clock["gain"] + clock["bonus"]
        return {"gain": 2, "bonus": np.float32(1), "total": total}

    def update(self, weight, gradient, state, hyper, view):
        latest = keras.ops.cast(gradient, "float16")
        return (1 + hyper.total) * gradient, {"latest": latest}

    def project(self, weight, state, hyper, view):
        return keras.ops.cast(weight, "float16")


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("shared_clock", [True, False])
def test_a_rule_s_results_may_have_other_types_than_its_state(
    shared_clock, fast_path, chunks_of
):
    rule = type("Clocked", (LooseRule,), {"shared_clock": shared_clock})

    @keras_optim.rules.register("loose", rule)
    class Loose(keras_optim.rules.Optimizer):
        pass

    chunks_of(96 * 96)
    # Small whole numbers are exact in float16.
    weights, grads = (
        [np.round(4 * x) for x in normal([(96, 96)] * 3, seed)]
        for seed in (0, 1)
    )
    optimizer = Loose(learning_rate=0.1, fast_path=fast_path)
    run = Run(optimizer, weights).steps([grads, grads])
    assert_close(run.updates, [-(1 + 4) * g for g in grads])


@pytest.mark.parametrize("size", [1.0, 1e30])
def test_the_norm_of_many_small_gradients(size):
    shapes = [(3, 2)] * 11 + [(2, 3), (300, 300)]
    weights, series = normal(shapes, 0), gradient_series(shapes, 1, size)
    series[0][-1] /= 300
    run = Run(keras_optim.SGD(100, global_clipnorm=1), weights).steps(series)
    truth = train(rules.sgd, weights, series, 100, global_clipnorm=1)
    assert_close(run.updates, truth)
    norm = np.sqrt(sum(np.sum(g.astype("float64") ** 2) for g in series[0]))
    assert_close([array(run.optimizer._gradient_norm)], [norm])
    for place in (0, 7, 10):
        grads = normal(shapes, 1)
        grads[place][2, 1] = np.inf
        run.step(grads)
    assert run.skipped == 3


def test_large_and_small_gradients_are_each_clipped_by_their_own_norm():
    shapes = [(3, 2), (300, 300), (3, 2), (70_000,), (5,)]
    weights = [np.zeros(shape, "float32") for shape in shapes]
    series = gradient_series(shapes, 1)
    run = Run(keras_optim.SGD(1, clipnorm=0.1), weights).steps(series)
    assert_close(
        run.updates, train(rules.sgd, weights, series, 1, clipnorm=0.1)
    )


@pytest.mark.backend("torch")
@pytest.mark.parametrize("form", ["transposed", "bfloat16"])
def test_fused_adam_with_gradients_that_it_cannot_read_in_place(form):
    weights = normal([(4, 6), (4, 6)], 0)
    grads = [np.round(4 * g) for g in normal([(4, 6), (4, 6)], 1)]
    run = Run(keras_optim.AdamW(0.1, 0, epsilon=0.5), weights)
    first, second = map(run.tensor, grads)
    odd = second.T.contiguous().T if form == "transposed" else second.bfloat16()
    run.optimizer.apply([first, odd])
    assert_close(
        run.updates, train(rules.adam, weights, [grads], 0.1, epsilon=0.5)
    )
