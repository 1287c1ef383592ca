"""Finds the model and the layers that an optimizer's weights belong to."""

import inspect
import traceback
from collections.abc import Iterable
from collections.abc import Iterator
from collections.abc import Sequence
from typing import NamedTuple

import keras

from keras_optim._compat import internals
from keras_optim._types import Variable


class Owners(NamedTuple):
    """Where an optimizer's weights belong. It is all empty without a model.

    Attributes:
        trained: The model that the optimizer trains.
        model: The smallest model inside `trained` that holds all the weights.
            Its outputs decide which weights are heads.
        layers: All layers of `trained`.
    """

    trained: keras.Layer | None = None
    model: keras.Layer | None = None
    layers: Sequence[keras.Layer] = ()

    @classmethod
    def within(
        cls, trained: keras.Layer, weights: Sequence[Variable]
    ) -> "Owners":
        """Variables that `trained` does not hold are left out of the choice."""
        layers = internals.layers_of(trained)
        wanted = set(map(id, weights)) & _held(trained)
        holders = [
            x
            for x in layers
            if x is trained or isinstance(x, keras.Model)
            if wanted <= _held(x)
        ]
        smallest = min(holders, key=lambda x: len(internals.layers_of(x)))
        return cls(trained, smallest, layers)


def first_holding(
    models: Iterable[keras.Model | None], weights: Sequence[Variable]
) -> Owners:
    """The owners within the first of `models` that holds the most `weights`."""
    wanted = set(map(id, weights))
    known = [x for x in models if x is not None and wanted & _held(x)]
    if not known:
        return Owners()
    best = max(known, key=lambda x: len(wanted & _held(x)))
    return Owners.within(best, weights)


def calling_models() -> Iterator[keras.Model]:
    """The models whose methods this thread is inside, the innermost first."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if isinstance(owner, keras.Model) and internals.is_initialised(
                owner
            ):
                yield owner


def _held(model: keras.Layer) -> set[int]:
    layers = internals.layers_of(model)
    return {id(w) for layer in layers for w in internals.own_weights(layer)}
