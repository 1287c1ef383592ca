"""How a weight is cut among the programs of a launch, as Triton source.

The source defines `at`, the place of each entry of a tile within its weight,
and `inside`, their mask. Where needed, it also defines `row`, `column` and
`has_row`.
"""

import dataclasses
import math
from collections.abc import Sequence

from keras_optim._contracts.view import MatrixView
from keras_optim._types import Shape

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
        """The lines that a program runs once."""
        (tile,) = self.tile
        return [
            f"at = {self._program} * {tile} + tl.arange(0, {tile})",
            "inside = at < size",
            *self._places(has_places),
        ]

    def inner(self) -> list[str]:
        """The lines that it runs for each tile."""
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
    """One program for a weight, which touches none of its entries."""

    @property
    def warps(self) -> int:
        return 1

    def programs(self, size: int) -> int:
        return 1

    def outer(self, has_places: bool) -> list[str]:
        return []


class Rows(Tiling):
    """Whole rows for each program. It goes along long ones in a loop."""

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
    """Tiles that each lie within one matrix of one piece of a view."""

    def __init__(self, view: MatrixView, piece: int) -> None:
        super().__init__(view.shape)
        sizes = view.splits or view.shape[-1:]
        own = (*view.shape[:-1], sizes[piece])
        strides = [math.prod(view.shape[a + 1 :]) for a in range(len(own))]
        axes = list(enumerate(zip(own, strides)))
        self.start = sum(sizes[:piece])
        self.batch = [x for a, x in axes if a in view.batch_axes]
        self.within = [x for a, x in axes if a not in view.batch_axes]
        self.is_whole = not (view.splits or view.batch_axes)

    @property
    def tile(self) -> Shape:
        return (MEASURED_TILE,)

    @property
    def warps(self) -> int:
        return MEASURED_WARPS

    @property
    def count(self) -> int:
        return math.prod(size for size, _ in self.batch)

    def programs(self, size: int) -> int:
        size = size if self.is_whole else self._size
        return self.count * super().programs(size)

    def outer(self, has_places: bool) -> list[str]:
        if self.is_whole:
            return super().outer(has_places)
        (tile,), each = self.tile, super().programs(self._size)
        return [
            f"matrix = {self._program} // {each}",
            f"place = {self._program} % {each} * {tile} + tl.arange(0, {tile})",
            f"inside = place < {self._size}",
            f"at = {self.start} + {offset('matrix', self.batch) or 0}"
            f" + {offset('place', self.within) or '0 * place'}",
            *self._places(has_places),
        ]

    @property
    def _size(self) -> int:
        return math.prod(size for size, _ in self.within)


def choose(shape: Shape, owns_rows: bool, is_one: bool) -> Tiling:
    return (One if is_one else Rows if owns_rows else Tiling)(shape)


def in_piece(
    pointer: str, view: MatrixView, piece: int, strides: Sequence[int]
) -> tuple[str, str, str]:
    """Where entries lie in a strided stack of one piece of every weight.

    Returns their addresses, the mask for those, and which entries are the
    piece's. Where all have one address, it is a scalar and has no mask.
    """
    start, last = sum(view.splits[:piece]), view.shape[-1]
    within = offset("at", list(zip(view.shape, strides[1:])))
    address = f"{pointer} + (slot * {strides[0]} - {start * strides[-1]})"
    is_own, mask = "", "inside"
    if view.splits:
        end = start + view.splits[piece]
        is_own = f"(at % {last} >= {start}) & (at % {last} < {end})"
        mask = f"inside & {is_own}"
    if not within:
        return address, "", is_own
    return f"{address} + ({within})", mask, is_own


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
