"""What every exported optimizer promises."""

import json

import keras
import numpy as np
import pytest

import keras_optim
from keras_optim import SparseRows
from tests.cases import CASES
from tests.cases import EXPORTED
from tests.cases import OWN_THEIR_DECAY
from tests.cases import make
from tests.cases import swept
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import float64_enabled
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import saved_state
from tests.references.step import train

every_optimizer = pytest.mark.parametrize("name", EXPORTED)
EVERYTHING = {
    "global_clipnorm": 2.0,
    "gradient_accumulation_steps": 2,
    "use_ema": True,
    "ema_overwrite_frequency": 3,
}


def expected(name, weights, series, variant=0, **options):
    case = CASES[name]
    options = {"weight_decay": 0.1} | case.variants[variant] | options
    return train(case.reference, weights, series, case.rate, **options)


@pytest.mark.all_cases
@pytest.mark.parametrize(
    ("name", "variant"),
    [(n, i) for n in EXPORTED for i in range(len(CASES[n].variants))],
)
def test_fast_path_and_plain_rule_equal_the_reference(name, variant):
    """One reference for all backends also makes them equal to each other."""
    case = CASES[name]
    weights, series = normal(case.shapes, 0), gradient_series(case.shapes, 6)
    fast, plain = (
        Run(make(name, variant, fast_path=x), weights).steps(series).updates
        for x in (True, False)
    )
    truth = expected(name, weights, series, variant)
    assert_close(fast, truth, case.tolerance)
    assert_close(plain, truth, case.tolerance)
    assert_close(fast, plain, case.tolerance)


@pytest.mark.parametrize("name", swept())
def test_cautious_decay(name, fast_path):
    if name in OWN_THEIR_DECAY:
        with pytest.raises(ValueError, match="cannot be 'cautious'"):
            Run(make(name, weight_decay_mode="cautious"), [np.ones(2)])
        return
    case, options = (
        CASES[name],
        {"weight_decay_mode": "cautious", "weight_decay": 0.5},
    )
    weights, series = normal(case.shapes, 0), gradient_series(case.shapes, 3)
    run = Run(make(name, fast_path=fast_path, **options), weights).steps(series)
    assert_close(
        run.updates, expected(name, weights, series, **options), case.tolerance
    )


@every_optimizer
def test_float64_weights_get_float64_arithmetic(name):
    shapes, exact = CASES[name].shapes[::3], {"weight_decay": 0.125}
    weights, series = normal(shapes, 0), gradient_series(shapes, 4)
    with float64_enabled():
        options = {"ns_dtype": "auto"} if "Muon" in name else {}
        optimizer = make(name, learning_rate=2**-5, **exact, **options)
        updates = Run(optimizer, weights, "float64").steps(series).updates
    case = CASES[name]
    truth = train(
        case.reference, weights, series, 2**-5, **exact, **case.variants[0]
    )
    assert_close(updates, truth, 1e-10)


@every_optimizer
def test_config_round_trip(name):
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    groups = [keras_optim.Group("w0", learning_rate_scale=0.5)]
    optimizer = make(name, weight_decay=schedule, groups=groups, **EVERYTHING)
    for _ in ("unbuilt", "built"):
        config = json.loads(
            json.dumps(keras.saving.serialize_keras_object(optimizer))
        )
        copy = keras.saving.deserialize_keras_object(config)
        assert config["registered_name"] == f"keras_optim>{name}"
        assert type(copy) is type(optimizer)
        assert copy.get_config() == optimizer.get_config()
        Run(optimizer, normal([(4, 4)], 0))


@pytest.mark.all_cases
@every_optimizer
@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [("float32", None), ("bfloat16", "sfp8")]
)
def test_exact_resume_and_skips_that_leave_no_trace(name, dtype, state_dtype):
    """In bfloat16, two weights keep a remainder and one rounds at random."""
    shapes, options = [(32, 32), (5,)], {"state_dtype": state_dtype}
    # All rules share the code of these options, which is slow to compile.
    if name in swept():
        options |= EVERYTHING
    if dtype == "bfloat16":
        rounding = {"weight_rounding": "stochastic"}
        options["groups"] = [keras_optim.Group("w2", options=rounding)]
        shapes.append((24,))
    series = gradient_series(shapes, 9)

    def start(weights):
        return Run(make(name, **options), weights, dtype)

    first = start(normal(shapes, 0)).steps(series[:3])
    second = start(first.weights)
    second.optimizer.load_own_variables(saved_state(first.optimizer))
    assert second.snapshot() == first.snapshot()
    for poison, grads in zip([np.nan, np.inf, -np.inf] * 2, series[3:]):
        poisoned = np.where(np.arange(5) == 3, poison, grads[1])
        second.step([grads[0], poisoned, *grads[2:]])
        assert second.snapshot() == first.snapshot()
        first.step(grads)
        second.step(grads)
    assert second.snapshot() == first.snapshot()
    assert (first.skipped, second.skipped) == (0, 6)
    assert all(np.isfinite(u).all() and u.any() for u in first.updates)


@pytest.mark.parametrize("name", swept())
def test_compiled_step_obeys_skip_and_assignments_without_recompiling(name):
    case = CASES[name]
    weights, series = normal(case.shapes, 0), gradient_series(case.shapes, 5)
    run = Run(make(name, weight_decay=None, learning_rate=1e-3), weights)
    before = run.snapshot()
    run.compiled_step(series[0], skip=True)
    assert run.snapshot() == before
    traces = run.traces
    run.optimizer.learning_rate = case.rate
    run.optimizer.weight_decay = 0.3
    run.optimizer.gradient_scale = 2
    for grads in series:
        run.compiled_step(grads)
    assert (run.traces, run.skipped) == (traces, 1)
    truth = expected(name, weights, series, weight_decay=0.3, gradient_scale=2)
    assert_close(run.updates, truth, case.tolerance)


@pytest.mark.parametrize("name", swept())
def test_sparse_gradient_with_duplicates_equals_the_dense_one(name):
    weights, options = (
        normal([(5, 5)], 0),
        {"clipnorm": 1.0, "loss_scale_factor": 4},
    )
    sparse, dense = (
        Run(make(name, fast_path=x, **options), weights) for x in (True, False)
    )
    for t, indices in enumerate(
        [[3, 0, 3, 1, 2, 4, 3], [4, 4, 1], [], [0, 0, 2]]
    ):
        (values,) = normal([(len(indices), 5)], t)
        total = np.zeros((5, 5))
        np.add.at(total, np.array(indices, int), values)
        sparse.step([SparseRows(indices, values)])
        dense.step([total])
    assert_close(sparse.updates, dense.updates, CASES[name].tolerance)
    assert int(array(sparse.optimizer.iterations)) == 4


@every_optimizer
def test_zero_and_rank_one_gradients_stay_finite(name):
    options = {
        "Muon": {"normuon": True},
        "Ftrl": {"variant": 1},
        "AutoMuon": {"decay_scale": 0},
    }.get(name, {})
    run = Run(
        make(name, weight_decay=0, **options), normal([(6, 6), (6, 4)], 0)
    )
    run.steps([[np.zeros((6, 6)), np.zeros((6, 4))]] * 3)
    moved = run.weights if name == "Ftrl" else run.updates  # It forgets them.
    assert not any(x.any() for x in moved)
    run.steps([[np.outer(np.arange(6), np.ones(n)) for n in (6, 4)]] * 4)
    assert all(np.isfinite(u).all() and u.any() for u in run.updates)
    assert run.skipped == 0
