"""Catches a learning rate that cannot have been meant in Adam's units."""

import copy
import math
from typing import Any

import keras

from keras_optim._optimizers.auto_muon import constants
from keras_optim.rules import checks

# A schedule is looked at on these steps, which meet the peak of any warm-up.
_STEPS = [0, *(2**k for k in range(21))]


def is_large(rate: Any) -> bool:
    # The margin keeps float32's rounding from lifting the limit above itself.
    return checks.is_number(rate) and rate > constants.LARGEST_RATE * 1.000001


def explanation(rate: float) -> str:
    hint = " For the run's length, pass `total_steps=`." * (rate >= 100)
    return (
        f"AutoMuon's `learning_rate` is in Adam's units: it is "
        f"{constants.UNIT_RATE:g} by default, and should be at most "
        f"{constants.LARGEST_RATE:g}. If you meant a multiplier of its steps, "
        f"multiply that by {constants.UNIT_RATE:g}.{hint} Received: a rate of "
        f"{rate:g}"
    )


def refuse_large(rate: Any) -> None:
    """Raises if a number, a tensor or a schedule's peak is too large."""
    if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        values = [_value_at(rate, step) for step in _STEPS]
        rate = max(filter(math.isfinite, values), default=0.0)
    elif hasattr(rate, "shape"):
        rate = keras.ops.convert_to_numpy(rate).item()
    if is_large(rate):
        raise ValueError(explanation(rate))


def _value_at(schedule: Any, step: int) -> float:
    try:
        # A schedule may keep what it returns, so a copy is called.
        value = copy.copy(schedule)(keras.ops.convert_to_tensor(step, "int32"))
        return keras.ops.convert_to_numpy(value).item()
    except Exception:  # A user's schedule need not know steps past its run.
        return math.nan
