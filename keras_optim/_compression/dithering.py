"""Stochastic rounding for state: up or down at random, with no bias.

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
# The noise advances by one of these strides for each row, column, step and
# slot. They are odd numbers near irrational fractions of 2^21. The step has the
# golden ratio's, which spreads the noise that one entry sees most evenly.
_ROW, _COLUMN, _TIME, _STREAM = 1_583_093, 1_195_043, 1_296_111, 868_669
WEIGHT_TIME = 868_669
"""The stride for each step when weights are rounded: the silver ratio's.

With the same stride as the state, a small step would only ever move a weight
just after its momentum had been rounded in one direction.
"""
SMALLEST_SCALE = 2.0**-100
_MANTISSA_BITS = 23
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
    x: Tensor,
    noise: Noise,
    root: bool,
    by_row: bool,
    scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns codes and scales for float32 `x`, or for its square root.

    There is a scale for each row if `by_row`, and else one for all of `x`. The
    caller may pass them as `scale`.
    """
    if scale is None:
        axes = tuple(range(by_row, len(x.shape)))
        peak = ops.max(x if root else ops.abs(x), axis=axes)
        scale = scale_for(ops.sqrt(peak) if root else peak)
    if root:
        x = ops.sqrt(x)
    bits = view(x * per_row(1 / scale, x), "int32")
    magnitude = bits & codes.MAGNITUDE_MASK
    position = codes.position(magnitude) + noise.values()
    index = ops.right_shift(position, codes.FRACTION_BITS)
    if not root:
        return codes.pack(ops.maximum(index, 0), bits), scale
    # A second moment is a denominator, so a positive one never rounds to 0.
    return cast(ops.maximum(index, ops.minimum(magnitude, 1)), "uint8"), scale


def from_sfp(stored: Tensor, scale: Tensor, root: bool) -> Tensor:
    unpack = codes.magnitudes if root else codes.unpack
    x = unpack(stored) * per_row(scale, stored)
    return x * x if root else x


def without_outliers(gradient: Tensor, scale: Tensor, norm: Tensor) -> Tensor:
    """Clips rare entries so large that the rest of their row would round to 0.

    Such an entry is far above `scale`, the scale of the second moment so far.
    It is also a large part of `norm`, the norm of all gradients. So where many
    entries have grown together, none is clipped.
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


def scale_exponents(x: Tensor, root: bool) -> Tensor:
    """For each entry, the exponent byte of the scale that it alone needs.

    The largest of these, through `scale_of`, is the scale that `to_sfp` finds.
    """
    bits = view(scale_for(ops.sqrt(x) if root else x), "int32")
    return cast(ops.right_shift(bits, _MANTISSA_BITS), "uint8")


def scale_of(exponent: Tensor) -> Tensor:
    return view(ops.left_shift(exponent, _MANTISSA_BITS), "float32")
