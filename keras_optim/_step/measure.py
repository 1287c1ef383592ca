"""Gradient norms, which double as the check for values that are not finite."""

import math
from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_optim._tensors import cast
from keras_optim._tensors import shape_of
from keras_optim._types import Tensor

# Brings float32's largest value down to where its square fits.
_SHRINK = 2.0**-70
# Measured under XLA on a CPU: larger pools, or larger tensors, gain nothing.
_POOL_LENGTH, _SMALL = 8, 2**16


def measure(
    tensors: Sequence[Tensor], dtype: str, cond: Callable[..., Any]
) -> Tensor:
    """The norm of each tensor, as a vector."""
    return of_pools([[x] for x in tensors], dtype, cond)


def pool(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Puts small tensors of one shape together.

    XLA builds and launches a kernel for each sum, but only one for a pool.
    """
    alike: dict[Any, list[Tensor]] = {}
    for i, x in enumerate(tensors):
        shape = shape_of(x)
        is_small = None not in shape and math.prod(shape) <= _SMALL
        alike.setdefault(shape if is_small else i, []).append(x)
    return [
        members[i : i + _POOL_LENGTH]
        for members in alike.values()
        for i in range(0, len(members), _POOL_LENGTH)
    ]


def of_pools(
    pools: Sequence[Sequence[Tensor]],
    dtype: str,
    cond: Callable[..., Any],
    inline: Callable[..., Any] = lambda same: same,
) -> Tensor:
    """One norm for each list of tensors of one shape, as a vector.

    A norm is finite if its tensors are, however large the entries' squares.
    That takes a second pass, which `cond` runs only after an overflow.
    """

    def norms(prepare: Callable[[Tensor], Tensor]) -> Tensor:
        @inline
        def squares(members: Sequence[Tensor]) -> Tensor:
            prepared = (prepare(cast(x, dtype)) for x in members)
            first, *rest = (x * x for x in prepared)
            return ops.sum(sum(rest, first))

        return ops.sqrt(ops.stack([squares(members) for members in pools]))

    def shrunk(x: Tensor) -> Tensor:
        # Without the addend, XLA would move the factor out of the square.
        return x * _SHRINK + _SHRINK**1.5

    direct = norms(lambda x: x)
    fits = ops.isfinite(direct)
    return cond(
        ops.all(fits),
        lambda: direct,
        lambda: ops.where(fits, direct, norms(shrunk) / _SHRINK),
    )


def combine(norms: Tensor) -> Tensor:
    """The norm of all tensors together."""
    peak = ops.max(norms) + 1  # Any size will do at which squares fit.
    ratios = norms / peak
    return ops.sqrt(ops.sum(ratios * ratios)) * peak
