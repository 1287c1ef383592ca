"""Roles from names, shapes and order, for when the layers are not known."""

import dataclasses
import re
from collections.abc import Iterator
from collections.abc import Sequence

from keras_optim._routing import roles
from keras_optim._routing.roles import Kind
from keras_optim._routing.roles import Named
from keras_optim._routing.roles import Role
from keras_optim._routing.roles import role

_VECTOR_NAME = re.compile(
    r"(^|_)(bias|biases|gamma|beta|alpha|scale|slope)(_\d+)?$"
)
_TABLE_NAME = re.compile(r"embed|(^|_)(emb|(cls|class|mask|register)_tokens?)$")
_ROUTER_LAYER = re.compile(r"router|gate|gating")
_DEPTHWISE = re.compile(r"depthwise|(^|_)dw(_|conv|$)")
_TRANSPOSED = re.compile(r"transpose|deconv")
_PROJECTIONS = ("query", "key", "value", "gate", "query_key_value")
_OUTPUT = "attention_output"
_LORA_A, _LORA_B = "lora_kernel_a", "lora_kernel_b"
# A layer's weights, and a block's layers, stand close together in the list.
_NEARBY = 16


def classify(weights: Sequence[Named]) -> list[Role]:
    """Each weight's role, with no guess at the output head."""
    return [_role(weights, i) for i in range(len(weights))]


def guess_head(
    weights: Sequence[Named], found: Sequence[Role], why: str
) -> list[Role]:
    """Takes the last Dense kernel for the head, unless one has been seen."""
    result = list(found)
    if any(weight.name == "reverse_embeddings" for weight in weights):
        return result
    for i in reversed(range(len(weights))):
        weight = weights[i]
        if len(weight.shape) != 2 or not weight.scope:
            continue
        # Under LoRA the last Dense kernel is frozen, so no head is trained.
        if weight.name == _LORA_A:
            break
        is_recurrent = _sibling(weights, i, "recurrent_kernel") is not None
        if (
            weight.name == "kernel"
            and found[i].kind is Kind.MATRIX
            and not is_recurrent
        ):
            reason = (
                f"last Dense kernel, taken for the only output head ({why})"
            )
            result[i] = dataclasses.replace(
                found[i], kind=Kind.HEAD, reason=reason
            )
            break
    return result


def is_router(weights: Sequence[Named], i: int) -> bool:
    """Whether it is named a router, or is a gate with an output per expert."""
    weight = weights[i]
    if len(weight.shape) != 2 or not _ROUTER_LAYER.search(weight.layer):
        return False
    width, count = weight.shape
    return "router" in weight.layer or any(
        _is_experts(other) and other.shape[:2] == (count, width)
        for other in _nearby(weights, i)
    )


def _role(weights: Sequence[Named], i: int) -> Role:
    weight = weights[i]
    name, rank = weight.name, len(weight.shape)
    if rank < 2 or _VECTOR_NAME.search(name):
        return roles.VECTOR
    if name == _LORA_A:
        return roles.as_lora_a(_kernel(weights, i), rank)
    if name == _LORA_B:
        follows_a = i > 0 and weights[i - 1].name == _LORA_A
        if follows_a and _role(weights, i - 1).kind is Kind.UNKNOWN:
            return role(Kind.OTHER, "LoRA factor, as its factor A", [0])
    if name.startswith("lora_") and rank == 2:
        return roles.LORA
    if name == "reverse_embeddings":
        return roles.UNTIED_HEAD
    if name.endswith("kernel"):
        if is_router(weights, i):
            return roles.ROUTER
        return _kernel(weights, i)
    if _TABLE_NAME.search(name) or "embedding" in weight.layer:
        return roles.table(rank)
    if _is_experts(weight):
        return role(Kind.MATRIX, "stacked experts", [1], [0])
    if sum(size > 1 for size in weight.shape) < 2 and rank > 2:
        return roles.VECTOR
    if rank == 2 and "router" in name:
        return roles.ROUTER
    return role(Kind.MATRIX, "matrix", [0]) if rank == 2 else roles.UNKNOWN


def _kernel(weights: Sequence[Named], i: int) -> Role:
    weight = weights[i]
    rank, layer = len(weight.shape), weight.layer
    if rank == 2:
        return roles.HIDDEN
    if layer == _OUTPUT:
        return role(Kind.MATRIX, "attention output", [0, 1])
    if rank == 3 and layer in _PROJECTIONS:
        if (axis := _width_axis(weights, i)) is not None:
            return role(Kind.MATRIX, "attention projection", [axis])
    if weight.name == "pointwise_kernel":
        return roles.convolution(rank)
    if weight.name == "depthwise_kernel":
        return roles.depthwise(rank)
    return _by_outputs(weights, i)


def _width_axis(weights: Sequence[Named], i: int) -> int | None:
    """0 for a projection of shape (D, H, S), 1 for Gemma's (H, D, S)."""
    weight = weights[i]
    bias = _sibling(weights, i, "bias")
    if bias and bias.shape == weight.shape[1:]:
        return 0
    if re.search("multi_head_attention|grouped_query_attention", weight.parent):
        return 0

    # Several attention layers may share a path, so the nearest output after
    # the weight and the nearest query before it are taken for its own.
    def find(others: Sequence[Named], layers: Sequence[str]) -> Named | None:
        found = (
            w
            for w in others
            if w.parent == weight.parent
            and w.layer in layers
            and len(w.shape) > 2
        )
        return next(found, None)

    output = find(weights[i : i + _NEARBY], [_OUTPUT])
    query = (
        find(weights[max(i - _NEARBY, 0) : i + 1][::-1], ["query"]) or weight
    )
    first, second = query.shape[:2]
    if first == second:
        return None
    if output and output.shape[0] in (first, second):
        return 0 if output.shape[0] == second else 1
    if weight.name == _LORA_A:  # No model has more heads than its width.
        return 0 if first > second else 1
    return None


def _by_outputs(weights: Sequence[Named], i: int) -> Role:
    """Tells kernels of rank 3 or more apart by their bias and their name."""
    weight = weights[i]
    shape, rank, layer = weight.shape, len(weight.shape), weight.layer
    bias = _sibling(weights, i, "bias")
    if _is_experts(weight):
        return role(Kind.MATRIX, "stacked experts", [1], [0])
    if bias and len(bias.shape) > 1:
        outputs = len(bias.shape)
        if outputs < rank and bias.shape == shape[-outputs:]:
            return role(Kind.MATRIX, "hidden kernel", range(rank - outputs))
        return roles.UNKNOWN
    if "einsum" in layer or not weight.scope or rank > 5:
        return roles.UNKNOWN
    # The vector after a kernel is its bias or its normalisation's scale.
    after = weights[i + 1].shape if i + 1 < len(weights) else ()
    channels = after[0] if len(after) == 1 else None
    *window, inner, last = shape
    by_channel = channels == inner * last != last and max(window) > 1
    is_mirrored = bias is not None and channels == inner != last
    if _TRANSPOSED.search(layer):
        return roles.transposed_convolution(rank)
    if _DEPTHWISE.search(layer) and weight.name != _LORA_A:
        if by_channel or 1 in (inner, last) or channels != last:
            return roles.depthwise(rank)
    if by_channel and (bias or last == 1):
        return roles.depthwise(rank)
    if is_mirrored and (rank > 3 or "conv" in layer):
        return roles.transposed_convolution(rank)
    if "conv" in layer or (channels == last and (bias or rank > 3)):
        return roles.convolution(rank)
    if rank > 3 and len(set(window)) == 1 and window[0] % 2:
        return roles.convolution(rank)
    return roles.UNKNOWN


def _is_experts(weight: Named) -> bool:
    is_named_so = "expert" in weight.name or weight.layer.endswith("experts")
    return len(weight.shape) == 3 and is_named_so


def _nearby(weights: Sequence[Named], i: int) -> Iterator[Named]:
    return iter(weights[max(i - _NEARBY, 0) : i + _NEARBY])


def _sibling(weights: Sequence[Named], i: int, name: str) -> Named | None:
    """The weight of that name in the same layer.

    Several layers may share a path, so only the list's neighbours are searched.
    """
    for step in (1, -1):
        j = i + step
        while 0 <= j < len(weights) and weights[j].scope == weights[i].scope:
            if weights[j].name == weights[i].name:
                break
            if weights[j].name == name:
                return weights[j]
            j += step
        if weights[i].name != _LORA_A:  # Only LoRA factors follow their bias.
            break
    return None
