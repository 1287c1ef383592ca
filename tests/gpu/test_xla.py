"""What JAX and TensorFlow do only on a GPU, to spare launches and bytes."""

import numpy as np
import pytest

from keras_optim import SGD
from keras_optim import Muon
from keras_optim._backends.xla import scales
from tests.cases import make
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import path_of
from tests.references.strips import in_strips

pytestmark = [
    pytest.mark.backend("jax", "tensorflow"),
    pytest.mark.usefixtures("gpu"),
    pytest.mark.all_cases,
]


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("Adam", "float32", {"use_ema": True}),
        ("SGD", "float16", {"gradient_accumulation_steps": 2}),
    ],
)
def test_two_runs_store_the_codes_of_one(name, dtype, options, monkeypatch):
    calls, in_two_runs = [], scales.update_in_two_runs
    monkeypatch.setattr(
        scales,
        "update_in_two_runs",
        lambda *args: calls.append(1) or in_two_runs(*args),
    )
    shapes = [(40, 4, 9), (1100,)]  # A scale for each row, and one for all.
    weights, series = normal(shapes, 0), gradient_series(shapes, 4)
    for grads in series:
        grads[0] *= np.logspace(-3, 2, 40, dtype="float32")[:, None, None]
        grads[0][3] = 0
    options = options | {"state_dtype": "sfp8"}
    fast, plain = (
        Run(make(name, fast_path=x, **options), weights, dtype).steps(series)
        for x in (True, False)
    )
    assert len(calls) >= len(shapes)
    # A fused multiply-add may tip a value into the next code.
    assert_close(fast.updates, plain.updates, 5e-3)
    pairs = zip(fast.optimizer.variables, plain.optimizer.variables)
    coded = [x for x in pairs if x[0].dtype == "uint8" or "scale" in x[0].name]
    assert len(coded) >= 2 * len(shapes)
    for ours, theirs in coded:
        assert (array(ours) == array(theirs)).mean() > 0.99


def test_pooled_norms_of_gradients_of_any_size():
    shapes = [(300, 300)] * 10 + [(7,), (), (7,)]
    sizes = np.logspace(-12, 30, len(shapes))
    grads = [g * size for g, size in zip(normal(shapes, 1), sizes)]
    zeros = [np.zeros(shape) for shape in shapes]
    run = Run(SGD(0.0, clipvalue=1), zeros).step(grads)
    assert path_of(run.optimizer).startswith("XLA on gpu")
    norms = run.optimizer._runner.plan.statistics.norms()
    assert_close(norms, [np.linalg.norm(np.float64(g)) for g in grads])


@pytest.mark.parametrize("strip_width", [None, 48])
def test_wide_and_tall_stacks(strip_width):
    grads = normal([(140, 200), (200, 140)] * 2 + [(9, 20), (20, 10)], 0)
    grads[0] *= 1e-12
    grads[1] *= 1e20
    options = {"weight_decay": 0, "momentum": 0, "rms_rate": None}
    optimizer = Muon(1.0, strip_width=strip_width, **options)
    run = Run(optimizer, [0 * g for g in grads]).step(grads)
    assert "XLA on gpu" in path_of(optimizer)
    truth = [-in_strips(g, strip_width) for g in grads]
    assert_close(run.updates, truth, 0.02)


@pytest.mark.backend("jax")
def test_scalars_that_move_together_keep_their_bits():
    import jax

    from keras_optim._backends.jax import donation

    values = [np.float32(x) for x in (-0.0, np.inf, np.nan, *range(200))]
    values[5:5] = [np.ones(3, "float32"), np.int32(7)]
    results = jax.jit(donation.with_scalars_moved_together)(values)
    assert [array(x).tobytes() for x in results] == [
        x.tobytes() for x in values
    ]
