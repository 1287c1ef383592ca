"""Writes a traced pass as C++ that goes through a weight row by row.

A row takes one vectorised loop, and one more after each reduction over it.
What a later loop needs waits in the cache. Inductor would go through the whole
weight again, and it stalls on every load or store of 8-bit codes.
"""

import math
from collections.abc import Iterable
from collections.abc import Mapping
from typing import Any

import torch

from keras_optim._backends.torch import extents
from keras_optim._backends.torch import operations
from keras_optim._backends.torch import tracing
from keras_optim._backends.torch.extents import Extent
from keras_optim._backends.torch.operations import variable
from keras_optim._step.kernels import Unsuited
from keras_optim._types import Shape

_CPP = operations.Language(
    types={
        torch.bool: "bool",
        torch.uint8: "uint8_t",
        torch.int32: "int32_t",
        torch.int64: "int64_t",
        torch.float32: "float",
    },
    functions={
        "abs": "absolute({})",
        "reciprocal": "1.0f / {}",
        "sqrt": "__builtin_sqrtf({})",
        "rsqrt": "1.0f / __builtin_sqrtf({})",
        "sign": "{0} > 0 ? 1.0f : {0} < 0 ? -1.0f : 0.0f",
        "maximum": "maximum({}, {})",
        "minimum": "minimum({}, {})",
        "logical_not": "!{}",
        "where": "{} ? {} : {}",
    },
    cast="static_cast<{1}>({0})",
    bitcast="bits_as<{1}>({0})",
    constant="static_cast<{1}>({0})",
    nonfinite='strtof("{}", nullptr)',
)
_PRELUDE = """\
#include <stdint.h>
#include <stdlib.h>
#define INLINE static inline __attribute__((always_inline))
const bool False = false, True = true;
INLINE float absolute(float x) { return __builtin_fabsf(x); }
template <class T> INLINE T absolute(T x) { return x < 0 ? -x : x; }
template <class T> INLINE T maximum(T x, T y) {
  T larger = y > x ? y : x;
  return y != y ? y : larger;
}
template <class T> INLINE T minimum(T x, T y) {
  T smaller = y < x ? y : x;
  return y != y ? y : smaller;
}
template <class To, class T> INLINE To bits_as(T x) {
  To y;
  __builtin_memcpy(&y, &x, sizeof y);
  return y;
}
static void one(int threads, int64_t size, int count, void** table) {
"""
# Given enough weights, each thread takes whole ones, and none waits in between.
_ENDING = """
}
extern "C" void kernel(int threads, int64_t size, int count, void** table) {
  int shared = count >= 8 * threads ? count - count % threads : 0;
  #pragma omp parallel for num_threads(threads) if (shared)
  for (int i = 0; i < shared; i++) one(1, size, count, table + i);
  for (int i = shared; i < count; i++) one(threads, size, count, table + i);
}
"""
# The start, OpenMP's name and the step.
_REDUCTIONS = {
    "sum": ("0", "+", "{0} + {1}"),
    "max": ("-__builtin_inff()", "max", "{0} > {1} ? {0} : {1}"),
    "min": ("__builtin_inff()", "min", "{0} < {1} ? {0} : {1}"),
}
_INDEX = {Extent.WEIGHT: "0", Extent.ROW: "row", Extent.ENTRY: "at"}
_VARYING = Extent.ENTRY, Extent.COLUMN
# Shorter rows fill no vector, and what longer ones keep fits no cache or stack.
_ROW_LENGTHS = range(16, 2**15 + 1)


class Source:
    """The function `kernel(threads, size, count, table)` on `count` weights.

    It stores every result. `table` has their addresses for each of `names`.

    Args:
        traced: The pass.
        shape: That of the weight.
        specs: Of its stored tensors.
        is_sparse: Whether the gradient has only some rows, of `size` values in
            all. A last address is then that of each one's row number, or -1.
    """

    def __init__(
        self,
        traced: tracing.Traced,
        shape: Shape,
        specs: Mapping[str, tracing.Spec],
        is_sparse: bool = False,
    ) -> None:
        if not set(traced.outputs) <= specs.keys():
            raise Unsuited("A result is not stored.")
        self.extents = extents.Extents(traced.module.graph, shape)
        if any(map(extents.is_reduction, self._nodes(Extent.WEIGHT))):
            raise Unsuited("The whole weight is reduced.")
        self.inputs = {node: k for k, node in traced.placeholders().items()}
        self.results = traced.results()
        self.specs = traced.inputs | {k: specs[k] for k in self.results}
        self.names = list(self.specs)
        self.columns, self.is_sparse = math.prod(shape[1:]), is_sparse
        self.lines: list[str] = []
        self.done: set[Any] = set()
        self.kept: set[Any] = set()

        pointers = {
            self._pointer(name): _CPP.type_name(spec.dtype)
            for name, spec in self.specs.items()
        } | ({"rows": "int64_t"} if is_sparse else {})
        for i, (name, type_) in enumerate(pointers.items()):
            self._say(f"{type_}* {name} = ({type_}*) table[{i} * count];")
        self._work_out(self._nodes(Extent.WEIGHT))
        has_rows = self._nodes(Extent.ROW, Extent.COLUMN)
        if is_sparse or has_rows or self._stored(Extent.ROW):
            self._by_row()
        else:
            self._say("#pragma omp parallel for simd num_threads(threads)")
            self._say("for (int64_t at = 0; at < size; at++) {")
            self._store(Extent.ENTRY)
            self._say("}")
        self._store(Extent.WEIGHT)
        self.text = _PRELUDE + "\n".join(self.lines) + _ENDING

    def _by_row(self) -> None:
        if self.columns not in _ROW_LENGTHS:
            raise Unsuited("The rows are too short or too long.")
        self._say("#pragma omp parallel for num_threads(threads)")
        self._say(f"for (int64_t i = 0; i < size / {self.columns}; i++) {{")
        if self.is_sparse:
            self._say("int64_t row = rows[i];", "if (row < 0) continue;")
        else:
            self._say("int64_t row = i;")
        pending = list(filter(extents.is_reduction, self._nodes(Extent.ROW)))
        while pending:
            now = [
                node
                for node in pending
                if not set(pending) & set(self._needs(node.all_input_nodes))
            ]
            pending = [node for node in pending if node not in now]
            self._reduce(now, [*pending, *self.results.values()])
        self._open_loop(self._stored(Extent.ENTRY).values())
        self._store(Extent.ENTRY)
        self._say("}")
        self._store(Extent.ROW)
        self._say("}")

    def _reduce(self, nodes: list[Any], later: list[Any]) -> None:
        """One loop. It keeps those of its values that `later` nodes need."""
        operands = [node.args[0] for node in nodes]
        own = set(self._needs(operands)) & set(self._nodes(*_VARYING))
        wanted = self.extents.needs(
            later, self.done | self.kept | own | {*nodes}
        )
        kept = [x for x in wanted if x in own and x not in self.kept]
        for node in kept:
            name = f"kept_{node.name}[{self.columns}]"
            self._say(f"alignas(64) {_type(node)} {name};")
        clauses, steps = "", []
        for node, operand in zip(nodes, operands):
            if node.meta["val"].dtype is not torch.float32:
                raise Unsuited("Only floating values are reduced.")
            kind = extents.REDUCTIONS[operations.name_of(node)]
            (start, sign, step), total = _REDUCTIONS[kind], variable(node)
            self._say(f"float {total} = {start};")
            clauses += f" reduction({sign}:{total})"
            steps.append(f"{total} = {step.format(total, variable(operand))};")
        self._open_loop(operands, clauses)
        self._work_out(operands)
        self._say(*steps)
        self._say(*(f"kept_{x.name}[column] = {variable(x)};" for x in kept))
        self._say("}")
        for node in nodes:
            if operations.name_of(node) == "mean":
                self._say(f"{variable(node)} /= {self.columns};")
        self.done = (self.done - own) | set(nodes)
        self.kept |= set(kept)

    def _open_loop(self, targets: Iterable[Any], clauses: str = "") -> None:
        outer = [
            x for x in self._needs(targets) if x in self._nodes(Extent.ROW)
        ]
        self._work_out(outer)
        self._say(
            f"#pragma omp simd{clauses}",
            f"for (int column = 0; column < {self.columns}; column++) {{",
            f"int64_t at = row * {self.columns} + column;",
        )

    def _store(self, extent: Extent) -> None:
        results = self._stored(extent)
        self._work_out(results.values())
        for name, node in results.items():
            self._say(f"{self._place(name)} = {variable(node)};")

    def _work_out(self, targets: Iterable[Any]) -> None:
        for node in self._needs(targets):
            self._say(f"{_type(node)} {variable(node)} = {self._value(node)};")
            self.done.add(node)

    def _value(self, node: Any) -> str:
        if node in self.kept:
            return f"kept_{node.name}[column]"
        if node in self.inputs:
            return self._place(self.inputs[node])
        if extents.is_place(node):
            return "row" if self.extents.of[node] is Extent.ROW else "column"
        return _CPP.expression(node)

    def _needs(self, targets: Iterable[Any]) -> list[Any]:
        needed = self.extents.needs(targets, self.done | self.kept)
        return [node for node in needed if node not in self.done]

    def _nodes(self, *kinds: Extent) -> list[Any]:
        return [node for node, x in self.extents.of.items() if x in kinds]

    def _stored(self, extent: Extent) -> dict[str, Any]:
        return {
            name: node
            for name, node in self.results.items()
            if self.extents.of_shape(self.specs[name].shape) is extent
        }

    def _place(self, name: str) -> str:
        index = _INDEX[self.extents.of_shape(self.specs[name].shape)]
        if self.is_sparse and name == tracing.GRADIENT:
            index = f"i * {self.columns} + column"
        return f"{self._pointer(name)}[{index}]"

    def _pointer(self, name: str) -> str:
        return f"p{self.names.index(name)}"

    def _say(self, *lines: str) -> None:
        self.lines += lines


def _type(node: Any) -> str:
    return _CPP.type_name(node.meta["val"].dtype)
