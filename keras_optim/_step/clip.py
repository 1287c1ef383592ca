"""From a raw gradient to the one that the rule sees: scale, clip and decay."""

import math

from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Scalars
from keras_optim._state import formats
from keras_optim._state.parameter import Parameter
from keras_optim._step import sparse
from keras_optim._tensors import cast
from keras_optim._tensors import clip
from keras_optim._tensors import is_exactly
from keras_optim._tensors import times
from keras_optim._tensors import where
from keras_optim._types import Scalar
from keras_optim._types import State
from keras_optim._types import Tensor


def factors(norms: Tensor, limit: Scalar) -> Tensor:
    """The factors that bring each of `norms` down to `limit`."""
    return where(norms > limit, limit / norms, 1.0)


def limit_of(value: Scalar) -> Scalar:
    """The limit of clipping. 0 means none, even if a schedule gives it."""
    if isinstance(value, float):
        return value if value > 0 else 1e38
    return where(value <= 0, 1e38, value)


def conditioned(
    parameter: Parameter,
    mode: str,
    stored: State,
    gradient: Gradient,
    scalars: Scalars,
) -> Tensor:
    """Scales, clips and adds coupled decay, in the order that `mode` names."""
    values = times(
        cast(gradient.values, parameter.compute_dtype), scalars.scale
    )

    def decayed(values: Tensor) -> Tensor:
        decay = scalars.hyper["weight_decay"]
        if parameter.route.never_decays or is_exactly(decay, 0.0):
            return values
        # The check for finite values covered only the gradient. So the decay is
        # clipped to what the rule's state can hold.
        largest = parameter.largest_gradient / math.sqrt(parameter.size)
        penalty = decay * formats.decode_weight(stored)
        total = values + clip(penalty, -largest, largest)
        return sparse.where_touched(gradient, total, values)

    if mode == "decay_then_clip":
        values = decayed(values)
    if scalars.clip_value is not None:
        values = clip(values, -scalars.clip_value, scalars.clip_value)
    for factor in (scalars.clip_factor, gradient.clip_factor):
        if factor is not None:
            values = times(values, cast(factor, parameter.compute_dtype))
    return decayed(values) if mode == "clip_then_decay" else values
