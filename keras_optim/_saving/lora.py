"""Lets LoRA's adapters learn after a load.

Keras saves a kernel with its adapter `a @ b` added, and loads both factors as
zero. Each one's gradient is then zero too. So `a` is drawn anew, which changes
no output while `b` is zero, and the state of the old factors is dropped.
"""

import math
import weakref
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_optim._backends import BACKEND
from keras_optim._compat import internals
from keras_optim._routing.owners import owners_of
from keras_optim._state import keys
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._tensors import shape_of
from keras_optim._types import Variable

_FACTORS = [f"lora_{x}_{y}" for x in ("kernel", "embeddings") for y in "ab"]


def keep_learning(optimizer: Any, plan: Plan) -> None:
    """Revives the plan's adapters now, and whenever their layers are loaded."""
    plan_ref = weakref.ref(plan)

    def on_load(layer: keras.Layer, store: Any) -> None:
        if plan := plan_ref():
            with BACKEND.eagerly():
                _revive(layer, plan)

    for layer in _layers(optimizer, plan):
        _revive(layer, plan)
        internals.watch(layer, "load_own_variables", on_load)


def factors(optimizer: Any, plan: Plan) -> list[Parameter]:
    """The weights that a file of Keras's holds only merged into others."""
    return [p for x in _layers(optimizer, plan) for p in _trained(x, plan)]


def _layers(optimizer: Any, plan: Plan) -> list[keras.Layer]:
    named = [p.weight for p in plan.parameters if p.weight.name in _FACTORS]
    layers = owners_of(optimizer, named).layers if named else ()
    return [
        layer
        for layer in layers
        if getattr(layer, "lora_enabled", False) and _trained(layer, plan)
        if len(_pair(layer)) == 2
    ]


def _pair(layer: keras.Layer) -> list[Variable]:
    return [getattr(layer, name) for name in _FACTORS if hasattr(layer, name)]


def _trained(layer: keras.Layer, plan: Plan) -> list[Parameter]:
    pair = set(map(id, _pair(layer)))
    return [p for p in plan.parameters if id(p.weight) in pair]


def _revive(layer: keras.Layer, plan: Plan) -> None:
    (a, b), store = _pair(layer), BACKEND.store()
    if not BACKEND.is_readable(a) or any(
        ops.any(store.read(x) != 0) for x in (a, b)
    ):
        return
    trained, shape = _trained(layer, plan), shape_of(a)
    # This is Keras's default, He's uniform. All replicas have to draw alike.
    limit = math.sqrt(6 / math.prod(shape[:-1]))
    random = np.random.default_rng(trained[0].index)
    BACKEND.assign(a, random.uniform(-limit, limit, shape))
    # These would bring the merged adapter back, on top of itself.
    for parameter in trained:
        for key in parameter.state.keys() & {
            keys.HAS_AVERAGE,
            keys.HAS_STARTED,
        }:
            BACKEND.assign(parameter.state[key], 0)
