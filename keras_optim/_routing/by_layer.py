"""Roles from the layers that own the weights."""

import dataclasses
import functools
from collections.abc import Callable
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
    """Each weight's role, before heads are found. Names decide if need be."""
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
        if result[i].kind is not Kind.ROUTER and id(weight) in layer_of:
            result[i] = _role(layer_of[id(weight)], named[i]) or result[i]
    per_example = _per_example_kernels(owners)
    result = [
        dataclasses.replace(role, is_per_example=id(weight) in per_example)
        for weight, role in zip(weights, result)
    ]
    of_modules = {
        key: role
        for wrapper in _torch_wrappers(owners.layers)
        for key, role in by_module.classify(wrapper).items()
    }
    return [of_modules.get(id(w), role) for w, role in zip(weights, result)]


def with_heads(
    owners: Owners, weights: Sequence[Variable], found: Sequence[Role]
) -> list[Role]:
    """The roles `found`, with the output heads set apart."""
    if owners.model is None:
        return _guess_head(weights, found, [], "no model is known")
    return _with_heads_of(owners.model, weights, found)


def _with_heads_of(
    model: keras.Layer, weights: Sequence[Variable], found: Sequence[Role]
) -> list[Role]:
    if inner := _inner_models(model):
        result, rest = list(found), set(range(len(weights)))
        for part in inner:
            own = set(map(id, part.weights))
            places = [i for i, w in enumerate(weights) if id(w) in own]
            rest -= set(places)
            of_part = functools.partial(_with_heads_of, part)
            _revise(result, weights, places, of_part)
        _revise(result, weights, sorted(rest), functools.partial(_guess, model))
        return result
    if (ids := heads.find(model)) is None:
        return _guess(model, weights, found)
    return [
        dataclasses.replace(role, kind=Kind.HEAD, reason="output head")
        if id(weight) in ids
        and role.kind is Kind.MATRIX
        and not Named.of(weight).name.startswith("lora_")
        else role
        for weight, role in zip(weights, found)
    ]


def _inner_models(model: keras.Layer) -> list[keras.Model]:
    """The models to trace in place of one that has no `call`, such as a VAE."""
    if type(model).call not in (keras.Model.call, keras.Layer.call):
        return []
    sublayers = internals.sublayers_of(model)
    return [x for x in sublayers if isinstance(x, keras.Model)]


def _revise(
    result: list[Role],
    weights: Sequence[Variable],
    places: Sequence[int],
    revised: Callable[[Sequence[Variable], Sequence[Role]], list[Role]],
) -> None:
    """Replaces the roles at these places by what `revised` makes of them."""
    if places:
        new = revised([weights[i] for i in places], [result[i] for i in places])
        for i, role in zip(places, new):
            result[i] = role


def _guess(
    model: keras.Layer, weights: Sequence[Variable], found: Sequence[Role]
) -> list[Role]:
    wrappers = _torch_wrappers(internals.layers_of(model))
    return _guess_head(weights, found, wrappers, "the model cannot be traced")


def _per_example_kernels(owners: Owners) -> set[int]:
    """The ids of the Dense kernels whose input has one row an example."""
    # `TimeDistributed` builds its layer for a single time step.
    repeated = {
        id(inner)
        for layer in owners.layers
        if isinstance(layer, layers.TimeDistributed)
        for inner in internals.layers_of(layer)
    }
    return {
        id(weight)
        for layer in owners.layers
        if isinstance(layer, layers.Dense) and id(layer) not in repeated
        if len((layer.get_build_config() or {}).get("input_shape", ())) == 2
        for weight in internals.own_weights(layer)
    }


def _torch_wrappers(candidates: Sequence[keras.Layer]) -> list[keras.Layer]:
    return [x for x in candidates if isinstance(x, layers.TorchModuleWrapper)]


def _guess_head(
    weights: Sequence[Variable],
    found: Sequence[Role],
    wrappers: Sequence[keras.Layer],
    why: str,
) -> list[Role]:
    """Guesses by name. A torch wrapper's last linear module counts as Dense."""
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
    """The role of an `EinsumDense` kernel.

    An axis that it shares only with the input is an input axis. One that it
    shares with the input and the output is a batch axis.
    """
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
