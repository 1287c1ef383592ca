"""float32 values as 16-bit floats, and the 16 bits that rounding cuts off.

A magnitude's *position* is a fixed-point number: the bits of the 16-bit float
below it, and a fraction of 16 bits more. For bfloat16 those are just float32's
bits. A *remainder* is a difference of positions, so it scales with the value
and cannot underflow.
"""

from keras import ops

from keras_optim._compression import codes
from keras_optim._compression.dithering import Noise
from keras_optim._tensors import LARGEST
from keras_optim._tensors import cast
from keras_optim._tensors import clip
from keras_optim._tensors import dtype_of
from keras_optim._tensors import view
from keras_optim._tensors import where
from keras_optim._types import Tensor

_WHOLE, _HALF, _SIGN = -(2**16), 2**15, -(2**31)
# float16 has 3 exponent bits fewer, and even steps below its smallest normal.
_REBIAS, _SMALLEST_NORMAL, _UNIT = (127 - 15) << 23, 2.0**-14, 2.0**-40


def rounded(x: Tensor, dtype: str, noise: Noise | None = None) -> Tensor:
    """`x` in `dtype`: the nearest value, or with `noise` one without bias."""
    offset = _HALF
    if noise is not None:
        offset = ops.right_shift(noise.values(), codes.FRACTION_BITS - 16)
    return _narrowed(x, (_saturated(x, dtype) + offset) & _WHOLE, dtype)


def split(x: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    """The nearest value of `dtype`, and the int16 remainder.

    Ties go away from zero. Ties to even would need one remainder more than an
    int16 has.
    """
    position = _saturated(x, dtype)
    nearest = (position + _HALF) & _WHOLE
    return _narrowed(x, nearest, dtype), cast(position - nearest, "int16")


def joined(half: Tensor, remainder: Tensor) -> Tensor:
    """The inverse of `split`. With any remainder, it rounds to `half` again."""
    dtype, wide = dtype_of(half), cast(half, "float32")
    position = _position(wide, dtype) + cast(remainder, "int32")
    exact = _value(ops.maximum(position, 0), wide, dtype)
    return where(ops.abs(wide) <= LARGEST[dtype], exact, wide)


def remainder_for(half: Tensor, difference: Tensor) -> Tensor:
    """The remainder that adds `difference` to `half`, or 0 if none can."""
    dtype, wide = dtype_of(half), cast(half, "float32")
    exact = wide + difference
    gap = _saturated(exact, dtype) - _saturated(wide, dtype)
    has_its_sign = (view(exact, "int32") ^ view(wide, "int32")) >= 0
    is_near = has_its_sign & (ops.abs(gap) <= _HALF)
    return cast(where(is_near, ops.minimum(gap, _HALF - 1), 0), "int16")


def _saturated(x: Tensor, dtype: str) -> Tensor:
    return _position(clip(x, -LARGEST[dtype], LARGEST[dtype]), dtype)


def _narrowed(x: Tensor, position: Tensor, dtype: str) -> Tensor:
    """The value at `position`, in `dtype`. A NaN in `x` stays NaN."""
    return cast(where(ops.isnan(x), x, _value(position, x, dtype)), dtype)


def _position(x: Tensor, dtype: str) -> Tensor:
    bits = view(x, "int32") & codes.MAGNITUDE_MASK
    if dtype == "bfloat16":
        return bits
    size = ops.abs(x)
    is_small = size < _SMALLEST_NORMAL
    units = ops.round(where(is_small, size, 0.0) * (1 / _UNIT))
    return where(is_small, cast(units, "int32"), (bits - _REBIAS) * 8)


def _value(position: Tensor, signed: Tensor, dtype: str) -> Tensor:
    """The float32 at `position`, with the sign of `signed`."""
    bits = position
    if dtype == "float16":
        bits = where(
            position < int(_SMALLEST_NORMAL / _UNIT),
            view(cast(position, "float32") * _UNIT, "int32"),
            ops.right_shift(position, 3) + _REBIAS,
        )
    return view(bits | (view(signed, "int32") & _SIGN), "float32")
