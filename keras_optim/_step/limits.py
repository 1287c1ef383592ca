"""Keeps finite input from becoming values that are not."""

import math
from collections.abc import Iterable
from collections.abc import Sequence

from keras import ops

from keras_optim._state.config import StepConfig
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._types import Scalar
from keras_optim._types import Tensor

_INT32_MAX = 2**31 - 1
_NOISE_CYCLE = 2**16


def are_usable(
    config: StepConfig,
    parameters: Sequence[Parameter],
    norms: Tensor,
    clip: Scalar | None,
) -> Tensor:
    """For each norm, whether the rules can take it, once it is clipped."""
    is_wide = all(p.working == "float64" for p in parameters)
    # Sums over micro-batches, and the norm of all weights, must fit too.
    top = (1e300 if is_wide else 1e36) / (
        config.gradient_accumulation_steps or 1
    )
    limit = min(top, *(p.largest_gradient for p in parameters))
    if clip is None:
        return norms <= limit
    if config.clip == "clipvalue":
        clip = clip * math.sqrt(max(p.size for p in parameters))
    if isinstance(clip, float):
        return norms <= (top if clip <= limit else limit)
    return (norms <= limit) | ((norms <= top) & (clip <= limit))


def are_finite(scalars: Iterable[Scalar], dtype: str) -> Scalar:
    """Whether no schedule or callable has led to NaN or infinity."""
    tensors = {}
    for x in scalars:
        if not isinstance(x, float | int):
            tensors[id(x)] = cast(x, dtype)
        elif not math.isfinite(x):
            return False
    if not tensors:
        return True
    return ops.all(ops.isfinite(ops.stack(list(tensors.values()))))


def rewound(calls: Tensor, plan: Plan) -> Tensor:
    """The count of calls, set back by whole periods before it would wrap."""
    config = plan.config
    updates = math.lcm(
        config.ema_update_frequency, config.ema_overwrite_frequency or 1
    )
    if any(recipe.state_dtype for recipe in plan.recipes.values()):
        updates *= -(-_NOISE_CYCLE // updates)  # Rounding needs fresh noise.
    micro_batches = config.gradient_accumulation_steps or 1
    period = micro_batches * updates
    period = period if period <= _INT32_MAX else micro_batches
    return calls - cast(calls >= _INT32_MAX, dtype_of(calls)) * period
