"""The Newton-Schulz iteration, written over one primitive: a fused product."""

from collections.abc import Callable
from collections.abc import Sequence
from typing import Protocol

from keras import ops

from keras_optim._contracts.view import cut
from keras_optim._contracts.view import glue
from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._tensors import larger
from keras_optim._tensors import shape_of
from keras_optim._tensors import working_dtype
from keras_optim._types import Coefficients
from keras_optim._types import Shape
from keras_optim._types import Tensor

# Below this, an update fades with its matrix instead of being normalised, so
# momentum that only decays does not move a weight at full speed for ever.
NEGLIGIBLE = 1e-20


class Product(Protocol):
    """Computes `alpha * x @ y + beta * z` on stacks, rounding once.

    `y=None` stands for the transpose of `x`. `symmetric` promises that the
    result is.
    """

    def __call__(
        self,
        x: Tensor,
        y: Tensor | None = None,
        z: Tensor | None = None,
        *,
        alpha: float = 1.0,
        beta: float = 1.0,
        symmetric: bool = True,
    ) -> Tensor: ...


def fuse(matmul: Callable[[Tensor, Tensor | None], Tensor]) -> Product:
    """Makes a `Product` of a matmul whose result is in the working type."""

    def product(
        x: Tensor,
        y: Tensor | None = None,
        z: Tensor | None = None,
        *,
        alpha: float = 1.0,
        beta: float = 1.0,
        symmetric: bool = True,
    ) -> Tensor:
        result = matmul(x, y)
        if z is not None:
            result = alpha * result + beta * cast(z, dtype_of(result))
        return cast(result, dtype_of(x))

    return product


def widened_matmul(x: Tensor, y: Tensor | None) -> Tensor:
    wide = working_dtype(dtype_of(x))
    x = cast(x, wide)
    return x @ (transpose(x) if y is None else cast(y, wide))


def transpose(stack: Tensor) -> Tensor:
    return ops.transpose(stack, (0, 2, 1))


def plain(stack: Tensor, coefficients: Coefficients, dtype: str) -> Tensor:
    """The iteration as published, in `keras.ops` alone."""
    x, product = cast(stack, dtype), fuse(widened_matmul)
    for row in coefficients:
        x = _one_step(x, row, product)
    return x


def fast(
    stack: Tensor, coefficients: Coefficients, dtype: str, product: Product
) -> Tensor:
    """The same function as `plain`, in the form that needs fewer FLOPs."""
    x, rows = cast(stack, dtype), list(coefficients)
    _, n, m = shape_of(x)
    # Two steps cost 8 m/n + 4 units of n^3, or 4 m/n + 10 in the Gram form.
    while m > 1.5 * n and len(rows) >= 2:
        x = _two_gram_steps(x, rows.pop(0), rows.pop(0), product)
    for row in rows:
        x = _one_step(x, row, product)
    return x


def _one_step(x: Tensor, row: Sequence[float], product: Product) -> Tensor:
    a, b, c = row
    gram = product(x)
    z = product(gram, gram, gram, alpha=c, beta=b)
    return product(z, x, x, beta=a, symmetric=False)


def _two_gram_steps(
    x: Tensor, first: Sequence[float], second: Sequence[float], product: Product
) -> Tensor:
    """Iterates on the small Gram matrix (Zhang, Amsel, Chen and Dao, 2026).

    Rounding gives it negative eigenvalues that every step amplifies. Going
    back to `x` after two steps is what keeps bfloat16 stable.
    """
    a, b, c = first
    r = product(x)
    z = product(r, r, r, alpha=c, beta=b)
    h = product(r, z, r, beta=a)
    r = product(z, h, h, beta=a)
    wide = working_dtype(dtype_of(z))
    identity = ops.eye(shape_of(z)[1], dtype=wide)
    q = cast(cast(z, wide) + a * identity, dtype_of(z))
    a, b, c = second
    z = product(r, r, r, alpha=c, beta=b)
    q = product(q, z, q, beta=a)
    return product(q, x, symmetric=False)


def normalize(stack: Tensor) -> Tensor:
    """Gives each matrix a Frobenius norm of 1, whatever its magnitude."""
    peak = ops.max(ops.abs(stack), axis=(1, 2), keepdims=True)
    stack = stack * (1 / ops.clip(peak, NEGLIGIBLE, 1 / NEGLIGIBLE))
    norm = ops.sqrt(ops.sum(stack * stack, axis=(1, 2), keepdims=True))
    return stack * (1 / larger(norm, 1.0))


def on_blocks(
    blocks: Sequence[Tensor], iterate: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """Runs `iterate` once per shape, on normalised matrices laid wide."""
    by_shape: dict[Shape, list[int]] = {}
    for i, block in enumerate(blocks):
        by_shape.setdefault(shape_of(block)[1:], []).append(i)
    results = list(blocks)
    for (n, m), members in by_shape.items():
        stack = normalize(glue([blocks[i] for i in members], axis=0))
        done = transpose(iterate(transpose(stack))) if n > m else iterate(stack)
        sizes = [blocks[i].shape[0] for i in members]
        for i, block in zip(members, cut(done, sizes, axis=0)):
            results[i] = cast(block, dtype_of(stack))
    return results
