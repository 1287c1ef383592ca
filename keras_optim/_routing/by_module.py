"""Roles from the torch modules inside a `TorchModuleWrapper`.

A module keeps its outputs on the first axis. Its type is recognised by name,
because only the backends may import torch.
"""

from typing import Any

import keras

from keras_optim._compat import internals
from keras_optim._routing import roles
from keras_optim._routing.roles import Kind
from keras_optim._routing.roles import Role
from keras_optim._routing.roles import role


def classify(wrapper: keras.Layer) -> dict[int, Role]:
    """The role of each weight that a known module owns, by the weight's id."""
    variables = {id(internals.storage_of(v)): v for v in wrapper.weights}
    found: dict[int, Role] = {}
    for path, module in wrapper.module.named_modules():
        for name, tensor in module.named_parameters(recurse=False):
            role_ = _role(module, path, name, tensor.dim())
            if role_ is not None and id(tensor) in variables:
                key = id(variables[id(tensor)])
                # A table that is tied to a head counts as a table.
                if key not in found or role_.kind is Kind.TABLE:
                    found[key] = role_
    return found


def head(wrapper: keras.Layer) -> set[int]:
    """The ids of the last module's weights, if that is a linear one."""
    owners = [
        module
        for module in wrapper.module.modules()
        if list(module.parameters(recurse=False))
    ]
    if not owners or not _types(owners[-1]) & {"Linear", "_ConvNd"}:
        return set()
    own = set(map(id, owners[-1].parameters(recurse=False)))
    return {
        id(v) for v in wrapper.weights if id(internals.storage_of(v)) in own
    }


def _role(module: Any, path: str, name: str, rank: int) -> Role | None:
    types = _types(module)
    if rank < 2 or "bias" in name or types & {"LayerNorm", "RMSNorm"}:
        return roles.VECTOR
    if types & {"Embedding", "EmbeddingBag"}:
        return roles.table(rank)
    if "_ConvTransposeNd" in types:
        return role(Kind.MATRIX, "transposed convolution", [0, *range(2, rank)])
    if "_ConvNd" in types:
        if module.groups == module.in_channels > 1:
            return role(Kind.OTHER, "depthwise kernel", range(1, rank))
        return role(Kind.MATRIX, "convolution", range(1, rank))
    if "Linear" in types and "router" in path.rpartition(".")[2]:
        return role(Kind.ROUTER, "router", [1])
    if types & {"Linear", "MultiheadAttention", "RNNBase", "RNNCellBase"}:
        return role(Kind.MATRIX, roles.HIDDEN.reason, [1])
    if "embed" in name or "token" in name:
        return roles.table(rank)
    return None


def _types(module: Any) -> set[str]:
    ancestors = type(module).__mro__
    return {x.__name__ for x in ancestors if x.__module__.startswith("torch.")}
