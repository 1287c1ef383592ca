"""Gradient norms, which double as the check for values that are not finite."""

from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_optim._tensors import cast
from keras_optim._tensors import larger
from keras_optim._types import Tensor

# Brings float32's largest value down to where its square fits.
_SHRINK = 2.0**-70


def measure(
    tensors: Sequence[Tensor], dtype: str, cond: Callable[..., Any]
) -> Tensor:
    """The norm of each tensor, as a vector.

    A norm is finite if its tensor is, however large the entries' squares.
    That takes a second pass, which `cond` runs only after an overflow.
    """

    def norms(factor: Tensor | None) -> Tensor:
        wide = (cast(x, dtype) for x in tensors)
        scaled = (x if factor is None else x * factor for x in wide)
        return ops.sqrt(ops.stack([ops.sum(x * x) for x in scaled]))

    direct = norms(None)
    fits = ops.isfinite(direct)
    all_fit = ops.all(fits)
    # As a constant, XLA would move the factor out of the square.
    factor = cast(ops.where(all_fit, 1.0, _SHRINK), dtype)
    return cond(
        all_fit,
        lambda: direct,
        lambda: ops.where(fits, direct, norms(factor) / factor),
    )


def combine(norms: Tensor) -> Tensor:
    """The norm of all tensors together."""
    peak = larger(ops.max(norms), 1.0)
    ratios = norms / peak
    return ops.sqrt(ops.sum(ratios * ratios)) * peak
