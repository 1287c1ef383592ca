"""How a weight is read as matrices."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

from keras import ops

from keras_optim._types import Shape
from keras_optim._types import Tensor


@dataclasses.dataclass(frozen=True)
class MatrixView:
    """A weight's shape and the meaning of its axes.

    A **block** is a stack of equal matrices, of shape `(batch, fan_in,
    fan_out)`. A weight has one for each of its `splits`.

    Attributes:
        shape: The shape of the weight.
        input_axes: Empty if the weight is not read as matrices.
        batch_axes: Axes along which each index is a matrix of its own.
        splits: Sizes of the pieces that the last axis is cut into, if any.
        is_per_example: Whether it is the kernel of a Dense layer that sees one
            row an example, and not a sequence or an image.

    Example:

    >>> view = rules.MatrixView((8, 2, 4), input_axes=(0,))
    >>> view.matrices
    [(8, 8)]
    """

    shape: Shape
    input_axes: tuple[int, ...] = ()
    batch_axes: tuple[int, ...] = ()
    splits: tuple[int, ...] = ()
    is_per_example: bool = False

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def axes(self) -> tuple[tuple[int, ...], ...]:
        """All that decides which entries make up which matrix."""
        return self.shape, self.input_axes, self.batch_axes, self.splits

    @property
    def row_axes(self) -> tuple[int, ...]:
        """The axes within one row. Each entry of a vector is a row."""
        return tuple(range(1, len(self.shape)))

    def per_row(self, vector: Tensor) -> Tensor:
        """Shapes one value per row so that it broadcasts over the rows."""
        return vector[(..., *[None] * len(self.row_axes))]

    @property
    def order(self) -> tuple[int, ...]:
        """The axes as a block has them: batch, input, output."""
        return _order(len(self.shape), self.batch_axes + self.input_axes)

    @property
    def _in_order(self) -> bool:
        """Whether a piece becomes its block by a reshape alone."""
        return self.order == tuple(range(len(self.shape)))

    @property
    def pieces(self) -> list[Shape]:
        """The shapes that `splits` cuts the weight into."""
        return [(*self.shape[:-1], n) for n in self.splits or self.shape[-1:]]

    @functools.cached_property
    def blocks(self) -> tuple[Shape, ...]:
        """`(batch, fan_in, fan_out)` for each piece."""
        if not self.input_axes:
            return ()
        outputs = self.order[len(self.batch_axes + self.input_axes) :]
        groups = (self.batch_axes, self.input_axes, outputs)
        return tuple(
            tuple(math.prod(piece[a] for a in axes) for axes in groups)
            for piece in self.pieces
        )

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """`(fan_in, fan_out)` for each matrix."""
        return [(n, m) for batch, n, m in self.blocks for _ in range(batch)]

    def split(self, x: Tensor) -> list[Tensor]:
        """Turns a tensor of the weight's shape into its blocks."""
        pieces = cut(x, self.splits, axis=-1)
        if not self._in_order:
            pieces = [ops.transpose(piece, self.order) for piece in pieces]
        return [ops.reshape(p, block) for p, block in zip(pieces, self.blocks)]

    def join(self, blocks: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`."""
        pieces = [
            ops.reshape(block, [piece[a] for a in self.order])
            for block, piece in zip(blocks, self.pieces)
        ]
        if not self._in_order:
            back = [self.order.index(a) for a in range(len(self.shape))]
            pieces = [ops.transpose(piece, back) for piece in pieces]
        return glue(pieces, axis=-1)


@functools.cache
def _order(rank: int, first: tuple[int, ...]) -> tuple[int, ...]:
    return first + tuple(axis for axis in range(rank) if axis not in first)


def cut(x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
    """Cuts the first or the last axis into pieces of the given sizes."""
    if len(sizes) < 2:
        return [x]
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x[a:b] if axis == 0 else x[..., a:b] for a, b in edges]


def glue(pieces: Sequence[Tensor], axis: int) -> Tensor:
    """The inverse of `cut`."""
    return pieces[0] if len(pieces) == 1 else ops.concatenate(pieces, axis)
