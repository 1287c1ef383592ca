"""How a weight is cut among the programs of a launch, as Triton source.

The source defines `at`, the place of each entry of a tile within its weight,
and `inside`, their mask. Where needed, it also defines `row`, `column` and
`has_row`.
"""

import dataclasses
import math
from collections.abc import Sequence

from keras_optim._contracts.view import MatrixView
from keras_optim._step.orthogonal.strips import Strips
from keras_optim._types import Shape
from keras_optim._types import Tensor

FLAT_TILE, FLAT_WARPS = 2048, 8
ROW_TILE, ROW_ENTRIES_PER_THREAD, LONGEST_ROW = 1024, 8, 8192
MEASURED_TILE, MEASURED_WARPS = 4096, 4


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Tiles of consecutive entries."""

    shape: Shape

    @property
    def tile(self) -> Shape:
        return (FLAT_TILE,)

    @property
    def warps(self) -> int:
        return FLAT_WARPS

    @property
    def loop(self) -> str:
        """The head of the loop, if a program has more than one tile."""
        return ""

    def programs(self, size: int) -> int:
        return -(-size // self.tile[0])

    def outer(self, has_places: bool) -> list[str]:
        """The statements that a program runs once."""
        (tile,) = self.tile
        return [
            f"at = {self._program} * {tile} + tl.arange(0, {tile})",
            "inside = at < size",
            *self._places(has_places),
        ]

    def inner(self) -> list[str]:
        """The statements that a program runs for each tile."""
        return []

    @property
    def _columns(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def _program(self) -> str:
        is_huge = math.prod(self.shape) > 2**30
        return "tl.program_id(0)" + ".to(tl.int64)" * is_huge

    def _places(self, has_places: bool) -> list[str]:
        return has_places * [
            f"row, column = at // {self._columns}, at % {self._columns}",
            "has_row = inside",
        ]


class One(Tiling):
    """One program for each weight, for a stage that writes only scalars."""

    @property
    def warps(self) -> int:
        return 1

    def programs(self, size: int) -> int:
        return 1

    def outer(self, has_places: bool) -> list[str]:
        return []


class Rows(Tiling):
    """Gives each program whole rows. A program loops along a long row."""

    @property
    def tile(self) -> Shape:
        columns = 1 << (self._columns - 1).bit_length()
        if columns > LONGEST_ROW:
            return 1, LONGEST_ROW // 2
        return max(ROW_TILE // columns, 1), columns

    @property
    def warps(self) -> int:
        threads = math.prod(self.tile) // ROW_ENTRIES_PER_THREAD
        return min(max(threads // 32, 1), 16)

    @property
    def loop(self) -> str:
        if self._columns <= self.tile[1]:
            return ""
        return f"for start in range(0, {self._columns}, {self.tile[1]}):"

    def programs(self, size: int) -> int:
        return -(-size // (self._columns * self.tile[0]))

    def outer(self, has_places: bool) -> list[str]:
        rows = self.tile[0]
        return [
            f"row = {self._program} * {rows} + tl.arange(0, {rows})[:, None]",
            f"has_row = row * {self._columns} < size",
        ]

    def inner(self) -> list[str]:
        start = "start + " if self.loop else ""
        return [
            f"column = {start}tl.arange(0, {self.tile[1]})[None, :]",
            f"at = row * {self._columns} + column",
            f"inside = has_row & (column < {self._columns})",
        ]


class Matrices(Tiling):
    """Tiles that each lie within one strip of one piece of a view.

    Args:
        view: The weight's. Without input axes, the weight is one matrix.
        piece: The place of the piece among the view's splits.
        strips: How the matrices of that piece are cut, if they are.
    """

    def __init__(
        self, view: MatrixView, piece: int, strips: Strips | None
    ) -> None:
        super().__init__(view.shape)
        self.view, self.piece = view, piece
        self.strips = strips or Strips((1, 1, view.size))
        self.count, *sides = self.strips.shape
        self._size = math.prod(sides)
        self._is_whole = self.count == 1 and not view.splits

    @property
    def tile(self) -> Shape:
        return (MEASURED_TILE,)

    @property
    def warps(self) -> int:
        return MEASURED_WARPS

    def programs(self, size: int) -> int:
        size = size if self._is_whole else self._size
        return self.count * super().programs(size)

    def outer(self, has_places: bool) -> list[str]:
        if self._is_whole:
            return super().outer(has_places)
        view, strips = self.view, self.strips
        (tile,), each = self.tile, super().programs(self._size)
        (_, fan_in, fan_out), (_, height, width) = strips.block, strips.shape
        # Neighbouring places have to be neighbours in memory.
        i, j = f"place // {width}", f"place % {width}"
        if len(view.shape) - 1 in view.input_axes:
            i, j = f"place % {height}", f"place // {height}"
        if strips.cuts_inputs:
            i += f" + strip % {strips.count} * {height}"
        else:
            j += f" + strip % {strips.count} * {width}"
        sizes = view.pieces[self.piece]
        strides = [math.prod(view.shape[a + 1 :]) for a in range(len(sizes))]
        terms = [
            offset(index, [(sizes[a], strides[a]) for a in axes])
            for index, axes in zip(("matrix", "i", "j"), _roles(view))
        ]
        is_inside = [f"(place < {self._size})"]
        if strips.count * strips.width > min(fan_in, fan_out):
            is_inside += [f"(i < {fan_in})", f"(j < {fan_out})"]
        start = f"{sum(view.splits[: self.piece])} + 0 * place"
        return [
            f"strip = {self._program} // {each}",
            f"place = {self._program} % {each} * {tile} + tl.arange(0, {tile})",
            f"matrix, i, j = strip // {strips.count}, {i}, {j}",
            f"inside = {' & '.join(is_inside)}",
            f"at = {' + '.join([start, *filter(None, terms)])}",
            *self._places(has_places),
        ]


def choose(shape: Shape, owns_rows: bool, is_one: bool) -> Tiling:
    return (One if is_one else Rows if owns_rows else Tiling)(shape)


def in_piece(
    pointer: str, view: MatrixView, piece: int, operand: Tensor
) -> tuple[str, str, str]:
    """Finds the entries of a tile in one piece of an operand.

    Returns:
        Their addresses, the mask for those, and which entries are the piece's.
        If they all have one address, it is a scalar and has no mask.
    """
    strips = strips_in(view.blocks[piece], operand)
    by_weight, by_strip, *by_side = operand.stride()
    start, last = sum(view.splits[:piece]), view.shape[-1]

    def position(by_role: Sequence[int]) -> str:
        """An entry's offset, given the strides of matrix, input and output."""
        strides, sizes = [0] * len(view.shape), view.pieces[piece]
        for axes, stride in zip(_roles(view), by_role):
            for k, axis in enumerate(axes):
                inner = math.prod(sizes[a] for a in axes[k + 1 :])
                strides[axis] = stride * inner * (sizes[axis] > 1)
        within = offset("at", list(zip(view.shape, strides)))
        return within and f"({within} - {start * strides[-1]})"

    terms = [position([by_strip * strips.count, *by_side])]
    if strips.count > 1:
        # Each strip starts this much further on than the uncut side would.
        gap = by_strip - strips.width * by_side[not strips.cuts_inputs]
        index = position([0, 1, 0] if strips.cuts_inputs else [0, 0, 1])
        terms.append(f"{index} // {strips.width} * {gap}" if gap else "")
    is_own, mask = "", "inside"
    if view.splits:
        end = start + view.splits[piece]
        is_own = f"(at % {last} >= {start}) & (at % {last} < {end})"
        mask = f"inside & {is_own}"
    address = f"{pointer} + slot * {by_weight}"
    if not any(terms):
        return address, "", is_own
    return f"{address} + ({' + '.join(filter(None, terms))})", mask, is_own


def strips_in(block: Shape, operand: Tensor) -> Strips:
    """How `block` is cut in an operand of `(weights, strips, *sides)`."""
    return Strips(block, operand.shape[1] // block[0])


def _roles(view: MatrixView) -> list[tuple[int, ...]]:
    """The weight's axes that count its matrices, inputs and outputs."""
    first = len(view.batch_axes + view.input_axes)
    return [view.batch_axes, view.input_axes, view.order[first:]]


def offset(place: str, axes: Sequence[tuple[int, int]]) -> str:
    """From a place in row-major order to an offset, by sizes and strides."""
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size > 1:
            merged.append((size, stride))
    terms = []
    for axis, (size, stride) in enumerate(merged):
        inner = math.prod(size for size, _ in merged[axis + 1 :])
        index = place + (inner > 1) * f" // {inner}" + (axis > 0) * f" % {size}"
        if stride:
            terms.append(index + (stride > 1) * f" * {stride}")
    return " + ".join(terms)
