"""Spells a graph of torch's operations as the values of loops."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from keras_optim._backends.loops.source import Source
from keras_optim._backends.loops.values import Buffer
from keras_optim._backends.loops.values import Extent
from keras_optim._backends.loops.values import Value
from keras_optim._backends.torch import extents
from keras_optim._backends.torch import operations
from keras_optim._backends.torch import tracing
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


def source(
    traced: tracing.Traced,
    shape: Shape,
    specs: Mapping[str, tracing.Spec],
    is_sparse: bool,
) -> Source:
    """The loops for a weight of `shape`, with a buffer for each of `specs`."""
    found = extents.Extents(traced.module.graph, shape)
    loaded = {node: name for name, node in traced.placeholders().items()}
    results = traced.results()
    values: dict[Any, Value] = {}
    for node in found.needs(results.values(), set()):
        values[node] = _value(node, found.of[node], values, loaded.get(node))
    return Source(
        list(values.values()),
        {
            name: Buffer(_CPP.type_name(x.dtype), found.of_shape(x.shape))
            for name, x in specs.items()
        },
        {name: values[node] for name, node in results.items()},
        math.prod(shape[1:]),
        tracing.GRADIENT if is_sparse else None,
    )


def _value(
    node: Any, extent: Extent, earlier: Mapping[Any, Value], buffer: str | None
) -> Value:
    type_ = _CPP.type_name(node.meta["val"].dtype)
    head = operations.variable(node), type_, extent
    if buffer:
        return Value(*head, buffer=buffer)
    if extents.is_place(node):
        place = "row" if extent is Extent.ROW else "column"
        return Value(*head, expression=place)
    if operations.fill_value(node) is not None:
        return Value(*head, expression=_CPP.expression(node))
    operands = tuple(earlier[x] for x in node.all_input_nodes)
    if not extents.is_reduction(node):
        return Value(*head, operands, _CPP.expression(node))
    if extent is Extent.WEIGHT:
        raise Unsuited("The whole weight is reduced.")
    name = operations.name_of(node)
    kind = name if name == "mean" else extents.REDUCTIONS[name]
    return Value(*head, operands, reduction=kind)
