"""The public SFP codec, bit for bit gemma.cpp's."""

import math
from typing import Any

import numpy as np
from keras import ops

from keras_optim import _checks as checks
from keras_optim._compression import codes as format_
from keras_optim._tensors import dtype_of
from keras_optim._tensors import view
from keras_optim._tensors import where
from keras_optim._types import Tensor

# gemma.cpp cuts a value to six mantissa bits before it rounds.
_SIX_BITS = format_.MAGNITUDE_MASK & -(1 << 17)
_SMALLEST_NONZERO = int(np.float32(1.875 * 2.0**-24).view("int32"))


def encode(x: Any, scale: Any = None) -> tuple[Tensor, Tensor]:
    """Encodes `x / scale` with one byte per value.

    Magnitudes above 1.875 after scaling saturate, infinities included. The
    format has no NaN: if `x` holds one, the returned scale is NaN, so the
    fault cannot pass unseen.

    Args:
        x: A tensor of any shape.
        scale: A positive scalar. `None` takes gemma.cpp's, which only ever
            shrinks: `max(1, max(abs(x)) / 1.875)`.

    Returns:
        `(codes, scale)`: uint8 of the shape of `x`, and a float32 scalar.

    Example:

    >>> codes, scale = sfp.encode([0.5, -1.0, 3.75])
    >>> float(scale)
    2.0
    """
    x = ops.convert_to_tensor(x, "float32")
    scale = _shrinking_scale(x) if scale is None else _checked(scale)
    bits = view(x * (1 / scale), "int32")
    position = format_.position(bits & _SIX_BITS)
    width = format_.FRACTION_BITS
    is_odd = ops.right_shift(position, width) & 1
    index = ops.right_shift(position + is_odd + (2 ** (width - 1) - 1), width)
    is_zero = (bits & format_.MAGNITUDE_MASK) < _SMALLEST_NONZERO
    codes = format_.pack(where(is_zero, 0, ops.maximum(index, 1)), bits)
    return codes, where(ops.any(ops.isnan(x)), math.nan, scale)


def decode(codes: Any, scale: Any = 1.0) -> Tensor:
    """Returns the float32 values of `codes`, times `scale`.

    Example:

    >>> values = sfp.decode([0x78, 0xF0], scale=2.0)
    >>> keras.ops.convert_to_numpy(values).tolist()
    [2.0, -1.0]
    """
    if not ops.is_tensor(codes):
        codes = np.asarray(codes)
        if codes.size and (codes.min() < 0 or codes.max() > 255):
            raise checks.invalid("codes", "bytes from 0 to 255", codes)
    if "int" not in dtype_of(codes):
        raise checks.invalid("codes", "an integer tensor", codes)
    codes = ops.convert_to_tensor(codes)
    return format_.unpack(codes) * ops.convert_to_tensor(scale, "float32")


def _shrinking_scale(x: Tensor) -> Tensor:
    if 0 in tuple(x.shape):
        return ops.ones((), "float32")
    peak = ops.max(where(ops.isfinite(x), ops.abs(x), 0.0))
    # Dividing by the constant would let XLA multiply by its reciprocal.
    shrunk = peak / ops.minimum(peak, format_.LARGEST)
    return where(peak > format_.LARGEST, shrunk, 1.0)


def _checked(scale: Any) -> Tensor:
    if not ops.is_tensor(scale) and np.ndim(scale) == 0:
        scale = checks.POSITIVE("scale", np.asarray(scale).item())
    return ops.convert_to_tensor(scale, "float32")
