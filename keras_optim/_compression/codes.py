"""SFP codes and the float32 bit patterns they stand for.

The bits of a positive float grow with its value, and SFP keeps two mantissa
bits below 2^-7 and three from there on. So a magnitude's position among the
128 codes is a piecewise linear function of its bits, with one kink.
"""

from keras import ops

from keras_optim._tensors import view
from keras_optim._types import Tensor

LARGEST = 1.875
ONE = 0x78
FRACTION_BITS = 20
"""A position has this many bits below the code."""

MAGNITUDE_MASK = 0x7FFFFFFF
# The bits at which each layout, continued downwards, would reach code 0.
COARSE_ORIGIN = (127 - 23) << 23
FINE_ORIGIN = (127 - 15) << 23


def position(magnitude_bits: Tensor) -> Tensor:
    coarse = ops.right_shift(magnitude_bits - COARSE_ORIGIN, 1)
    return ops.maximum(coarse, magnitude_bits - FINE_ORIGIN)


def pack(index: Tensor, bits: Tensor) -> Tensor:
    """The codes for magnitudes `index` with the signs of `bits`."""
    index = ops.clip(index, 0, 127)
    # Zero has no sign: 0x80 is reserved.
    sign = ops.right_shift(bits, 31) & (index + 127) & 128
    return ops.cast(index | sign, "uint8")


def unpack(codes: Tensor) -> Tensor:
    """The float32 value of each code."""
    codes = ops.cast(codes, "int32")
    index = codes & 127
    bits = ops.minimum(
        index * (2 << FRACTION_BITS) + COARSE_ORIGIN,
        index * (1 << FRACTION_BITS) + FINE_ORIGIN,
    )
    bits = bits * ops.minimum(index, 1)
    return view(bits | ops.left_shift(codes & 128, 24), "float32")


def dither(x: Tensor, noise: Tensor, floor: bool) -> Tensor:
    """Codes for `x`, rounded up with the probability that leaves no bias.

    Args:
        x: float32, within the format's range.
        noise: int32, uniform below `2 ** FRACTION_BITS`.
        floor: Whether a value above zero must get a code above zero.
    """
    bits = view(x, "int32")
    index = position(bits & MAGNITUDE_MASK) + noise
    index = ops.right_shift(index, FRACTION_BITS)
    if floor:
        index = ops.maximum(index, ops.minimum(bits, 1))
    return pack(index, bits)
