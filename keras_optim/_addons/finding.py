"""Finds the package's optimizers on a model."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_optim._base.optimizer import Optimizer
from keras_optim._compat import internals


def on_model(model: keras.Model) -> list[Any]:
    """Every optimizer among the model's attributes, the compiled one first."""
    values = [getattr(model, "optimizer", None)]
    for value in vars(model).values():
        value = list(value.values()) if isinstance(value, dict) else value
        values += value if isinstance(value, list | tuple) else [value]
    found = {id(x): x for value in values for x in internals.unwrapped(value)}
    return list(found.values())


def ours(optimizers: Sequence[Any]) -> list[Optimizer]:
    return [x for x in optimizers if isinstance(x, Optimizer)]
