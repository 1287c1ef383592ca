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
FRACTION_BITS = 21
"""A position has this many bits below the code."""

MAGNITUDE_MASK = 0x7FFFFFFF
KINK = (127 - 7) << 23
# The bits at which each layout, continued downwards, would reach code 0.
COARSE_ORIGIN = (127 - 23) << 23
FINE_ORIGIN = (127 - 15) << 23
_LARGEST_BITS = 0x3FF00000


def position(magnitude_bits: Tensor) -> Tensor:
    """The code as a fixed-point number. Values past the range saturate."""
    bits = ops.minimum(magnitude_bits, _LARGEST_BITS)
    return bits + ops.maximum(bits, KINK) - 2 * FINE_ORIGIN


def pack(index: Tensor, bits: Tensor) -> Tensor:
    """The codes for magnitudes `index`, 0 to 127, with the signs of `bits`."""
    # Zero has no sign: 0x80 is reserved.
    sign = ops.right_shift(bits, 31) & (index + 127) & 128
    return ops.cast(index | sign, "uint8")


def unpack(codes: Tensor) -> Tensor:
    """The float32 value of each code."""
    codes = ops.cast(codes, "int32")
    sign = ops.left_shift(codes & 128, 24)
    return view(_magnitude_bits(codes) | sign, "float32")


def magnitudes(codes: Tensor) -> Tensor:
    """As `unpack`, without the signs."""
    return view(_magnitude_bits(ops.cast(codes, "int32")), "float32")


def _magnitude_bits(codes: Tensor) -> Tensor:
    index = codes & 127
    bits = ops.minimum(
        index * 2**21 + COARSE_ORIGIN, index * 2**20 + FINE_ORIGIN
    )
    return bits * ops.minimum(index, 1)
