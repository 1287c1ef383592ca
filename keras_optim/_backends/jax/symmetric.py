"""A Pallas kernel for symmetric products, which computes one triangle."""

from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as on_gpu

from keras_optim._linalg.newton_schulz import WrongResult
from keras_optim._types import Tensor

TILE, DEPTH, WARPS, STAGES = 128, 64, 4, 3


def product(
    x: Tensor,
    y: Tensor | None,
    z: Tensor | None,
    alpha: float,
    beta: float,
    shift: float,
    interpret: bool = False,
) -> Tensor:
    """`Products.symmetric` for 16-bit stacks of whole tiles."""
    batch, side, depth = x.shape
    tiles = side // TILE

    def kernel(left: Any, right: Any, *others: Any) -> None:
        place, matrix, out = pl.program_id(0), pl.program_id(1), others[-1]
        i = ((jnp.sqrt(8 * place.astype(jnp.float32) + 2) - 1) / 2).astype(
            jnp.int32
        )
        j = place - lax.shift_right_logical(i * (i + 1), jnp.int32(1))
        rows, columns = pl.ds(i * TILE, TILE), pl.ds(j * TILE, TILE)

        def add_product(k: Tensor, total: Tensor) -> Tensor:
            inner = pl.ds(k * DEPTH, DEPTH)
            return total + lax.dot_general(
                left[matrix, rows, inner],
                right[matrix, columns, inner],
                (((1,), (1,)), ((), ())),
                precision=lax.Precision.DEFAULT,
                preferred_element_type=jnp.float32,
            )

        total = jnp.zeros((TILE, TILE), jnp.float32)
        total = lax.fori_loop(0, depth // DEPTH, add_product, total)
        if z is not None:
            added = others[0][matrix, rows, columns].astype(jnp.float32)
            total = alpha * total + beta * added

        @pl.when(i == j)
        def on_the_diagonal() -> None:
            down = lax.broadcasted_iota(jnp.int32, total.shape, 0)
            across = lax.broadcasted_iota(jnp.int32, total.shape, 1)
            tile = jnp.where(down == across, total + shift, total)
            tile = tile.astype(x.dtype)
            # The next product reads this result transposed. Unless the result
            # is symmetric to the bit, the iteration is ten times less accurate.
            out[matrix, rows, columns] = jnp.where(down >= across, tile, tile.T)

        @pl.when(i != j)
        def off_it() -> None:
            tile = total.astype(x.dtype)
            out[matrix, rows, columns] = tile
            out[matrix, columns, rows] = tile.T

    call = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((batch, side, side), x.dtype),
        grid=(tiles * (tiles + 1) // 2, batch),
        compiler_params=on_gpu.CompilerParams(
            num_warps=WARPS, num_stages=STAGES
        ),
        interpret=interpret,
        name="symmetric_product",
    )
    return call(x, x if y is None else y, *(() if z is None else (z,)))


def prove(kernel: Any, dtype: str) -> None:
    """Raises `WrongResult` unless `kernel` agrees with NumPy on random data."""
    wide = np.random.default_rng(0).normal(size=(2, 2 * TILE, 3 * DEPTH))
    square = (wide @ wide.swapaxes(1, 2) / wide.shape[2]).astype(dtype)
    exact = square.astype("float64")
    expected = 0.5 * exact @ exact - 2 * exact + 3 * np.eye(2 * TILE)
    with jax.core.eval_context():
        run = jax.jit(lambda x: kernel(x, x, x, 0.5, -2.0, 3.0))
        actual = np.asarray(run(square)).astype("float64")
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    if (
        not error < jnp.finfo(dtype).eps
        or (actual != actual.swapaxes(1, 2)).any()
    ):
        raise WrongResult(f"a product is off by {error:.2g} of its size")
