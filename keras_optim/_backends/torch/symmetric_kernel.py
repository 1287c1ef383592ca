"""A batched product whose result is symmetric: one triangle is computed."""

import contextlib

import torch
import triton
from triton import language as tl

from keras_optim._types import Tensor

TILE, DEPTH = 128, 64
OPTIONS = {"num_warps": 8, "num_stages": 3}


# Triton reads annotations as types of its own, so only constants have them.
@triton.jit
def kernel(  # type: ignore[no-untyped-def]
    x, y, z, out, n, depth, alpha, beta,
    x_batch, x_row, x_column, y_batch, y_row, y_column,
    ADDS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`out = alpha * x @ y + beta * z`, for contiguous `z` and `out`."""
    tile_row, tile_column = tl.program_id(1), tl.program_id(0)
    if tile_column > tile_row:
        return
    matrix = tl.program_id(2).to(tl.int64)
    rows = (tile_row * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    columns = (tile_column * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
    x_rows = x + matrix * x_batch + rows * x_row
    y_columns = y + matrix * y_batch + columns * y_column

    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, DEPTH):
        inner = (start + tl.arange(0, DEPTH)).to(tl.int64)
        across, down = inner[None, :], inner[:, None]
        left = tl.load(
            x_rows + across * x_column, (rows < n) & (across < depth), 0.0
        )
        right = tl.load(
            y_columns + down * y_row, (down < depth) & (columns < n), 0.0
        )
        total = tl.dot(left, right, total)

    inside = (rows < n) & (columns < n)
    lower = matrix * n * n + rows * n + columns
    if ADDS:
        total = alpha * total + beta * tl.load(z + lower, inside, 0.0).to(
            tl.float32
        )
    result = total.to(out.dtype.element_ty)
    tl.store(out + lower, result, inside)
    if tile_column < tile_row:
        tl.store(out + matrix * n * n + columns * n + rows, result, inside)


def symmetric_product(
    x: Tensor, y: Tensor | None, z: Tensor | None, alpha: float, beta: float
) -> Tensor:
    """A `newton_schulz.Product` for results that are known to be symmetric."""
    y = x.mT if y is None else y
    batch, n, depth = x.shape
    out = x.new_empty((batch, n, n))
    tiles = triton.cdiv(n, TILE)
    with torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext():
        kernel[(tiles, tiles, batch)](
            x, y, out if z is None else z.contiguous(), out,
            n, depth, alpha, beta, *x.stride(), *y.stride(),
            ADDS=z is not None, TILE=TILE, DEPTH=DEPTH, **OPTIONS,
        )  # fmt: skip
    return out
