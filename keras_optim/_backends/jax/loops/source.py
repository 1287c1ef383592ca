"""Spells a jaxpr as the values of loops. What it cannot spell is `Unsuited`."""

import math
from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend import core

from keras_optim._backends.loops.source import Source
from keras_optim._backends.loops.values import Buffer
from keras_optim._backends.loops.values import Extent
from keras_optim._backends.loops.values import Value
from keras_optim._step.kernels import Unsuited
from keras_optim._types import Shape

_TYPES = {
    "bool": "bool",
    "uint8": "uint8_t",
    "int32": "int32_t",
    "float32": "float",
    "bfloat16": "uint16_t",  # Its bits, which are only converted.
}
_COMPARISONS = dict(eq="==", ne="!=", lt="<", le="<=", gt=">", ge=">=")
_BITWISE = {"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}"}
_ANY = {name: f"{{}} {sign} {{}}" for name, sign in _COMPARISONS.items()}
_ANY |= {"max": "maximum({}, {})", "min": "minimum({}, {})"}
_NUMERIC = _ANY | {"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}"}
_NUMERIC |= {"neg": "-{}", "abs": "absolute({})", "square": "{0} * {0}"}
# By the type of the first operand.
_FORMS = {
    "bool": _ANY | _BITWISE | {"not": "!{}", "select_n": "{0} ? {2} : {1}"},
    "int32_t": _NUMERIC | _BITWISE | {"not": "~{}"},
    "float": _NUMERIC
    | {
        "div": "{} / {}",
        "sqrt": "__builtin_sqrtf({})",
        "rsqrt": "1.0f / __builtin_sqrtf({})",
        "sign": "{0} > 0 ? 1.0f : {0} < 0 ? -1.0f : {0}",
    },
}
# If the first operand is no NaN, one comparison passes on that of the second.
_BOUNDS = {"max": "{0} > {1} ? {0} : {1}", "min": "{0} < {1} ? {0} : {1}"}
_SHIFTS = {"shift_left": "{} << {}", "shift_right_arithmetic": "{} >> {}"}
_POWERS = {1: "{}", 2: "{0} * {0}", 3: "{0} * {0} * {0}", -1: "1.0f / {}"}
_FROM_BFLOAT16 = "bits_as<float>(uint32_t({}) << 16)"
_BITS = "bits_as<uint32_t>({0})"
_TO_BFLOAT16 = (  # To the nearest, and ties to even.
    f"{{0}} != {{0}} ? 0x7FC0 : ({_BITS} + 0x7FFF + ({_BITS} >> 16 & 1)) >> 16"
)
_REDUCTIONS = {"reduce_sum": "sum", "reduce_max": "max", "reduce_min": "min"}
# A range is neither rows nor columns until it is shaped as one of them.
_RANGE = Value("", "int32_t", Extent.WEIGHT)


def source(traced: Any, shape: Shape, written: Sequence[int]) -> Source:
    """The loops for a weight of `shape`. A buffer is named by its position.

    Args:
        traced: A closed jaxpr.
        shape: That of the weight.
        written: For each output, the input that it replaces.
    """
    buffers = {
        str(i): Buffer(_type(x), Extent.of_tensor(x.shape, shape))
        for i, x in enumerate(traced.in_avals)
    }
    inputs = [Value(f"x{k}", *x, buffer=k) for k, x in buffers.items()]
    reader = _Reader(shape)
    results = dict(zip(map(str, written), reader.read(traced, inputs)))
    for name, value in results.items():
        stored = buffers[name].extent
        fits = stored is Extent.ENTRY or value.extent in (Extent.WEIGHT, stored)
        if value is _RANGE or not fits:
            raise Unsuited("A result does not lie as its tensor does.")
    values = [*inputs, *reader.values.values()]
    return Source(values, buffers, results, math.prod(shape[1:]))


class _Reader:
    """Follows the equations, and refuses those that move entries about."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.values: dict[Any, Value] = {}
        self.numbers: set[Value] = set()  # Literals, other than NaN.

    def read(self, traced: Any, inputs: Sequence[Value]) -> list[Value]:
        if traced.consts:
            raise Unsuited("The rule holds a tensor of its own.")
        known = dict(zip(traced.jaxpr.invars, inputs))
        for equation in traced.jaxpr.eqns:
            operands = [self._atom(x, known) for x in equation.invars]
            if equation.primitive.name == "jit":
                results = self.read(equation.params["jaxpr"], operands)
            elif len(equation.outvars) == 1:
                results = [self._result(equation, operands)]
            else:
                raise _refusal(equation)
            known.update(zip(equation.outvars, results))
        return [self._atom(x, known) for x in traced.jaxpr.outvars]

    def _atom(self, atom: Any, known: Mapping[Any, Value]) -> Value:
        if not isinstance(atom, core.Literal):
            return known[atom]
        type_ = _type(atom.aval)
        if atom.aval.shape:
            raise Unsuited("The rule holds a tensor of its own.")
        number = np.asarray(atom.val, atom.aval.dtype)
        bits = number.view(f"u{number.itemsize}")
        text = f"bits_as<{type_}>(uint{8 * number.itemsize}_t({bits}u))"
        value = self._value(type_, Extent.WEIGHT, (), text)
        if not np.isnan(number):
            self.numbers.add(value)
        return value

    def _result(self, equation: Any, operands: list[Value]) -> Value:
        name, aval = equation.primitive.name, equation.outvars[0].aval
        if name == "iota" and aval.ndim == 1 and _type(aval) == "int32_t":
            return _RANGE
        if name == "reshape" and operands == [_RANGE]:
            return self._place(equation)
        if not operands or _RANGE in operands:
            raise _refusal(equation)
        if name in ("reshape", "broadcast_in_dim", "squeeze", "copy"):
            if not self._keeps_places(equation, operands[0].extent):
                raise _refusal(equation)
            return operands[0]
        if name == "convert_element_type" and operands[0].type == _type(aval):
            return operands[0]
        if name in _REDUCTIONS:
            row = tuple(range(1, len(self.shape)))
            is_of_rows = row and tuple(equation.params["axes"]) == row
            if not (is_of_rows and operands[0].extent is Extent.ENTRY):
                raise _refusal(equation)
            kind = _REDUCTIONS[name]
            return self._value(_type(aval), Extent.ROW, operands, None, kind)
        varying = {x.extent for x in operands} - {Extent.WEIGHT}
        extent = max(varying, default=Extent.WEIGHT)
        extent = Extent.ENTRY if len(varying) > 1 else extent
        form = _form(equation, operands[0].type, _type(aval))
        if not (form and self._fits(extent, aval.shape)):
            raise _refusal(equation)
        if name in _BOUNDS and operands[0] in self.numbers:
            form = _BOUNDS[name]
        text = form.format(*(x.name for x in operands))
        return self._value(_type(aval), extent, operands, text)

    def _place(self, equation: Any) -> Value:
        rows, *rest = self.shape
        shape = equation.outvars[0].aval.shape
        if shape == (rows, *[1] * len(rest)):
            return self._value("int32_t", Extent.ROW, (), "row")
        if shape == (1, *rest):
            return self._value("int32_t", Extent.COLUMN, (), "column")
        raise _refusal(equation)

    def _keeps_places(self, equation: Any, extent: Extent) -> bool:
        """Whether each number stays with its entry, row or column."""
        old, new = (
            x[0].aval.shape for x in (equation.invars, equation.outvars)
        )
        axes = equation.params.get("broadcast_dimensions")
        if extent is Extent.WEIGHT:
            return True
        if (
            equation.primitive.name == "reshape"
            and equation.params["dimensions"]
        ):
            return False
        if extent is Extent.ROW:
            return self._fits(extent, new) and (axes is None or axes[0] == 0)
        if axes is None:
            return old == new
        return self._fits(extent, new) and tuple(axes) == (*range(len(new)),)

    def _fits(self, extent: Extent, shape: Shape) -> bool:
        """Whether a tensor of `shape` can vary as `extent` says."""
        return {
            Extent.WEIGHT: True,
            Extent.ROW: shape[:1] == self.shape[:1],
            Extent.COLUMN: shape[1:] == self.shape[1:],
            Extent.ENTRY: shape == self.shape,
        }[extent]

    def _value(
        self,
        type_: str,
        extent: Extent,
        operands: Sequence[Value],
        expression: str | None,
        reduction: str | None = None,
    ) -> Value:
        """The same work gets the same value, so no two loops repeat it."""
        key = type_, extent, tuple(operands), expression
        value = Value(f"v{len(self.values)}", *key, reduction=reduction)
        return self.values.setdefault((key, reduction), value)


def _form(equation: Any, old: str, new: str) -> str | None:
    """That of an operation by entry, where C++ means the same as XLA."""
    name, last = equation.primitive.name, equation.invars[-1]
    if name == "convert_element_type":
        return _conversion(old, new)
    if name == "bitcast_convert_type" and {old, new} == {"float", "int32_t"}:
        return f"bits_as<{new}>({{}})"
    if name == "integer_pow" and old == "float":
        return _POWERS.get(equation.params["y"])
    if name in _SHIFTS and old == "int32_t" and isinstance(last, core.Literal):
        return _SHIFTS[name] if 0 <= last.val < 32 else None
    is_typed = new == old or name in (*_COMPARISONS, "select_n")
    return _FORMS.get(old, {}).get(name) if is_typed else None


def _conversion(old: str, new: str) -> str | None:
    if "uint16_t" in (old, new):
        forms = {("uint16_t", "float"): _FROM_BFLOAT16}
        return (forms | {("float", "uint16_t"): _TO_BFLOAT16}).get((old, new))
    # XLA saturates a float that an integer cannot hold.
    return None if old == "float" and new != "bool" else "{}"


def _type(aval: Any) -> str:
    if aval.dtype.name not in _TYPES:
        raise Unsuited(f"No loop is made for {aval.dtype}.")
    return _TYPES[aval.dtype.name]


def _refusal(equation: Any) -> Unsuited:
    return Unsuited(f"No loop is made for this `{equation.primitive.name}`.")
