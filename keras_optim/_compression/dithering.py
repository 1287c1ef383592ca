"""Rounding for state: up or down at random, with no bias.

A slow average moves by far less than one code a step. Rounded to the nearest,
it would never move.
"""

import math
from typing import NamedTuple

from keras import ops

from keras_optim._compression import codes
from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._tensors import floor_power_of_two
from keras_optim._tensors import maximum
from keras_optim._tensors import per_row
from keras_optim._tensors import shape_of
from keras_optim._tensors import view
from keras_optim._tensors import where
from keras_optim._types import Tensor

NOISE_MASK = 2**codes.FRACTION_BITS - 1
# Odd strides near irrational fractions of 2^21. Time has the golden ratio's,
# which spreads the noise that one entry sees most evenly.
_ROW, _COLUMN, _TIME, _STREAM = 1_583_093, 1_195_043, 1_296_111, 868_669
WEIGHT_TIME = 868_669
"""Weights take the silver ratio's. With the state's own, a small step would
only ever move a weight just after its momentum had been rounded one way."""
SMALLEST_SCALE = 2.0**-100
_OUTLIER, _LARGE_PART = 2.0**14, 0.25


class Noise(NamedTuple):
    """Uniform int32 noise, kept as a term per row and a term per column."""

    down: Tensor
    across: Tensor

    @classmethod
    def like(
        cls,
        x: Tensor,
        step: Tensor,
        stream: int,
        rows: Tensor | None = None,
        first_row: int = 0,
        time_stride: int = _TIME,
    ) -> "Noise":
        """Noise for `x`, which holds these `rows`, or those from `first_row`.

        It depends on the entry's place, the step and the stream alone, so it
        needs no state and is the same on every replica and after a resume.
        """
        shape = shape_of(x)
        offset = (stream * _STREAM + first_row * _ROW) & NOISE_MASK
        phase = cast(step, "int32") * time_stride + offset
        if not shape:
            return cls(phase, ops.zeros_like(phase))
        if rows is None:
            rows = ops.arange(shape[0], dtype="int32")
        columns = ops.arange(math.prod(shape[1:]), dtype="int32")
        return cls(
            ops.reshape(rows, (-1, *[1] * len(shape[1:]))) * _ROW + phase,
            ops.reshape(columns, (1, *shape[1:])) * _COLUMN,
        )

    def values(self) -> Tensor:
        return (self.down + self.across) & NOISE_MASK


def to_bfloat16(x: Tensor, noise: Noise) -> Tensor:
    bits = view(x, "int32") + ops.right_shift(
        noise.values(), codes.FRACTION_BITS - 16
    )
    return cast(view(bits & -(2**16), "float32"), "bfloat16")


def to_sfp(
    x: Tensor, noise: Noise, root: bool, by_row: bool
) -> tuple[Tensor, Tensor]:
    """Returns codes and scales for float32 `x`, or for its square root."""
    axes = tuple(range(by_row, len(x.shape)))
    peak = ops.max(x if root else ops.abs(x), axis=axes)
    if root:
        x, peak = ops.sqrt(x), ops.sqrt(peak)
    scale = scale_for(peak)
    bits = view(x * per_row(1 / scale, x), "int32")
    magnitude = bits & codes.MAGNITUDE_MASK
    position = codes.position(magnitude) + noise.values()
    index = ops.right_shift(position, codes.FRACTION_BITS)
    if not root:
        return codes.pack(ops.maximum(index, 0), bits), scale
    # A denominator that was above zero must stay so.
    return cast(ops.maximum(index, ops.minimum(magnitude, 1)), "uint8"), scale


def from_sfp(stored: Tensor, scale: Tensor, root: bool) -> Tensor:
    unpack = codes.magnitudes if root else codes.unpack
    x = unpack(stored) * per_row(scale, stored)
    return x * x if root else x


def without_outliers(gradient: Tensor, scale: Tensor, norm: Tensor) -> Tensor:
    """Clips rare entries that would take the range from all of their scale.

    Such an entry is far above `scale`, that of the second moment so far, and it
    is a large part of `norm`, that of all gradients. Where many entries have
    grown together, none is.
    """
    limit = _OUTLIER * where(scale > SMALLEST_SCALE, scale, 1.0)
    threshold = maximum(limit, cast(norm, "float32") * _LARGE_PART)
    limit, threshold = (
        per_row(cast(x, dtype_of(gradient)), gradient)
        for x in (limit, threshold)
    )
    clipped = where(gradient > 0, limit, -limit)
    return where(ops.abs(gradient) > threshold, clipped, gradient)


def scale_for(peak: Tensor) -> Tensor:
    """The smallest power of two that brings `peak` into the format's range.

    Such a scale moves no value off the grid, so entries that did not change
    keep their value when the scale does.
    """
    return ops.maximum(
        floor_power_of_two(peak * (2 / codes.LARGEST)), SMALLEST_SCALE
    )
