"""How Triton spells torch's operations that work entry by entry."""

import math
from typing import Any

import torch

from keras_optim._step.paths import Unsuited

_TYPES = {
    torch.bool: "tl.int1",
    torch.uint8: "tl.uint8",
    torch.int8: "tl.int8",
    torch.int16: "tl.int16",
    torch.int32: "tl.int32",
    torch.int64: "tl.int64",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.bfloat16",
    torch.float32: "tl.float32",
}
_FUNCTIONS = {
    "abs": "tl.abs({})",
    "reciprocal": "1.0 / {}",
    "sqrt": "tl.sqrt({})",
    "rsqrt": "tl.rsqrt({})",
    "exp": "tl.exp({})",
    "log": "tl.log({})",
    "sigmoid": "1.0 / (1.0 + tl.exp(-{}))",
    "sign": "tl.where({0} > 0, 1, tl.where({0} < 0, -1, 0))",
    # From 2^23 on, float32 holds only integers. So adding 2^23 and taking it
    # away again rounds to the nearest, and ties to the even.
    "round": "tl.where(tl.abs({0}) < 8388608.0, tl.where({0} < 0, -1.0, "
    "1.0) * (tl.abs({0}) + 8388608.0 - 8388608.0), {0})",
    "maximum": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "logical_not": "~{}",
    "where": "tl.where({}, {}, {})",
}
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


def type_name(dtype: torch.dtype) -> str:
    if dtype not in _TYPES:
        raise Unsuited(f"No kernel is made for {dtype}.")
    return _TYPES[dtype]


def expression(node: Any) -> str:
    """The source of a node's value, in which its inputs go by `variable`."""
    name, dtype, args = name_of(node), node.meta["val"].dtype, node.args
    if (value := fill_value(node)) is not None:
        return _typed(value, dtype)
    if is_bitcast(node):
        return f"{variable(args[0])}.to({type_name(dtype)}, bitcast=True)"
    if name in RESHAPES or name == "_to_copy":
        return _typed(args[0], dtype)
    if name == "where":
        values = (_typed(x, dtype) for x in args[1:])
        return _FUNCTIONS[name].format(variable(args[0]), *values)
    options = set(node.kwargs.items()) - {("decimals", 0)}
    if options or (dtype.is_floating_point and dtype is not torch.float32):
        raise Unsuited(f"No kernel is made for `{node.target}`.")
    if name in _COMPARISONS:
        ends = [x.meta["val"] if hasattr(x, "meta") else x for x in args]
        common = torch.result_type(ends[0], ends[-1])
        values = (_typed(x, common) for x in args)
        return _COMPARISONS[name].format(*values)
    if name == "clamp":
        source = _typed(args[0], dtype)
        for bound, function in zip(args[1:], ("maximum", "minimum")):
            if bound is not None:
                form = _FUNCTIONS[function]
                source = form.format(source, _typed(bound, dtype))
        return source
    return _arithmetic(node)


def _arithmetic(node: Any) -> str:
    name, dtype, args = name_of(node), node.meta["val"].dtype, node.args
    if name == "pow" and args[1] in _POWERS:
        name, args = _POWERS[args[1]], args[:1]
    elif name == "bitwise_not" and dtype is torch.bool:
        name = "logical_not"
    name = _ALIASES.get(name, name)
    form = _ARITHMETIC.get(name) or _FUNCTIONS.get(name)
    is_logical = name.startswith(("bitwise", "logical"))
    is_typed = is_logical or dtype is not torch.bool
    if not (form and is_typed and len(args) <= 2):
        raise Unsuited(f"No kernel is made for `{node.target}`.")
    source = form.format(*(_typed(x, dtype) for x in args))
    return f"({source}).to({type_name(dtype)})"


def _typed(value: Any, dtype: torch.dtype) -> str:
    if not isinstance(value, torch.fx.Node):
        value = torch.tensor(value, dtype=dtype, device="cpu").item()
        number = repr(value) if math.isfinite(value) else f"float('{value}')"
        return f"tl.full((), {number}, {type_name(dtype)})"
    if value.meta["val"].dtype is dtype:
        return variable(value)
    if dtype is torch.bool:
        return f"({variable(value)} != 0)"
    return f"{variable(value)}.to({type_name(dtype)})"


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
