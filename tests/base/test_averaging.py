import numpy as np
import pytest

from keras_optim import SGD
from tests.helpers import Run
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


def test_averaged_weights_needs_an_average():
    with (
        pytest.raises(ValueError, match="use_ema=False"),
        SGD().averaged_weights(),
    ):
        pass
