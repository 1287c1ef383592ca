"""A one-byte format for momentum that will be orthogonalised.

Orthogonalisation magnifies whatever is small in a matrix, rounding errors
included, so the total error counts. SFP spends most codes on tiny values, whose
errors add little to it.

Here code `c` stands for `c / (254 - abs(c))` times the largest magnitude under
its scale. The gaps between codes differ by at most a factor of 4.
"""

from keras import ops

from keras_optim._compression import codes
from keras_optim._compression.dithering import SMALLEST_SCALE
from keras_optim._compression.dithering import Noise
from keras_optim._tensors import cast
from keras_optim._tensors import per_row
from keras_optim._types import Tensor

ONE = 127


def encode(x: Tensor, noise: Noise, by_row: bool) -> tuple[Tensor, Tensor]:
    """Returns int8 codes and scales for float32 `x`."""
    size, axes = ops.abs(x), tuple(range(by_row, len(x.shape)))
    scale = ops.maximum(ops.max(size, axis=axes), SMALLEST_SCALE)
    share = size / (size + per_row(scale, x))
    position = cast(share * (2.0 * ONE * 2**codes.FRACTION_BITS), "int32")
    index = ops.right_shift(position + noise.values(), codes.FRACTION_BITS)
    index = ops.minimum(index, ONE)
    return cast(ops.where(x < 0, -index, index), "int8"), scale


def decode(stored: Tensor, scale: Tensor) -> Tensor:
    index = cast(stored, "float32")
    half = index * per_row(scale / (2 * ONE), stored)
    return half / (1 - ops.abs(index) / (2 * ONE))
