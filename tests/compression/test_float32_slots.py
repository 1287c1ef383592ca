"""Slots that low bits would bias stay in float32."""

import pytest

from keras_optim import SGD
from keras_optim import Adadelta
from keras_optim import RMSprop
from keras_optim import rules
from keras_optim._optimizers.sgd import SGDRule
from tests.helpers import Run
from tests.helpers import assert_close
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import saved_state

SHAPES = [(32, 32), (128, 8)]  # With scales by row, and with one.
LOW_BITS = ["bfloat16", "sfp8"]


class FragileRule(SGDRule):
    float32_slots = ("momentum",)


@rules.register("fragile", FragileRule)
class Fragile(SGD):
    def __init__(self, **kwargs):
        super().__init__(momentum=0.9, **kwargs)


@pytest.mark.parametrize("cls", [Adadelta, Fragile])
def test_such_a_rule_takes_float32_s_steps(cls, fast_path):
    exact, *lows = (
        Run(
            cls(learning_rate=1.0, state_dtype=dtype, fast_path=fast_path),
            normal(SHAPES, 0, 1e-3),
        ).steps(gradient_series(SHAPES, 5))
        for dtype in (None, *LOW_BITS)
    )
    for low in lows:
        assert_close(low.updates, exact.updates, 1e-5)


@pytest.mark.parametrize("state_dtype", LOW_BITS)
def test_the_other_slots_stay_small(state_dtype):
    optimizer = RMSprop(momentum=0.9, centered=True, state_dtype=state_dtype)
    state = saved_state(Run(optimizer, normal(SHAPES, 0)).optimizer)
    sizes = [state[f"0.{x}"].itemsize for x in ("mean", "velocity", "momentum")]
    low = 1 if state_dtype == "sfp8" else 2
    assert sizes == [4, low, low]
