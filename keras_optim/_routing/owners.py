"""Finds the model and the layers that an optimizer's weights belong to."""

import gc
import inspect
import traceback
from collections.abc import Sequence
from typing import Any
from typing import NamedTuple

import keras

from keras_optim._compat import internals
from keras_optim._types import Variable


class Owners(NamedTuple):
    """Where an optimizer's weights belong.

    Attributes:
        model: None if no model holds them all.
        layers: All of the model's, or else those that own one of the weights.
    """

    model: keras.Layer | None = None
    layers: Sequence[keras.Layer] = ()


def owners_of(optimizer: Any, weights: Sequence[Variable]) -> Owners:
    """Finds the model that holds `weights`, bare variables aside.

    One that is compiled with `optimizer` wins, and then the smallest. Keras has
    no link from a variable to its layer, so all live layers are searched.
    """

    def held(layers: Sequence[keras.Layer]) -> set[int]:
        return {id(w) for layer in layers for w in internals.own_weights(layer)}

    def is_compiled(model: keras.Layer) -> bool:
        compiled = internals.unwrapped(getattr(model, "optimizer", None))
        return any(x is optimizer for x in compiled)

    def rank(model: keras.Layer) -> tuple[Any, ...]:
        layers, outputs = (
            internals.layers_of(model),
            internals.graph_outputs(model) or (),
        )
        size = len(held(layers)), len(layers), len(outputs)
        return not is_compiled(model), size, model.name

    def search() -> Owners:
        live, wanted = _live_layers(), set(map(id, weights))
        owners = [x for x in live if wanted & held([x])]
        wanted &= held(owners)
        models = [x for x in live if wanted and isinstance(x, keras.Model)]
        if models := [
            x for x in models if wanted <= held(internals.layers_of(x))
        ]:
            model = min(models, key=rank)
            return Owners(model, internals.layers_of(model))
        return Owners(None, sorted(owners, key=lambda layer: layer.name))

    found = search()
    if not found.layers or is_compiled(found.model):
        return found
    del found
    gc.collect()  # A discarded model must not count.
    return search()


def _live_layers() -> list[keras.Layer]:
    def layers_in(objects: list[Any]) -> list[keras.Layer]:
        layers = [x for x in objects if issubclass(type(x), keras.Layer)]
        return list(filter(internals.is_initialised, layers))

    # `gc.freeze()` hides objects, but a model in `fit` is also on the stack.
    callers = [
        frame.f_locals.get("self")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
        if frame.f_code.co_varnames[:1] == ("self",)
    ]
    inside = [
        x for caller in layers_in(callers) for x in internals.layers_of(caller)
    ]
    return list(
        {id(x): x for x in layers_in(gc.get_objects()) + inside}.values()
    )
