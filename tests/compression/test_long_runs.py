"""Low-bit state takes steps of float32's size in the long run."""

import numpy as np
import pytest

import keras_optim
from keras_optim import AdamW
from keras_optim import Group
from tests.cases import swept
from tests.helpers import Run
from tests.helpers import gradient_series
from tests.helpers import normal

pytestmark = pytest.mark.slow
SHAPE, STEPS = (32, 32), 600
VARIANTS = [
    ("RMSprop", {"centered": True}),
    ("SGD", {"momentum": 0.9}),
    ("RMSprop", {"momentum": 0.9}),
    ("Adam", {"amsgrad": True}),
]
# A long run is quickest on JAX.
NAMES = swept("jax", ["AdamW", "Adadelta", "RMSprop"])
RULES = [(x, {}) for x in NAMES] + [x for x in VARIANTS if x[0] in NAMES]


def late_steps(run, series):
    """Each weight's root mean square step over the last 50 gradients."""
    squares = 0
    for t, grads in enumerate(series, -len(series)):
        before = run.weights if t >= -50 else None
        run.step(grads)
        if before is not None:
            squares += np.square(np.subtract(run.weights, before)) / 50
    return np.sqrt(squares)


@pytest.mark.parametrize(("name", "options"), RULES)
def test_the_step_has_float32_s_size(name, options):
    """For noisy and for steady gradients, with each `state_dtype`."""
    dtypes = ["float32", "bfloat16", "sfp8"]
    groups = [
        Group(f"w{i}", options={"state_dtype": dtypes[i % 3]}) for i in range(6)
    ]
    optimizer = getattr(keras_optim, name)(groups=groups, **options)
    (steady,) = normal([SHAPE], 1)
    series = [
        [noise] * 3 + [steady + 0.1 * noise] * 3
        for (noise,) in gradient_series([SHAPE], STEPS)
    ]
    steps = late_steps(Run(optimizer, normal([SHAPE], 0, 0.1) * 6), series)
    sizes = np.linalg.norm(steps, axis=(1, 2)).reshape(2, 3)
    np.testing.assert_allclose(sizes[:, 1:] / sizes[:, :1], 1, atol=0.1)


@pytest.mark.parametrize("when", [0, 20])
def test_one_outlier_does_not_stall_the_rest(when):
    """The first table has one scale, and the second one for each row."""
    shapes = [(1000, 16), (250, 64)]
    series = gradient_series(shapes, 200, 1e-3)
    for gradient in series[when]:
        gradient[0, 0] = 1e7
    sizes = []
    for state_dtype in ("sfp8", None):
        optimizer = AdamW(weight_decay=0, state_dtype=state_dtype)
        run = Run(optimizer, list(map(np.zeros, shapes))).steps(series[:150])
        before, after = run.weights, run.steps(series[150:]).weights
        table, rows = (a - b for a, b in zip(after, before))
        sizes.append([np.linalg.norm(x) for x in (table[1:], rows[0, 1:])])
    np.testing.assert_allclose(*sizes, rtol=0.2)
