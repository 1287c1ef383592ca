"""The Triton source for torch's operations that work entry by entry."""

import math
from typing import Any

import torch

from keras_optim._step.kernels import Unsuited

_TYPES = {
    torch.bool: "tl.int1",
    torch.uint8: "tl.uint8",
    torch.int32: "tl.int32",
    torch.int64: "tl.int64",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.bfloat16",
    torch.float32: "tl.float32",
}
_MAXIMUM = "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)"
_MINIMUM = "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)"
# Past 2^23, float32 holds integers alone, so the sum is rounded to the even.
_ROUND = (
    "tl.where(tl.abs({0}) < 8388608.0, tl.where({0} < 0, -1.0, 1.0)"
    " * (tl.abs({0}) + 8388608.0 - 8388608.0), {0})"
)
_ARITHMETIC = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "rsub": "{1} - {0}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "abs": "tl.abs({})",
    "reciprocal": "1.0 / {}",
    "sqrt": "tl.sqrt({})",
    "rsqrt": "tl.rsqrt({})",
    "exp": "tl.exp({})",
    "log": "tl.log({})",
    "sigmoid": "1.0 / (1.0 + tl.exp(-{}))",
    "sign": "tl.where({0} > 0, 1, tl.where({0} < 0, -1, 0))",
    "round": _ROUND,
    "maximum": _MAXIMUM,
    "minimum": _MINIMUM,
    "clamp_min": _MAXIMUM,
    "clamp_max": _MINIMUM,
    "bitwise_and": "{} & {}",
    "bitwise_or": "{} | {}",
    "bitwise_xor": "{} ^ {}",
    "bitwise_not": "~{}",
    "bitwise_left_shift": "{} << {}",
    "bitwise_right_shift": "{} >> {}",
    "logical_and": "{} & {}",
    "logical_or": "{} | {}",
    "logical_not": "~{}",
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
_POWERS = {
    1: "{0}",
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
    0.5: "tl.sqrt({})",
    -0.5: "tl.rsqrt({})",
    -1: "1.0 / {}",
}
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


def name_of(node: Any) -> str:
    """That of a node's operation, without its overload."""
    packet = getattr(node.target, "overloadpacket", None)
    return "" if packet is None else packet.__name__


def type_name(dtype: torch.dtype) -> str:
    if dtype not in _TYPES:
        raise Unsuited(f"No kernel is made for {dtype}.")
    return _TYPES[dtype]


def constant(value: Any, dtype: torch.dtype) -> str:
    value = torch.tensor(value, dtype=dtype, device="cpu").item()
    literal = repr(value) if math.isfinite(value) else f"float('{value}')"
    return f"tl.full((), {literal}, {type_name(dtype)})"


def fill_value(node: Any) -> Any:
    """The value of all entries, if the node is a constant. Else None."""
    name = name_of(node)
    if node.op == "get_attr":
        tensor = getattr(node.graph.owning_module, node.target)
        return tensor.item() if tensor.numel() == 1 else None
    if name in ("full", "full_like", "scalar_tensor"):
        return node.args[-1]
    return _FILLED.get(name)


def expression(node: Any) -> str:
    """The source for `node`, in which other nodes go by their names."""
    name, dtype, args = name_of(node), node.meta["val"].dtype, list(node.args)

    def typed(value: Any, wanted: torch.dtype = dtype) -> str:
        if not isinstance(value, torch.fx.Node):
            return constant(value, wanted)
        if value.meta["val"].dtype is wanted:
            return variable(value)
        if wanted is torch.bool:
            return f"({variable(value)} != 0)"
        return f"{variable(value)}.to({type_name(wanted)})"

    if (value := fill_value(node)) is not None:
        return constant(value, dtype)
    if is_bitcast(node):
        return f"{variable(args[0])}.to({type_name(dtype)}, bitcast=True)"
    if name in RESHAPES or name == "_to_copy":
        return typed(args[0])
    if name == "where":
        return (
            f"tl.where({variable(args[0])}, {', '.join(map(typed, args[1:]))})"
        )
    options = set(node.kwargs.items()) - {("decimals", 0)}
    if options or (dtype.is_floating_point and dtype is not torch.float32):
        raise Unsuited(f"No kernel is made for {node.format_node()}.")
    if name in _COMPARISONS:
        values = [x.meta["val"] if hasattr(x, "meta") else x for x in args]
        common = torch.result_type(values[0], values[-1])
        return _COMPARISONS[name].format(*(typed(x, common) for x in args))
    if name == "clamp":
        source = typed(args[0])
        for bound, template in zip(args[1:], (_MAXIMUM, _MINIMUM)):
            if bound is not None:
                source = template.format(source, typed(bound))
        return source
    is_logical = name.startswith(("bitwise", "logical"))
    if name == "pow" and args[1] in _POWERS:
        template = _POWERS[args.pop()]
    elif name in _ARITHMETIC and len(args) <= 2:
        template = _ARITHMETIC[name]
    else:
        template = ""
    if not template or (dtype is torch.bool and not is_logical):
        raise Unsuited(f"No kernel is made for {node.format_node()}.")
    return f"({template.format(*map(typed, args))}).to({type_name(dtype)})"


def is_bitcast(node: Any) -> bool:
    return node.target is torch.ops.aten.view.dtype


def variable(node: Any) -> str:
    return f"v_{node.name}"
