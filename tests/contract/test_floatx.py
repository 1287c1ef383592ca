"""No optimizer's arithmetic depends on `keras.config.floatx()`."""

import keras
import numpy as np
import pytest

from keras_optim import LossScaleOptimizer
from keras_optim import rules
from tests.cases import CASES
from tests.cases import EXPORTED
from tests.cases import make
from tests.contract.test_contract import expected
from tests.helpers import Run
from tests.helpers import assert_close
from tests.helpers import assert_same
from tests.helpers import gradient_series
from tests.helpers import normal

each_floatx = pytest.mark.parametrize(
    "floatx", ["float16", "bfloat16", "float64"]
)


@pytest.fixture
def set_floatx():
    yield keras.config.set_floatx
    keras.config.set_floatx("float32")


@each_floatx
@pytest.mark.parametrize("name", EXPORTED)
def test_the_reference_holds_through_a_zero_gradient(name, floatx, set_floatx):
    case = CASES[name]
    weights, series = normal(case.shapes, 0), gradient_series(case.shapes, 4)
    series[2] = [0 * g for g in series[2]]
    set_floatx(floatx)
    optimizer = make(name, weight_decay=0)
    run = Run(optimizer.from_config(optimizer.get_config()), weights)
    assert_close(
        run.steps(series).updates,
        expected(name, weights, series, weight_decay=0),
        case.tolerance,
    )
    # After a reset, the zero gradient is the first one that a rule sees.
    run.optimizer.reset_state()
    assert np.isfinite(np.concatenate(run.step(series[2]).weights, None)).all()


@pytest.mark.backend("torch")
@pytest.mark.parametrize("floatx", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", EXPORTED)
def test_no_constant_is_rounded_to_16_bits(name, floatx, set_floatx):
    """On CUDA, torch raises for a limit that does not fit such a tensor."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watch(TorchDispatchMode):
        inexact = set()

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if getattr(result, "dtype", None) is getattr(torch, floatx):
                # 0 and 1 are exact in every type.
                if set(result.ravel().tolist()) - {
                    0,
                    1,
                }:
                    self.inexact.add(str(function))
            return result

    def updates():
        options = {
            "global_clipnorm": 2.0,
            "use_ema": True,
            "state_dtype": "sfp8",
            "fast_path": False,
        }
        optimizer = LossScaleOptimizer(make(name, **options), 2.0**20)
        run = Run(optimizer, normal(shapes, 0))
        with Watch():
            return run.steps(gradient_series(shapes, 4, 2.0**20)).updates

    shapes = [(32, 32), (5,)]
    truth = updates()
    set_floatx(floatx)
    assert_same(updates(), truth)
    assert not Watch.inexact


@each_floatx
def test_the_shared_step_s_contract(floatx, set_floatx):
    set_floatx(floatx)
    assert rules.check(type(make("Muon")), clipnorm=1e5) is None
