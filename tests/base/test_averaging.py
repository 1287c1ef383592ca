import keras
import numpy as np
import pytest

from keras_optim import SGD
from keras_optim import ScheduleFreeAdamW
from tests.helpers import Run
from tests.helpers import assert_close
from tests.helpers import normal


def average_of(run):
    with run.optimizer.averaged_weights():
        return run.weights[0].item()


def climbing(**options):
    """Every update adds 1 to the weight."""
    return Run(SGD(1, use_ema=True, **options), [np.zeros(1)])


@pytest.mark.parametrize("steps", [None, 4])
def test_the_average_counts_updates(steps, fast_path):
    run = climbing(
        ema_momentum=0.9, gradient_accumulation_steps=steps, fast_path=fast_path
    )
    run.steps([[[-1.0]]] * 5 * (steps or 1))
    assert average_of(run) == pytest.approx(1.9049, abs=1e-4)


def test_frequency_start_and_overwrite():
    run = climbing(
        ema_momentum=0.5,
        ema_update_frequency=2,
        ema_start_step=4,
        ema_overwrite_frequency=7,
    )
    seen = [
        (average_of(run.compiled_step([[-1.0]])), run.weights[0].item())
        for _ in range(8)
    ]
    assert seen == [
        (1, 1),
        (2, 2),
        (2, 3),
        (4, 4),
        (4, 5),
        (5, 6),
        (5, 5),
        (5.5, 6),
    ]


def test_before_its_first_copy_the_average_is_the_weight():
    run = climbing()
    run.variables[0].assign([7.0])
    assert average_of(run) == 7
    run.optimizer.finalize_variable_values(run.variables)
    assert run.weights[0] == 7


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_come_back_bit_for_bit_even_after_an_error(dtype):
    run = Run(SGD(0.1, use_ema=True), normal([(50,)], 0), dtype).steps(
        [normal([(50,)], 1)] * 3
    )
    before = run.snapshot()
    with pytest.raises(KeyError), run.optimizer.averaged_weights():
        assert run.snapshot() != before
        raise KeyError
    assert run.snapshot() == before


@pytest.mark.parametrize("start", [0.0, 1.0])
def test_schedule_free_averages_constrained_iterates(start, fast_path):
    """The loss is (w + 1) ** 2, and the weight must not be negative."""
    optimizer = ScheduleFreeAdamW(0.3, fast_path=fast_path)
    run = Run(optimizer, [[start]], constraint=keras.constraints.NonNeg())
    x, z, v = start, start, 0
    for t in range(1, 41):
        run.step([2 * (run.weights[0] + 1)])
        g = 2 * (0.9 * x + 0.1 * z + 1)
        v = 0.999 * v + 0.001 * g * g
        z = max(0, z - 0.3 * g / np.sqrt(v / (1 - 0.999**t)))
        x += (z - x) / t
    assert x < 0.04
    assert average_of(run) == pytest.approx(x, rel=1e-3, abs=1e-7)


def test_schedule_free_evaluates_within_a_constraint_that_is_not_convex():
    unit = keras.constraints.UnitNorm()
    run = Run(ScheduleFreeAdamW(0.5), normal([(3, 2)], 0), constraint=unit)
    run.steps(normal([(3, 2)], seed) for seed in range(1, 5))
    with run.optimizer.averaged_weights():
        assert_close([np.linalg.norm(run.weights[0], axis=0)], [np.ones(2)])


def test_averaged_weights_needs_an_average():
    with (
        pytest.raises(ValueError, match="use_ema=False"),
        SGD().averaged_weights(),
    ):
        pass
