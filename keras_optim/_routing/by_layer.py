"""Roles from the layers that own the weights."""

import dataclasses
from collections.abc import Sequence

import keras
from keras import layers

from keras_optim import _keras_internals as internals
from keras_optim._routing import by_module
from keras_optim._routing import by_name
from keras_optim._routing import heads
from keras_optim._routing import roles
from keras_optim._routing.roles import Kind
from keras_optim._routing.roles import Named
from keras_optim._routing.roles import Role
from keras_optim._types import Variable

_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)


def classify(model: keras.Layer, weights: Sequence[Variable]) -> list[Role]:
    """Each weight's role. Weights of unknown layers go by their names."""
    owners = {
        id(weight): layer
        for layer in internals.layers_of(model)
        for weight in internals.own_weights(layer)
    }
    if not any(id(weight) in owners for weight in weights):
        raise ValueError(
            "Argument `model` must be the model that is trained, but it holds "
            f"none of the optimizer's variables. Received: model={model.name!r}"
        )
    named = [Named.of(weight) for weight in weights]
    result = by_name.classify(named)
    for i, weight in enumerate(weights):
        if result[i].reason != "router" and id(weight) in owners:
            result[i] = _role(owners[id(weight)], named[i]) or result[i]
    wrappers = [
        x for x in owners.values() if isinstance(x, layers.TorchModuleWrapper)
    ]
    wrappers = list({id(x): x for x in wrappers}.values())
    result = _with_modules(weights, result, wrappers)
    found = heads.find(model)
    if found is None:
        return _guess_head(
            weights, result, wrappers, "the model cannot be traced"
        )
    for i, weight in enumerate(weights):
        is_lora = named[i].name.startswith("lora_")
        if (
            id(weight) in found
            and result[i].kind is Kind.MATRIX
            and not is_lora
        ):
            result[i] = dataclasses.replace(
                result[i], kind=Kind.OTHER, reason="output head"
            )
    return result


def classify_without_model(weights: Sequence[Variable]) -> list[Role]:
    """By name, but for the weights of torch modules, which have none."""
    wrappers = internals.torch_wrappers_of(weights)
    found = by_name.classify([Named.of(weight) for weight in weights])
    found = _with_modules(weights, found, wrappers)
    return _guess_head(weights, found, wrappers, "pass `model=` if not")


def _with_modules(
    weights: Sequence[Variable],
    found: Sequence[Role],
    wrappers: Sequence[keras.Layer],
) -> list[Role]:
    known = {k: x for w in wrappers for k, x in by_module.classify(w).items()}
    return [known.get(id(weight), x) for weight, x in zip(weights, found)]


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
