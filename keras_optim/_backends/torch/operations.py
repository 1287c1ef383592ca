"""The source for torch's operations that work entry by entry."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch

from keras_optim._step.kernels import Unsuited

_ARITHMETIC = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "rsub": "{1} - {0}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "positive": "{}",
    "square": "{0} * {0}",
    "cube": "{0} * {0} * {0}",
    "bitwise_and": "{} & {}",
    "bitwise_or": "{} | {}",
    "bitwise_xor": "{} ^ {}",
    "bitwise_not": "~{}",
    "bitwise_left_shift": "{} << {}",
    "bitwise_right_shift": "{} >> {}",
    "logical_and": "{} & {}",
    "logical_or": "{} | {}",
}
_COMPARISONS = {
    "eq": "{} == {}",
    "ne": "{} != {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "gt": "{} > {}",
    "ge": "{} >= {}",
    "isnan": "{0} != {0}",
}
_POWERS: dict[float, str] = {
    1: "positive",
    2: "square",
    3: "cube",
    -1: "reciprocal",
}
_POWERS |= {0.5: "sqrt", -0.5: "rsqrt"}
_ALIASES = {"clamp_min": "maximum", "clamp_max": "minimum"}
_FILLED = {"zeros": 0, "ones": 1, "zeros_like": 0, "ones_like": 1}

RESHAPES = {
    "alias",
    "clone",
    "detach",
    "lift_fresh_copy",
    "select",
    "slice",
    "squeeze",
    "unsqueeze",
    "view",
    "_unsafe_view",
}
"""These keep the order of the entries, if they keep their number."""


@dataclasses.dataclass(frozen=True)
class Language:
    """How operations are spelt. In its source, nodes go by `variable`.

    Attributes:
        types: Their names.
        functions: The form of each operation that has no infix sign.
        cast: The form of a value in another type.
        bitcast: That of its bits as another type.
        constant: That of a literal of some type.
        nonfinite: The literal of `inf`, `-inf` or `nan`.
    """

    types: Mapping[torch.dtype, str]
    functions: Mapping[str, str]
    cast: str
    bitcast: str
    constant: str
    nonfinite: str

    def type_name(self, dtype: torch.dtype) -> str:
        if dtype not in self.types:
            raise Unsuited(f"No kernel is made for {dtype}.")
        return self.types[dtype]

    def expression(self, node: Any) -> str:
        name, dtype, args = name_of(node), node.meta["val"].dtype, node.args
        if (value := fill_value(node)) is not None:
            return self._typed(value, dtype)
        if is_bitcast(node):
            return self.bitcast.format(variable(args[0]), self.type_name(dtype))
        if name in RESHAPES or name == "_to_copy":
            return self._typed(args[0], dtype)
        if name == "where":
            values = (self._typed(x, dtype) for x in args[1:])
            return self.functions[name].format(variable(args[0]), *values)
        options = set(node.kwargs.items()) - {("decimals", 0)}
        if options or (dtype.is_floating_point and dtype is not torch.float32):
            raise Unsuited(f"No kernel is made for {node.format_node()}.")
        if name in _COMPARISONS:
            ends = [x.meta["val"] if hasattr(x, "meta") else x for x in args]
            common = torch.result_type(ends[0], ends[-1])
            values = (self._typed(x, common) for x in args)
            return _COMPARISONS[name].format(*values)
        if name == "clamp":
            source = self._typed(args[0], dtype)
            for bound, function in zip(args[1:], ("maximum", "minimum")):
                if bound is not None:
                    form = self.functions[function]
                    source = form.format(source, self._typed(bound, dtype))
            return source
        return self._arithmetic(node)

    def _arithmetic(self, node: Any) -> str:
        name, dtype, args = name_of(node), node.meta["val"].dtype, node.args
        if name == "pow" and args[1] in _POWERS:
            name, args = _POWERS[args[1]], args[:1]
        elif name == "bitwise_not" and dtype is torch.bool:
            name = "logical_not"
        name = _ALIASES.get(name, name)
        form = _ARITHMETIC.get(name) or self.functions.get(name)
        is_logical = name.startswith(("bitwise", "logical"))
        is_typed = is_logical or dtype is not torch.bool
        if not (form and is_typed and len(args) <= 2):
            raise Unsuited(f"No kernel is made for {node.format_node()}.")
        source = form.format(*(self._typed(x, dtype) for x in args))
        return self.cast.format(f"({source})", self.type_name(dtype))

    def _typed(self, value: Any, dtype: torch.dtype) -> str:
        if not isinstance(value, torch.fx.Node):
            value = torch.tensor(value, dtype=dtype, device="cpu").item()
            form = "{!r}" if math.isfinite(value) else self.nonfinite
            return self.constant.format(
                form.format(value), self.type_name(dtype)
            )
        if value.meta["val"].dtype is dtype:
            return variable(value)
        if dtype is torch.bool:
            return f"({variable(value)} != 0)"
        return self.cast.format(variable(value), self.type_name(dtype))


def name_of(node: Any) -> str:
    """That of a node's operation, without its overload."""
    packet = getattr(node.target, "overloadpacket", None)
    return "" if packet is None else packet.__name__


def fill_value(node: Any) -> Any:
    """The value of all entries, if the node is a constant. Else None."""
    name = name_of(node)
    if node.op == "get_attr":
        tensor = getattr(node.graph.owning_module, node.target)
        return tensor.item() if tensor.numel() == 1 else None
    if name in ("full", "full_like", "scalar_tensor"):
        return node.args[-1]
    return _FILLED.get(name)


def is_bitcast(node: Any) -> bool:
    return node.target is torch.ops.aten.view.dtype


def variable(node: Any) -> str:
    return f"v_{node.name}"
