"""A Triton kernel for symmetric products, which computes one triangle."""

import torch
import triton
from triton import language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from keras_optim._backends.torch.products import is_tall
from keras_optim._backends.torch.triton import programs
from keras_optim._types import Tensor

TILE, DEPTH = 128, 64
# With these, two programs fit the shared memory of a Hopper multiprocessor.
OPTIONS = programs.OPTIONS | {"num_warps": 4, "num_stages": 3}


# Triton reads annotations as types of its own, so only constants have them.
@triton.jit
def _load(  # type: ignore[no-untyped-def]
    stack, matrix, row, column, rows, columns,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BY_DESCRIPTOR: tl.constexpr,
):  # fmt: skip
    """A tile of a matrix, with zeros past its edges."""
    if BY_DESCRIPTOR:
        return stack.load([matrix, row, column]).reshape(ROWS, COLUMNS)
    else:
        i = row + tl.arange(0, ROWS)[:, None]
        j = column + tl.arange(0, COLUMNS)[None, :]
        start = stack + matrix.to(tl.int64) * rows * columns
        return tl.load(start + i * columns + j, (i < rows) & (j < columns), 0.0)


@triton.jit
def _store(  # type: ignore[no-untyped-def]
    stack, tile, matrix, row, column, side,
    TILE: tl.constexpr, BY_DESCRIPTOR: tl.constexpr,
):  # fmt: skip
    if BY_DESCRIPTOR:
        stack.store([matrix, row, column], tile.reshape(1, TILE, TILE))
    else:
        i = row + tl.arange(0, TILE)[:, None]
        j = column + tl.arange(0, TILE)[None, :]
        start = stack + matrix.to(tl.int64) * side * side
        tl.store(start + i * side + j, tile, (i < side) & (j < side))


@triton.jit
def kernel(  # type: ignore[no-untyped-def]
    x, y, z, out, side_in_words, depth_in_words, alpha, beta, shift,
    DTYPE: tl.constexpr, ADDS: tl.constexpr, TALL: tl.constexpr,
    TILE: tl.constexpr, DEPTH: tl.constexpr, BY_DESCRIPTOR: tl.constexpr,
):  # fmt: skip
    """`alpha * x @ y.mT + beta * z + shift * I`, or `x.mT @ y` if `TALL`."""
    # Triton tests an argument only for multiples of 16. This product shows it
    # that rows are whole 16-byte words, which it then loads in one go.
    side, depth = 8 * side_in_words, 8 * depth_in_words
    place, matrix = tl.program_id(0), tl.program_id(1)
    down = ((tl.sqrt_rn(8.0 * place + 1) - 1) * 0.5).to(tl.int32)
    i, j = down * TILE, (place - down * (down + 1) // 2) * TILE
    total = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, depth, DEPTH):
        if TALL:
            left = _load(
                x, matrix, k, i, depth, side, DEPTH, TILE, BY_DESCRIPTOR
            )
            right = _load(
                y, matrix, k, j, depth, side, DEPTH, TILE, BY_DESCRIPTOR
            )
            total = tl.dot(left.T, right, total)
        else:
            left = _load(
                x, matrix, i, k, side, depth, TILE, DEPTH, BY_DESCRIPTOR
            )
            right = _load(
                y, matrix, j, k, side, depth, TILE, DEPTH, BY_DESCRIPTOR
            )
            total = tl.dot(left, right.T, total)
    if ADDS:
        added = _load(z, matrix, i, j, side, side, TILE, TILE, BY_DESCRIPTOR)
        total = alpha * total + beta * added.to(tl.float32)
    if i == j:
        rows, columns = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
        tile = (total + tl.where(rows == columns, shift, 0.0)).to(DTYPE)
        # The next product reads this result transposed. Unless the result is
        # symmetric to the bit, the iteration is ten times less accurate.
        tile = tl.where(rows >= columns, tile, tile.T)
        _store(out, tile, matrix, i, j, side, TILE, BY_DESCRIPTOR)
    else:
        tile = total.to(DTYPE)
        _store(out, tile, matrix, i, j, side, TILE, BY_DESCRIPTOR)
        _store(out, tile.T, matrix, j, i, side, TILE, BY_DESCRIPTOR)


class SymmetricKernel:
    """`Products.symmetric` for 16-bit stacks whose sides are multiples of 8.

    Args:
        by_descriptor: Whether to use the copy engine of Hopper and later.
    """

    def __init__(self, by_descriptor: bool) -> None:
        self.by_descriptor = by_descriptor

    def __call__(
        self,
        x: Tensor,
        y: Tensor | None,
        z: Tensor | None,
        alpha: float,
        beta: float,
        shift: float,
    ) -> Tensor:
        batch, side, depth = x.shape
        tall = y is None and is_tall(x)
        x = x.mT if tall else x.contiguous()
        out = x.new_empty((batch, side, side))
        factors = (x, x if y is None else y.contiguous())
        squares = (out if z is None else z.contiguous(), out)
        tile = [DEPTH, TILE] if tall else [TILE, DEPTH]
        tiles = triton.cdiv(side, TILE)
        kernel[tiles * (tiles + 1) // 2, batch](
            *(self._operand(factor, tile) for factor in factors),
            *(self._operand(square, [TILE, TILE]) for square in squares),
            side // 8, depth // 8, alpha, beta, shift,
            DTYPE=tl.float16 if x.dtype is torch.float16 else tl.bfloat16,
            ADDS=z is not None, TALL=tall, TILE=TILE, DEPTH=DEPTH,
            BY_DESCRIPTOR=self.by_descriptor, **OPTIONS,
        )  # fmt: skip
        return out

    def _operand(self, stack: Tensor, tile: list[int]) -> Tensor:
        if not self.by_descriptor:
            return stack
        _, n, m = stack.shape  # An axis of length 1 may have any stride.
        return TensorDescriptor(stack, stack.shape, [n * m, m, 1], [1, *tile])
