"""Keeps gradients, schedules and the step counter within their ranges."""

import math
from collections.abc import Iterable
from collections.abc import Sequence

from keras import ops

from keras_optim._contracts.store import Store
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._tensors import times
from keras_optim._types import Scalar
from keras_optim._types import Tensor

_INT32_MAX = 2**31 - 1
_NOISE_CYCLE = 2**16


class NormLimits:
    """The gradient norms that the rules of these weights can take."""

    def __init__(self, plan: Plan, parameters: Sequence[Parameter]) -> None:
        is_wide = all(p.compute_dtype == "float64" for p in parameters)
        # Sums over micro-batches, and the norm of all weights, must fit too.
        self.raw = (1e300 if is_wide else 1e36) / (
            plan.gradient_accumulation_steps or 1
        )
        self.clipped = min(
            [self.raw, *(p.largest_gradient for p in parameters)]
        )
        self.norm_per_clip = 1.0
        if plan.clip == "clipvalue":
            self.norm_per_clip = math.sqrt(
                max([1, *(p.size for p in parameters)])
            )

    def admit(self, norms: Tensor, clip: Scalar | None) -> Tensor:
        """For each norm, whether it is usable once it is clipped."""
        if clip is None:
            return norms <= self.clipped
        is_tight = times(clip, self.norm_per_clip) <= self.clipped
        if isinstance(is_tight, bool):
            return norms <= (self.raw if is_tight else self.clipped)
        return (norms <= self.clipped) | ((norms <= self.raw) & is_tight)


def are_finite(store: Store, scalars: Iterable[Scalar], dtype: str) -> Scalar:
    """Whether no schedule or callable has led to NaN or infinity."""
    unread = {}
    for x in scalars:
        value = (
            x if isinstance(x, float | int) else store.scalar(cast(x, dtype))
        )
        if not isinstance(value, float | int):
            unread[id(x)] = value
        elif not math.isfinite(value):
            return False
    if not unread:
        return True
    return ops.all(ops.isfinite(ops.stack(list(unread.values()))))


def rewound_calls(store: Store, plan: Plan) -> Tensor:
    """The count of calls, set back by whole periods before it would wrap."""
    calls = store.read(plan.counters.iterations)
    is_full = store.scalar(calls) >= _INT32_MAX
    if is_full is False:
        return calls
    updates = math.lcm(
        plan.ema_update_frequency, plan.ema_overwrite_frequency or 1
    )
    if any(
        r.state_dtype or r.weight_rounding == "stochastic"
        for r in plan.recipes.values()
    ):
        # Stochastic rounding is seeded by the count, so a short period would
        # repeat its noise.
        updates *= -(-_NOISE_CYCLE // updates)
    micro_batches = plan.gradient_accumulation_steps or 1
    period = micro_batches * updates
    period = period if period <= _INT32_MAX else micro_batches
    return calls - cast(is_full, dtype_of(calls)) * period
