"""Roles from the layers that own the weights."""

import dataclasses
from collections.abc import Sequence

import keras
from keras import layers

from keras_optim._compat import internals
from keras_optim._routing import by_module
from keras_optim._routing import by_name
from keras_optim._routing import heads
from keras_optim._routing import roles
from keras_optim._routing.owners import Owners
from keras_optim._routing.roles import Kind
from keras_optim._routing.roles import Named
from keras_optim._routing.roles import Role
from keras_optim._types import Variable

_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)


def classify(owners: Owners, weights: Sequence[Variable]) -> list[Role]:
    """Each weight's role, heads aside. Those of unknown layers go by name."""
    layer_of = {
        id(weight): layer
        for layer in owners.layers
        for weight in internals.own_weights(layer)
    }
    if owners.layers and not any(id(weight) in layer_of for weight in weights):
        raise ValueError(
            "Argument `model` must be the model that is trained, but it holds "
            "none of the optimizer's variables. Received: "
            f"model={owners.layers[0].name!r}"
        )
    named = [Named.of(weight) for weight in weights]
    result = by_name.classify(named)
    for i, weight in enumerate(weights):
        if result[i].reason != "router" and id(weight) in layer_of:
            result[i] = _role(layer_of[id(weight)], named[i]) or result[i]
    of_modules = {
        key: role
        for wrapper in _torch_wrappers(owners)
        for key, role in by_module.classify(wrapper).items()
    }
    return [of_modules.get(id(w), role) for w, role in zip(weights, result)]


def with_heads(
    owners: Owners, weights: Sequence[Variable], found: Sequence[Role]
) -> list[Role]:
    """The roles `found`, with the output heads set apart."""
    wrappers = _torch_wrappers(owners)
    if owners.model is None:
        return _guess_head(weights, found, wrappers, "no model holds it")
    if (ids := heads.find(owners.model)) is None:
        why = "the model cannot be traced"
        return _guess_head(weights, found, wrappers, why)
    return [
        dataclasses.replace(role, kind=Kind.OTHER, reason="output head")
        if id(weight) in ids
        and role.kind is Kind.MATRIX
        and not Named.of(weight).name.startswith("lora_")
        else role
        for weight, role in zip(weights, found)
    ]


def _torch_wrappers(owners: Owners) -> list[keras.Layer]:
    wrapper = layers.TorchModuleWrapper
    return [x for x in owners.layers if isinstance(x, wrapper)]


def _guess_head(
    weights: Sequence[Variable],
    found: Sequence[Role],
    wrappers: Sequence[keras.Layer],
    why: str,
) -> list[Role]:
    """The last linear module of a wrapper counts as a Dense layer."""
    last = {key for wrapper in wrappers for key in by_module.head(wrapper)}
    named = [
        Named("module/kernel", (1, 1))
        if id(weight) in last and len(weight.shape) > 1
        else Named.of(weight)
        for weight in weights
    ]
    return by_name.guess_head(named, found, why)


def _role(layer: keras.Layer, weight: Named) -> Role | None:
    if weight.name == "lora_kernel_b":
        return roles.LORA
    if weight.name not in ("kernel", "lora_kernel_a"):
        return None
    rank = len(weight.shape)
    kernel = _kernel(layer, weight)
    if kernel is None or weight.name == "kernel":
        return kernel
    return roles.as_lora_a(kernel, rank)


def _kernel(layer: keras.Layer, weight: Named) -> Role | None:
    rank = len(weight.shape)
    if isinstance(layer, layers.EinsumDense):
        return _by_equation(layer.equation)
    if isinstance(layer, heads.TRANSPOSED):
        return roles.transposed_convolution(rank)
    if isinstance(layer, _DEPTHWISE):
        return roles.depthwise(rank)
    if isinstance(layer, heads.CONVOLUTIONS):
        one_channel_each = layer.groups > 1 and weight.shape[-2] == 1
        return (roles.depthwise if one_channel_each else roles.convolution)(
            rank
        )
    if type(layer).__name__.startswith("ConvLSTM"):
        return roles.convolution(rank)
    return None


def _by_equation(equation: str) -> Role:
    """Kernel letters found only in the input are inputs; in both, a batch."""
    operands, output = equation.replace(" ", "").split("->")
    source, kernel = operands.split(",")
    shared = [
        (axis, c in output) for axis, c in enumerate(kernel) if c in source
    ]
    inputs = [axis for axis, is_kept in shared if not is_kept]
    batch = [axis for axis, is_kept in shared if is_kept]
    if not inputs or len(shared) == len(kernel):
        return roles.VECTOR
    return roles.role(Kind.MATRIX, f"EinsumDense {equation}", inputs, batch)
