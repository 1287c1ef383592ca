"""Reads a traced pass as work on a table of rows.

Each value in it belongs to an entry, to a row or to the whole weight. That is
all that a kernel needs to know of shapes.
"""

import enum
import math
from collections.abc import Iterable
from typing import Any

from keras_optim._backends.torch.triton import operations
from keras_optim._step.paths import Unsuited
from keras_optim._types import Shape

REDUCTIONS = {"sum": "sum", "mean": "sum", "amax": "max", "amin": "min"}
REDUCTIONS |= {"max": "max", "min": "min"}


class Extent(enum.IntEnum):
    """What one number of a value stands for."""

    WEIGHT = 0
    ROW = 1
    ENTRY = 2
    # The only value of this extent is the index of an entry's column.
    COLUMN = 3


class Extents:
    """The extent of each node of a graph that was traced for `shape`."""

    def __init__(self, graph: Any, shape: Shape) -> None:
        self.shape, self.size = shape, math.prod(shape)
        self.nodes = list(graph.nodes)
        self.of: dict[Any, Extent] = {}
        for node in graph.nodes:
            if node.op != "output" and operations.name_of(node) != "arange":
                self.of[node] = self._checked(node)

    def needs(self, targets: Iterable[Any], known: set[Any]) -> list[Any]:
        """The nodes to work out for `targets`, in order. `known` are loaded."""
        needed, pending = set(), list(targets)
        while pending:
            if (node := pending.pop()) not in needed:
                needed.add(node)
                is_leaf = operations.fill_value(node) is not None
                if not (is_leaf or node in known or is_place(node)):
                    pending += node.all_input_nodes
        return [node for node in self.nodes if node in needed]

    def _checked(self, node: Any) -> Extent:
        name, inputs = operations.name_of(node), node.all_input_nodes
        if operations.fill_value(node) is not None:
            return Extent.WEIGHT
        if node.op == "get_attr" or not hasattr(node.meta["val"], "shape"):
            raise Unsuited(f"No kernel is made for {node.format_node()}.")
        shape = shape_of(node)
        if is_place(node):
            return self._of_place(node)
        if any(x not in self.of for x in inputs):
            raise Unsuited("A range is used for more than an entry's place.")
        if node.op == "placeholder":
            return self.of_shape(shape)
        if name in REDUCTIONS:
            return self._of_reduction(node)
        if name in operations.RESHAPES:
            if math.prod(shape) != math.prod(shape_of(inputs[0])):
                raise Unsuited("A part of a tensor is taken.")
            return self.of[inputs[0]]
        varying = [x for x in inputs if self.of[x] is not Extent.WEIGHT]
        extents = {self.of[x] for x in varying}
        if len({shape_of(x) for x in varying}) <= 1 and len(extents) <= 1:
            if varying and math.prod(shape) != math.prod(shape_of(varying[0])):
                raise Unsuited("A tensor is spread over a larger one.")
            return max(extents, default=Extent.WEIGHT)
        if shape != self.shape or not all(map(self._is_aligned, varying)):
            raise Unsuited("Tensors meet other than row by row.")
        return Extent.ENTRY

    def of_shape(self, shape: Shape) -> Extent:
        """The extent of a stored tensor of this shape."""
        if shape == self.shape:
            return Extent.ENTRY
        if math.prod(shape) == 1:
            return Extent.WEIGHT
        if shape[:1] == self.shape[:1] == (math.prod(shape),):
            return Extent.ROW
        raise Unsuited(f"A tensor of shape {shape} is none of a weight's rows.")

    def _of_place(self, node: Any) -> Extent:
        (source,), shape = node.all_input_nodes, shape_of(node)
        if tuple(source.args[:-1]) not in ((), (0,)):
            raise Unsuited("A range does not start at 0.")
        if shape == (1, *self.shape[1:]):
            return Extent.COLUMN
        if shape[:1] == self.shape[:1] == (math.prod(shape),):
            return Extent.ROW
        raise Unsuited("A range is used for more than an entry's place.")

    def _of_reduction(self, node: Any) -> Extent:
        source, rank = node.args[0], len(self.shape)
        axes = node.args[1] if len(node.args) > 1 else None
        is_plain = node.meta["val"].dtype is source.meta["val"].dtype
        if is_plain and self.of[source] is Extent.ENTRY:
            own = len(shape_of(source))
            axes = sorted(axis % own for axis in axes or range(own))
            if len(axes) == own:
                return Extent.WEIGHT
            if shape_of(source) == self.shape and axes == list(range(1, rank)):
                return Extent.ROW
        raise Unsuited("A reduction is neither over rows nor over all.")

    def _is_aligned(self, node: Any) -> bool:
        """Whether `node` broadcasts against the weight as its extent says."""
        rows, *rest = self.shape
        expected = {
            Extent.ENTRY: self.shape,
            Extent.ROW: (rows, *[1] * len(rest)),
            Extent.COLUMN: (1, *rest),
        }
        return shape_of(node) == expected[self.of[node]]


def is_place(node: Any) -> bool:
    """Whether `node` is a range, shaped to count rows or columns."""
    return operations.name_of(node) in operations.RESHAPES and (
        operations.name_of(node.args[0]) == "arange"
    )


def is_reduction(node: Any) -> bool:
    return operations.name_of(node) in REDUCTIONS


def shape_of(node: Any) -> Shape:
    return tuple(node.meta["val"].shape)
