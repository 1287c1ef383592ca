"""Writes a pass as C++ that goes through a weight row by row.

A row takes one vectorised loop, and one more after each reduction over it.
What a later loop needs waits in the cache. XLA would go through the whole
weight again for each result. Inductor would after each reduction, and it stalls
on every load or store of 8-bit codes.
"""

from collections.abc import Iterable
from collections.abc import Mapping
from collections.abc import Sequence

from keras_optim._backends.loops.values import Buffer
from keras_optim._backends.loops.values import Extent
from keras_optim._backends.loops.values import Value
from keras_optim._step.kernels import Unsuited

FLAGS = ("-fno-math-errno", "-fwrapv")

_PRELUDE = """\
#if __GNUC__ >= 12  // It would make a tangle of masks out of chained clamps.
#pragma GCC optimize("no-thread-jumps")
#endif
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
static void part(int threads, int64_t begin, int64_t end, bool is_last,
                 void** table, int stride) {
"""
# The start, OpenMP's name and the step.
_REDUCTIONS = {
    "sum": ("0", "+", "{0} + {1}"),
    "mean": ("0", "+", "{0} + {1}"),
    "max": ("-__builtin_inff()", "max", "{0} > {1} ? {0} : {1}"),
    "min": ("__builtin_inff()", "min", "{0} < {1} ? {0} : {1}"),
}
_INDEX = {Extent.WEIGHT: "0", Extent.ROW: "row", Extent.ENTRY: "at"}
_VARYING = Extent.ENTRY, Extent.COLUMN
# Shorter rows fill no vector, and what longer ones keep fits no cache or stack.
_ROW_LENGTHS = range(16, 2**15 + 1)


class Source:
    """The function `part`, on the entries of a weight from `begin` to `end`.

    Both are multiples of `unit`. It stores every result in place, but scalars
    only if it `is_last`, as the other parts read their old values. `table` has
    the address of each buffer, `stride` apart.

    Args:
        values: Each after its operands.
        buffers: All that are read or written, by name.
        results: By the name of their buffer.
        columns: The length of a row.
        sparse: The buffer that has only some rows, if any. Then its entries are
            counted, and a last address is that of each row's number, or -1.
    """

    def __init__(
        self,
        values: Sequence[Value],
        buffers: Mapping[str, Buffer],
        results: Mapping[str, Value],
        columns: int,
        sparse: str | None = None,
    ) -> None:
        self.values, self.buffers, self.results = values, buffers, results
        self.columns, self.sparse = columns, sparse
        self.lines: list[str] = []
        self.done: set[Value] = set()
        self.kept: set[Value] = set()

        pointers = {self._pointer(k): x.type for k, x in buffers.items()}
        pointers |= {"rows": "int64_t"} if sparse else {}
        for i, (name, type_) in enumerate(pointers.items()):
            self._say(f"{type_}* {name} = ({type_}*) table[{i} * stride];")
        self._work_out(self._values(Extent.WEIGHT))
        has_rows = self._values(Extent.ROW, Extent.COLUMN)
        if sparse or has_rows or self._stored(Extent.ROW):
            self.unit = columns
            self._by_row()
        else:
            self.unit = 1
            self._say("#pragma omp parallel for simd num_threads(threads)")
            self._say("for (int64_t at = begin; at < end; at++) {")
            self._store(Extent.ENTRY)
            self._say("}")
        self._say("if (!is_last) return;")
        self._store(Extent.WEIGHT)
        self.text = _PRELUDE + "\n".join(self.lines) + "\n}\n"

    def _by_row(self) -> None:
        if (n := self.columns) not in _ROW_LENGTHS:
            raise Unsuited("The rows are too short or too long.")
        self._say("#pragma omp parallel for num_threads(threads)")
        self._say(f"for (int64_t i = begin / {n}; i < end / {n}; i++) {{")
        if self.sparse:
            self._say("int64_t row = rows[i];", "if (row < 0) continue;")
        else:
            self._say("int64_t row = i;")
        pending = [x for x in self.values if x.reduction]
        while pending:
            now = [
                value
                for value in pending
                if not set(pending) & set(self._needs(value.operands))
            ]
            pending = [value for value in pending if value not in now]
            self._reduce(now, [*pending, *self.results.values()])
        self._open_loop(self._stored(Extent.ENTRY).values())
        self._store(Extent.ENTRY)
        self._say("}")
        self._store(Extent.ROW)
        self._say("}")

    def _reduce(self, totals: list[Value], later: list[Value]) -> None:
        """One loop. It keeps those of its values that `later` ones need."""
        operands = [total.operands[0] for total in totals]
        own = set(self._needs(operands)) & set(self._values(*_VARYING))
        wanted = self._needs(later, own | {*totals})
        kept = [x for x in wanted if x in own and x not in self.kept]
        for x in kept:
            self._say(f"alignas(64) {x.type} kept_{x.name}[{self.columns}];")
        clauses, steps = "", []
        for x, operand in zip(totals, operands):
            if x.type != "float":
                raise Unsuited("Only floating values are reduced.")
            start, sign, step = _REDUCTIONS[str(x.reduction)]
            self._say(f"float {x.name} = {start};")
            clauses += f" reduction({sign}:{x.name})"
            steps.append(f"{x.name} = {step.format(x.name, operand.name)};")
        self._open_loop(operands, clauses)
        self._work_out(operands)
        self._say(*steps)
        self._say(*(f"kept_{x.name}[column] = {x.name};" for x in kept))
        self._say("}")
        for x in totals:
            if x.reduction == "mean":
                self._say(f"{x.name} /= {self.columns};")
        self.done = (self.done - own) | set(totals)
        self.kept |= set(kept)

    def _open_loop(self, targets: Iterable[Value], clauses: str = "") -> None:
        needed = self._needs(targets)
        self._work_out(x for x in needed if x.extent is Extent.ROW)
        self._say(
            f"#pragma omp simd{clauses}",
            f"for (int column = 0; column < {self.columns}; column++) {{",
            f"int64_t at = row * {self.columns} + column;",
        )

    def _store(self, extent: Extent) -> None:
        results = self._stored(extent)
        self._work_out(results.values())
        for name, value in results.items():
            self._say(f"{self._place(name)} = {value.name};")

    def _work_out(self, targets: Iterable[Value]) -> None:
        for value in self._needs(targets):
            self._say(f"{value.type} {value.name} = {self._formula(value)};")
            self.done.add(value)

    def _formula(self, value: Value) -> str | None:
        if value in self.kept:
            return f"kept_{value.name}[column]"
        return self._place(value.buffer) if value.buffer else value.expression

    def _needs(
        self, targets: Iterable[Value], known: Iterable[Value] = ()
    ) -> list[Value]:
        """What `targets` still lack, in order. `known` need no operands."""
        leaves = self.done.union(self.kept, known)
        needed = set(targets)
        for value in reversed(self.values):
            if value in needed and value not in leaves:
                needed.update(value.operands)
        return [x for x in self.values if x in needed and x not in self.done]

    def _values(self, *extents: Extent) -> list[Value]:
        return [value for value in self.values if value.extent in extents]

    def _stored(self, extent: Extent) -> dict[str, Value]:
        return {
            name: value
            for name, value in self.results.items()
            if self.buffers[name].extent is extent
        }

    def _place(self, name: str) -> str:
        index = _INDEX[self.buffers[name].extent]
        if name == self.sparse:
            index = f"i * {self.columns} + column"
        return f"{self._pointer(name)}[{index}]"

    def _pointer(self, name: str) -> str:
        return f"p{list(self.buffers).index(name)}"

    def _say(self, *lines: str) -> None:
        self.lines += lines
