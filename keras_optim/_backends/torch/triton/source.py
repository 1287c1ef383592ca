"""Writes a traced pass as Triton kernels. Each serves all weights of a shape.

Each program of a launch works on one tile of one weight. A reduction over a
whole weight therefore takes an earlier launch of its own. Scalar state is
written by a last launch, since every program has to read its old value.
"""

import dataclasses
import math
from collections.abc import Iterable
from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any

from keras_optim._backends.torch import tracing
from keras_optim._backends.torch.triton import extents
from keras_optim._backends.torch.triton import operations
from keras_optim._backends.torch.triton import tiles
from keras_optim._backends.torch.triton.extents import Extent
from keras_optim._contracts.view import MatrixView
from keras_optim._linalg import norms
from keras_optim._step.paths import Unsuited
from keras_optim._types import Tensor

GATE, INDICES, PARTIAL = "launch.gate", "launch.indices", "launch.partial"
_START = {"sum": "0.0", "max": "float('-inf')", "min": "float('inf')"}
_COMBINE = {
    "sum": "{} + {}",
    "max": "tl.maximum({}, {})",
    "min": "tl.minimum({}, {})",
}


@dataclasses.dataclass(frozen=True)
class Stage:
    """One launch.

    Attributes:
        text: The kernel's source. Its arguments are `size`, then `names`.
        names: What to pass. A name with an index is a piece of an operand.
        tiling: How a weight is cut.
        reductions: The name and the kind of each result. Every program leaves
            its part of it in `PARTIAL`.
    """

    text: str
    names: list[str | tuple[str, int]]
    tiling: tiles.Tiling
    reductions: list[tuple[str, str]]


class Source:
    """The stages of one traced function.

    Args:
        traced: The function.
        view: That of the weight.
        specs: Of the tensors that are found through tables of addresses.
        operands: Inputs and results that the function sees in the weight's
            shape, but that are stored as stacks of matrices. Each has a tensor
            of `(weights, strips, rows, columns)` for each piece of `view`.
    """

    def __init__(
        self,
        traced: tracing.Traced,
        view: MatrixView,
        specs: Mapping[str, tracing.Spec],
        operands: Mapping[str, Sequence[Tensor]],
    ) -> None:
        self.view, self.specs, self.operands = view, specs, operands
        self.nodes = list(traced.module.graph.nodes)
        self.extents = extents.Extents(traced.module.graph, view.shape)
        self.inputs = {node: k for k, node in traced.placeholders().items()}
        self.results = traced.results()

    def writing(self) -> list[Stage]:
        """Stages that store every result, unless the gate is shut."""
        stages: list[Stage] = []
        known: set[Any] = set()
        pending = [n for n in self.nodes if self.reduces(n, Extent.WEIGHT)]
        while pending:
            now = [
                node
                for node in pending
                if not set(pending)
                & set(self.extents.needs(node.all_input_nodes, known))
            ]
            stages.append(_Writer(self, known, now, {}).reducing(now))
            known |= set(now)
            pending = [node for node in pending if node not in known]
        last = {k: x for k, x in self.results.items() if self.is_number(k)}
        first = {k: x for k, x in self.results.items() if k not in last}
        return stages + [
            _Writer(self, known, list(results.values()), results).storing()
            for results in (first, last)
            if results
        ]

    def measuring(self, pieces: Sequence[tiles.Matrices]) -> list[Stage]:
        """One stage for each piece, which sums the squares of each result."""
        if any(map(extents.is_reduction, self.nodes)):
            raise Unsuited("What is measured has a reduction of its own.")
        targets = list(self.results.values())
        return [_Writer(self, set(), targets, {}).measuring(x) for x in pieces]

    def reduces(self, node: Any, extent: Extent) -> bool:
        return extents.is_reduction(node) and self.extents.of[node] is extent

    def extent_of(self, name: str) -> Extent:
        if name in self.operands:
            return Extent.ENTRY
        return self.extents.of_shape(self.specs[name].shape)

    def is_number(self, name: str) -> bool:
        return self.extent_of(name) is Extent.WEIGHT


class _Writer:
    """Writes one stage, which works out `targets` and stores `stored`."""

    def __init__(
        self,
        source: Source,
        known: set[Any],
        targets: list[Any],
        stored: dict[str, Any],
    ) -> None:
        self.source, self.known, self.stored = source, set(known), stored
        self.of = source.extents.of
        self.lines: list[str] = []
        self.names: dict[Any, str] = {}
        self.done: set[Any] = set()
        self.depth = 1
        needed = source.extents.needs(targets, self.known)
        self.row_sums = [n for n in needed if source.reduces(n, Extent.ROW)]
        written = set(map(source.extent_of, stored))
        self.tiling = tiles.choose(
            source.view.shape,
            owns_rows=bool(self.row_sums) or Extent.ROW in written,
            is_one=written == {Extent.WEIGHT},
        )
        self.has_places = any(
            self.of[n] in (Extent.ROW, Extent.COLUMN) for n in needed
        )

    def storing(self) -> Stage:
        source = self.source
        entries = {
            k: x
            for k, x in self.stored.items()
            if source.extent_of(k) is Extent.ENTRY
        }
        self._begin(gated=True)
        if entries:
            self._sweep(entries.values(), lambda: self._store(entries))
        rest = {k: x for k, x in self.stored.items() if k not in entries}
        if rest:
            self._work_out(rest.values())
            # All threads must have read a row's old value before one of them
            # overwrites it.
            self._say("tl.debug_barrier()")
            self._store(rest)
        return self._stage([])

    def reducing(self, nodes: list[Any]) -> Stage:
        self._begin(gated=True)
        self._reduce(nodes)
        for i, node in enumerate(nodes):
            self._leave_partial(i, operations.variable(node))
        return self._stage([(node.name, _kind(node)) for node in nodes])

    def measuring(self, matrices: tiles.Matrices) -> Stage:
        self.tiling = matrices
        self._begin(gated=False)
        self._work_out(self.source.results.values())
        for i, node in enumerate(self.source.results.values()):
            value = f"{operations.variable(node)}.to(tl.float32)"
            self._say(f"x = tl.where(inside, {value}, 0.0)")
            self._say(_squares("total", norms.GROW))
            self._say("if not total < float('inf'):")
            self._say("    " + _squares("total", norms.SHRINK))
            self._leave_partial(i, "total")
        return self._stage([(name, "sum") for name in self.source.results])

    def _begin(self, gated: bool) -> None:
        if gated:
            self._say(f"if tl.load({self._argument(GATE)}):")
            self.depth += 1
        self._say("slot = tl.program_id(1).to(tl.int64)")
        self._say(f"index = tl.load({self._argument(INDICES)} + slot)")
        self._say(*self.tiling.outer(self.has_places))
        if not self.tiling.loop:
            self._say(*self.tiling.inner())
        pending = list(self.row_sums)
        while pending:
            now = [
                node
                for node in pending
                if not set(pending) & set(self._needs(node.all_input_nodes))
            ]
            self._reduce(now)
            pending = [node for node in pending if node not in now]

    def _sweep(self, targets: Iterable[Any], use: Any) -> None:
        """Works out `targets` for each tile, and calls `use`."""
        targets = list(targets)
        if not self.tiling.loop:
            self._work_out(targets)
            use()
            return
        outer = (Extent.WEIGHT, Extent.ROW)
        self._work_out(n for n in self._needs(targets) if self.of[n] in outer)
        done = set(self.done)
        self._say(self.tiling.loop)
        self.depth += 1
        self._say(*self.tiling.inner())
        self._work_out(targets)
        use()
        self.depth -= 1
        self.done = done

    def _reduce(self, nodes: list[Any]) -> None:
        loops, shape = bool(self.tiling.loop), self.tiling.tile
        for node in nodes if loops else ():
            start = _START[_kind(node)]
            self._say(f"a_{node.name} = tl.full({shape}, {start}, tl.float32)")

        def gather() -> None:
            for node in nodes:
                if not node.meta["val"].is_floating_point():
                    raise Unsuited("Only floating values are reduced.")
                kind, total = _kind(node), f"a_{node.name}"
                value = f"{operations.variable(node.args[0])}.to(tl.float32)"
                value = f"tl.where(inside, {value}, {_START[kind]})"
                value = _COMBINE[kind].format(total, value) if loops else value
                self._say(f"{total} = {value}")

        self._sweep([node.args[0] for node in nodes], gather)
        for node in nodes:
            by_row = self.of[node] is Extent.ROW
            axes = ", 1, keep_dims=True" if by_row else ""
            value = f"tl.{_kind(node)}(a_{node.name}{axes})"
            if operations.name_of(node) == "mean":
                shape = self.source.view.shape
                value += f" / {math.prod(shape[1:])}" if by_row else " / size"
            dtype = operations.type_name(node.meta["val"].dtype)
            self._say(f"{operations.variable(node)} = ({value}).to({dtype})")
        self.done |= set(nodes)

    def _needs(self, targets: Iterable[Any]) -> list[Any]:
        needed = self.source.extents.needs(targets, self.known | self.done)
        return [node for node in needed if node not in self.done]

    def _work_out(self, targets: Iterable[Any]) -> None:
        needed = self._needs(targets)
        # All loads come first, so that they are in flight together.
        for node in sorted(needed, key=lambda n: n not in self.source.inputs):
            self._say(f"{operations.variable(node)} = {self._value(node)}")
        self.done |= set(needed)

    def _value(self, node: Any) -> str:
        name = self.source.inputs.get(node)
        if node in self.known:
            return f"tl.load({self._argument(node.name)} + slot)"
        if name is None and extents.is_place(node):
            place = "row" if self.of[node] is Extent.ROW else "column"
            return f"{place}.to({operations.type_name(node.meta['val'].dtype)})"
        if name is None:
            return operations.expression(node)
        if name == tracing.CLIP_FACTOR:
            return f"tl.load({self._argument(name)} + slot)"
        if name not in self.source.specs and name not in self.source.operands:
            return f"tl.load({self._argument(name)})"
        places = self._places(name)
        loads = [
            f"tl.load({at}, {mask})" if mask else f"tl.load({at})"
            for at, mask, _ in places
        ]
        value = loads[-1]
        for load, (_, _, is_own) in zip(loads[:-1], places):
            value = f"tl.where({is_own}, {load}, {value})"
        return f"{value}.to({operations.type_name(node.meta['val'].dtype)})"

    def _store(self, results: Mapping[str, Any]) -> None:
        for name, node in results.items():
            for at, mask, _ in self._places(name):
                value = operations.variable(node)
                self._say(
                    f"tl.store({at}, {value}{', ' + mask if mask else ''})"
                )

    def _places(self, name: str) -> list[tuple[str, str, str]]:
        """For each piece: addresses, their mask, and which entries it holds."""
        source = self.source
        if name in source.operands:
            return [
                tiles.in_piece(self._argument((name, i)), source.view, i, x)
                for i, x in enumerate(source.operands[name])
            ]
        dtype = operations.type_name(source.specs[name].dtype)
        address = f"tl.load({self._argument(name)} + index)"
        start = f"tl.multiple_of({address}.to(tl.pointer_type({dtype})), 16)"
        offset, mask = {
            Extent.ENTRY: (" + at", "inside"),
            Extent.ROW: (" + row", "has_row"),
            Extent.WEIGHT: ("", ""),
        }[source.extent_of(name)]
        return [(start + offset, mask, "")]

    def _leave_partial(self, place: int, value: str) -> None:
        row = f"{place} * tl.num_programs(1) + slot"
        at = f"({row}) * tl.num_programs(0) + tl.program_id(0)"
        self._say(f"tl.store({self._argument(PARTIAL)} + {at}, {value})")

    def _argument(self, name: str | tuple[str, int]) -> str:
        return self.names.setdefault(name, f"p{len(self.names)}")

    def _say(self, *lines: str) -> None:
        self.lines += ["    " * self.depth + line for line in lines]

    def _stage(self, reductions: list[tuple[str, str]]) -> Stage:
        head = f"def kernel(size, {', '.join(self.names.values())}):"
        text = "\n".join([head, *self.lines, ""])
        return Stage(text, list(self.names), self.tiling, reductions)


def _kind(node: Any) -> str:
    return extents.REDUCTIONS[operations.name_of(node)]


def _squares(name: str, scale: float) -> str:
    """The tile's sum of squares in float64, from float32 at `scale`."""
    total = f"tl.sum((x * {scale!r}) * (x * {scale!r})).to(tl.float64)"
    return f"{name} = {total} * tl.full((), {scale**-2!r}, tl.float64)"
