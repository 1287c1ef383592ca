"""Finds a model's output heads by walking back from its outputs."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from keras_optim._compat import internals
from keras_optim._routing import by_module

CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
TRANSPOSED = (
    layers.Conv1DTranspose,
    layers.Conv2DTranspose,
    layers.Conv3DTranspose,
)
_LINEAR = (layers.Dense, layers.EinsumDense, *CONVOLUTIONS, *TRANSPOSED)
_SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)
# Operations that lay their inputs side by side, and mix none of them.
_JOINS = ("Concatenate", "Stack", "Hstack")


def find(model: keras.Layer) -> set[int] | None:
    """The ids of the heads' weights, or None if the model cannot be traced."""
    with internals.leaving_no_trace(model):
        outputs = internals.graph_outputs(model)
        if outputs is None:
            outputs = _trace(model, *_built_with(model))
        if outputs is None:
            return None
        walk = _Walk()
        walk.back_from(outputs)
        return walk.heads


class _Walk:
    """Walks back through calls without weights, to the first that has some."""

    def __init__(self) -> None:
        self.heads: set[int] = set()
        self.visited: dict[int, Any] = {}

    def back_from(self, outputs: Sequence[Any]) -> None:
        pending = list(outputs)
        while pending:
            call = internals.producer_of(pending.pop())
            if call is not None and id(call) not in self.visited:
                self.visited[id(call)] = call
                pending += self._visit(call)

    def _visit(self, call: Any) -> list[Any]:
        """Notes a head, or returns the tensors to go on from."""
        operation = call.operation
        while isinstance(operation, layers.TimeDistributed):
            operation = operation.layer
        if isinstance(operation, _LINEAR + _SEPARABLE):
            self.heads.update(map(id, operation.weights))
            return []
        if isinstance(operation, keras.Layer) and operation.weights:
            return self._inside(operation, call)
        if matrices := [v for v in _variables_of(call) if len(v.shape) > 1]:
            self.heads.update(map(id, matrices))
            return []
        if type(operation).__name__ in _JOINS:
            return list(call.input_tensors)
        # Where two learned inputs meet, as in a residual sum or a similarity,
        # neither comes from a head.
        learned = {id(x): x for x in call.input_tensors if _is_learned(x)}
        return list(learned.values()) if len(learned) == 1 else []

    def _inside(self, layer: keras.Layer, call: Any) -> list[Any]:
        outputs = internals.graph_outputs(layer)
        if outputs is not None:
            return outputs
        if isinstance(layer, layers.TorchModuleWrapper):
            self.heads |= by_module.head(layer)
            return []
        if type(layer).__module__.startswith("keras."):
            # Keras's other layers with weights are no heads: normalisation,
            # attention, recurrence and tables.
            return []
        outputs = _trace(layer, *internals.arguments_of(call))
        matrices = [weight for weight in layer.weights if len(weight.shape) > 1]
        if outputs is None and len(matrices) == 1:
            self.heads.add(id(matrices[0]))
        return outputs or []


def _variables_of(call: Any) -> list[Any]:
    """The variables that a plain operation, such as a matmul, was given."""
    arguments = keras.tree.flatten(internals.arguments_of(call))
    return [x for x in arguments if isinstance(x, keras.Variable)]


def _is_learned(tensor: Any) -> bool:
    pending, seen = [tensor], set()
    while pending:
        call = internals.producer_of(pending.pop())
        if call is not None and id(call) not in seen:
            seen.add(id(call))
            if getattr(call.operation, "weights", None) or _variables_of(call):
                return True
            pending += call.input_tensors
    return False


def _built_with(model: keras.Layer) -> tuple[Sequence[Any], dict[str, Any]]:
    """Symbolic inputs of the shapes that `model` was first called with."""
    config = model.get_build_config() or {}

    def symbolic(shapes: Any) -> Any:
        return keras.tree.map_shape_structure(keras.KerasTensor, shapes)

    if config.get("input_shape") is not None:
        return [symbolic(config["input_shape"])], {}
    shapes = config.get("shapes_dict", {})
    return [], {
        k.removesuffix("_shape"): symbolic(s) for k, s in shapes.items()
    }


def _trace(
    layer: keras.Layer, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Any] | None:
    """The outputs of a symbolic call, if the layer uses only `keras.ops`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            outputs = keras.tree.flatten(layer.call(*args, **kwargs))
    except Exception:  # The user's code may reject symbolic tensors in any way.
        return None
    return [x for x in outputs if isinstance(x, keras.KerasTensor)] or None
