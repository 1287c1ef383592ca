"""The Newton-Schulz iteration, written over fused products."""

import math
import operator
from collections.abc import Callable
from collections.abc import Sequence
from typing import TypeAlias

from keras import ops

from keras_optim._tensors import HALF_TYPES
from keras_optim._tensors import cast
from keras_optim._tensors import compute_dtype_of
from keras_optim._tensors import dtype_of
from keras_optim._tensors import shape_of
from keras_optim._types import Coefficients
from keras_optim._types import Tensor

SymmetricProduct: TypeAlias = Callable[
    [Tensor, Tensor | None, Tensor | None, float, float], Tensor
]
"""`Products.symmetric` without its `shift`."""

# Rounding to float16 leaves a Gram matrix with negative eigenvalues down to
# about this one (Zhang, Amsel, Chen and Dao, 2026).
_SPURIOUS = -4e-4
# Three steps of the classic coefficients amplify such a direction 45 times, and
# are still stable.
_MAX_GROWTH = 48


MIN_SYMMETRIC_SIDE = 512
"""The shortest side from which computing only one triangle is faster."""


_BLOCK_ROWS = 4


class WrongResult(Exception):
    """A kernel disagrees with the plain computation that it replaces."""


def gains_from_symmetry(side: int, dtype: str) -> bool:
    return side >= MIN_SYMMETRIC_SIDE and dtype in HALF_TYPES


class Products:
    """Batched matrix products in `keras.ops`, each rounded only once.

    Args:
        symmetric: A user's product for results that are symmetric.
        exact: `x @ y` at the full precision of float32 or float64.
    """

    on_tensor_cores = False
    """Whether a float16 product is rounded once, and passes are costly."""

    def __init__(
        self,
        symmetric: SymmetricProduct | None = None,
        exact: Callable[[Tensor, Tensor], Tensor] = operator.matmul,
    ) -> None:
        self.registered, self.exact = symmetric, exact

    def general(
        self,
        x: Tensor,
        y: Tensor | None,
        z: Tensor | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
    ) -> Tensor:
        """`alpha * x @ y + beta * z`, or `x @ y`. `y=None` is `x.mT`."""
        result = self.matmul(x, y)
        if z is not None:
            result = alpha * result + beta * cast(z, dtype_of(result))
        return cast(result, dtype_of(x))

    def symmetric(
        self,
        x: Tensor,
        y: Tensor | None = None,
        z: Tensor | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
        shift: float = 0.0,
    ) -> Tensor:
        """`general` for a symmetric result, plus `shift` on the diagonal."""
        product = self.registered or self.general
        if self.registered is None and self.gains_from_block_rows(x):
            product = self.by_block_rows
        result = product(x, y, z, alpha, beta)
        return self.shifted(result, shift) if shift else result

    def gains_from_block_rows(self, x: Tensor) -> bool:
        """Whether `by_block_rows` has been measured to be faster for `x`."""
        return False

    def by_block_rows(
        self,
        x: Tensor,
        y: Tensor | None,
        z: Tensor | None,
        alpha: float,
        beta: float,
    ) -> Tensor:
        """Computes each block row only up to the diagonal, and mirrors it."""
        side, square = shape_of(x)[1], None
        height = -(-side // (16 * _BLOCK_ROWS)) * 16
        for start in range(0, side, height):
            end = min(start + height, side)
            right = transpose(x[:, :end]) if y is None else y[:, :, :end]
            addend = None if z is None else z[:, start:end, :end]
            row = self.general(x[:, start:end], right, addend, alpha, beta)
            if square is not None:
                above = ops.concatenate(
                    [square, transpose(row[:, :, :start])], 2
                )
                row = ops.concatenate([above, row], 1)
            square = row
        return square

    def matmul(self, x: Tensor, y: Tensor | None) -> Tensor:
        """The product in the compute dtype."""
        wide = compute_dtype_of(dtype_of(x))
        # 16-bit factors lose nothing in a product of reduced precision.
        product = self.exact if dtype_of(x) == wide else operator.matmul
        x = cast(x, wide)
        return product(x, transpose(x) if y is None else cast(y, wide))

    def shifted(self, x: Tensor, shift: float) -> Tensor:
        """`x` plus `shift` on the diagonal. It may overwrite `x`."""
        wide = compute_dtype_of(dtype_of(x))
        identity = ops.eye(shape_of(x)[1], dtype=wide)
        return cast(cast(x, wide) + shift * identity, dtype_of(x))


def transpose(stack: Tensor) -> Tensor:
    return ops.transpose(stack, (0, 2, 1))


def plain(
    products: Products, stack: Tensor, coefficients: Coefficients, dtype: str
) -> Tensor:
    """The iteration as published, in `keras.ops` alone."""
    x = cast(stack, dtype)
    for row in coefficients:
        x = _one_step(x, row, products)
    return x


def fast(
    products: Products, stack: Tensor, coefficients: Coefficients, dtype: str
) -> Tensor:
    """The same function as `plain`, in the form that needs fewer FLOPs."""
    x, rows = cast(stack, dtype), list(coefficients)
    _, n, m = shape_of(x)
    is_fine = products.on_tensor_cores and dtype == "float16"
    lasts = is_fine or dtype not in HALF_TYPES
    while rows:
        # Two steps on an n × m matrix cost (8 m/n + 4) n³ multiplications, or
        # (4 m/n + 10) n³ in the Gram form.
        length = 2 if m > 1.5 * n else 1
        if length == 2 and lasts and _growth(rows[:3]) <= _MAX_GROWTH:
            length = 3
        run, rows = rows[:length], rows[length:]
        if len(run) > 1:
            x = _gram_steps(x, run, products)
        else:
            x = _one_step(x, run[0], products, folds=is_fine)
    return x


def _one_step(
    x: Tensor, row: Sequence[float], products: Products, folds: bool = False
) -> Tensor:
    a, b, c = row
    gram = products.symmetric(x)
    z = products.symmetric(gram, gram, gram, c, b, shift=a if folds else 0.0)
    return products.general(z, x, None if folds else x, beta=a)


def _gram_steps(
    x: Tensor, rows: Sequence[Sequence[float]], products: Products
) -> Tensor:
    """Iterates on the small Gram matrix (Zhang, Amsel, Chen and Dao, 2026).

    Rounding gives that matrix negative eigenvalues, which every step amplifies,
    so the caller restarts from `x` after a few steps. bfloat16 is stable for
    two steps. float16 and float32 are stable for three, unless the coefficients
    are steep. Five steps would cost float32 two digits.
    """
    r, q = products.symmetric(x), None
    for k, (a, b, c) in enumerate(rows, start=1):
        z = products.symmetric(r, r, r, c, b)
        if k < len(rows):
            h = products.symmetric(r, z, r, beta=a)
            r = products.symmetric(z, h, h, beta=a)
        if q is None:
            q = products.shifted(z, a)
        else:
            q = products.symmetric(q, z, q, beta=a)
    return products.general(q, x)


def _growth(rows: Sequence[Sequence[float]]) -> float:
    """What a run of Gram steps multiplies a spurious direction by."""
    eigenvalue, factors = _SPURIOUS, []
    for a, b, c in rows:
        factors.append(a + (b + c * eigenvalue) * eigenvalue)
        eigenvalue *= factors[-1] * factors[-1]
    return abs(math.prod(factors))
