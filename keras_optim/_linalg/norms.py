"""Norms that are finite if their tensor is, however large its squares."""

import math
from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_optim._tensors import cast
from keras_optim._tensors import clip
from keras_optim._tensors import maximum
from keras_optim._types import Tensor

NEGLIGIBLE = 1e-20
"""Below this norm, an update fades with its matrix instead of being normalised.

So momentum that only decays does not move a weight at full speed for ever.
"""

# Whatever a tensor's size, the squares that matter to its norm fit float32 once
# it is multiplied by one of these two factors.
GROW, SHRINK = 2.0**24, 2.0**-78


def of_each(
    tensors: Sequence[Tensor],
    dtype: str,
    cond: Callable[..., Any],
    sum_squares: Callable[..., Tensor] | None = None,
) -> Tensor:
    """The norm of each tensor, as a vector.

    Args:
        tensors: Any number, of any shapes.
        dtype: The type of the result.
        cond: Branches like `ops.cond`. A second pass runs after an overflow.
        sum_squares: Takes the place of `_sum_squares`.
    """

    def norms(scale: float) -> Tensor:
        return ops.sqrt((sum_squares or _sum_squares)(tensors, dtype, scale))

    direct = norms(1.0)
    fits = ops.isfinite(direct)
    return cond(
        ops.all(fits),
        lambda: direct,
        lambda: ops.where(fits, direct, norms(SHRINK) / SHRINK),
    )


def total(each: Tensor) -> Tensor:
    """The norm of all tensors together, from the vector of their norms."""
    # The divisor only has to keep the squares in range. The 1 keeps it above 0.
    peak = ops.max(each) + 1
    ratios = each / peak
    norm = ops.sqrt(ops.sum(ratios * ratios)) * peak
    return ops.where(peak == math.inf, peak, norm)


def squares(x: Tensor, scale: float) -> Tensor:
    if scale != 1:
        # Without the addend, XLA would move the factor out of the square.
        x = x * scale + 2.0**-100
    return x * x


def at_two_scales(x: Tensor) -> list[Tensor]:
    """Squares for a norm in one pass: add up each, and call `from_sums`."""
    return [squares(x, GROW), squares(x, SHRINK)]


def from_sums(grown: Tensor, shrunk: Tensor) -> Tensor:
    return ops.where(
        ops.isfinite(grown), ops.sqrt(grown) / GROW, ops.sqrt(shrunk) / SHRINK
    )


def normalizer(grown: Tensor, shrunk: Tensor) -> Tensor:
    """One over the norm, even where the norm is past float32's range."""
    small = GROW / maximum(ops.sqrt(grown), GROW * NEGLIGIBLE)
    return ops.where(ops.isfinite(grown), small, SHRINK / ops.sqrt(shrunk))


def normalize(stack: Tensor) -> Tensor:
    """Gives each matrix a Frobenius norm of 1, whatever its magnitude."""
    sums = [ops.sum(x, (1, 2), keepdims=True) for x in at_two_scales(stack)]
    return stack * normalizer(*sums)


def normalize_by_peak(stack: Tensor) -> Tensor:
    """As `normalize`, in one more pass but with no constants inside a sum."""
    peak = ops.max(ops.abs(stack), (1, 2), keepdims=True)
    stack = stack * (1 / clip(peak, NEGLIGIBLE, 1 / SHRINK))
    norm = ops.sqrt(ops.sum(stack * stack, (1, 2), keepdims=True))
    return stack * (1 / maximum(norm, 1.0))


def _sum_squares(tensors: Sequence[Tensor], dtype: str, scale: float) -> Tensor:
    return ops.stack([ops.sum(squares(cast(x, dtype), scale)) for x in tensors])
