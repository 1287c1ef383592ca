"""The warm-up, stable, decay schedule."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_optim import _checks as checks
from keras_optim._types import Tensor

_SHAPES: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: 1 - x,
    "cosine": lambda x: (1 + ops.cos(math.pi * x)) / 2,
    "sqrt": lambda x: 1 - ops.sqrt(x),
}


@keras.saving.register_keras_serializable("keras_optim")
class WarmupStableDecay(keras.optimizers.schedules.LearningRateSchedule):
    """Up from 0, flat, and then down over the last steps.

    Args:
        peak: The value of the flat part.
        total_steps: From this step on, the value is the last one.
        warmup_steps: The step at which the linear rise reaches `peak`.
        decay_steps: The length of the way down. `None` is a fifth of the total.
        end_fraction: The last value over `peak`, in [0, 1].
        shape: The curve of the way down: `"linear"`, `"cosine"`, or `"sqrt"`
            for one minus the root of the progress.

    Example:

    >>> rate = schedules.WarmupStableDecay(1.0, 100, warmup_steps=10)
    >>> tuple(float(rate(step)) for step in (5, 50, 90, 100))
    (0.5, 1.0, 0.5, 0.0)
    """

    __module__ = "keras_optim.schedules"  # Saved files name this module.

    def __init__(
        self,
        peak: float,
        total_steps: int,
        warmup_steps: int = 0,
        decay_steps: int | None = None,
        end_fraction: float = 0.0,
        shape: str = "linear",
    ) -> None:
        total = checks.integer(1, 2**31 - 1)("total_steps", total_steps)
        decay = total // 5 if decay_steps is None else decay_steps
        decay = checks.integer(0, total)("decay_steps", decay)
        warmup = checks.integer(0, total - decay)("warmup_steps", warmup_steps)
        self.peak = checks.NON_NEGATIVE("peak", peak)
        self.total_steps, self.warmup_steps, self.decay_steps = (
            total,
            warmup,
            decay,
        )
        self.end_fraction = checks.UP_TO_ONE("end_fraction", end_fraction)
        self.shape = checks.one_of(*_SHAPES)("shape", shape)

    def __call__(self, step: Any) -> Tensor:
        step = ops.convert_to_tensor(step)
        # Subtract before the cast, as float32 cannot count a long run's steps.
        past = ops.cast(step - (self.total_steps - self.decay_steps), "float32")
        if self.decay_steps:
            progress = ops.clip(past / self.decay_steps, 0.0, 1.0)
        else:
            progress = ops.cast(past >= 0, "float32")
        end = self.end_fraction
        value = self.peak * (end + (1 - end) * _SHAPES[self.shape](progress))
        if self.warmup_steps:
            warmup = ops.cast(step, "float32") / self.warmup_steps
            value = value * ops.clip(warmup, 0.0, 1.0)
        return value

    def get_config(self) -> dict[str, Any]:
        names = inspect.signature(WarmupStableDecay.__init__).parameters
        return {name: getattr(self, name) for name in list(names)[1:]}
