"""Keeps a bad batch out of the statistics of batch normalisation.

The forward pass writes them before the step can know that it will skip, and on
JAX they never reach the optimizer. So the write itself is guarded.
"""

import functools
import warnings
from collections.abc import Iterator
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_optim._backends import BACKEND
from keras_optim._compat import hooks
from keras_optim._compat import internals
from keras_optim._types import Variable


def guard(layers: Sequence[keras.Layer]) -> list[Variable]:
    """Has each entry keep its old value where its new one is not finite.

    Returns the variables that were not guarded before.
    """
    for module in _modules(layers):
        BACKEND.guard.guard_buffers(module)
    new = [v for v in _statistics(layers) if not hooks.is_assign_patched(v)]
    for variable in new:
        hooks.patch_assign(variable, functools.partial(_assign, variable))
    return new


def unguard(layers: Sequence[keras.Layer]) -> None:
    for module in _modules(layers):
        BACKEND.guard.unguard_buffers(module)
    for variable in _statistics(layers):
        hooks.unpatch_assign(variable)


def restart_spoiled(layers: Sequence[keras.Layer]) -> None:
    """Mends what an eager loop's first batch did before there was a guard."""
    for variable in filter(BACKEND.is_readable, _statistics(layers)):
        values = BACKEND.to_host(variable)
        if (is_finite := np.isfinite(values)).all():
            continue
        start = float("mean" not in variable.name)
        BACKEND.assign(variable, np.where(is_finite, values, start))
        warnings.warn(
            f"'{variable.path}' was not finite when the optimizer was built. "
            f"Those entries start again from {start:g}. To keep them through a "
            "bad first batch, call "
            "`optimizer.build(model.trainable_variables)` before it.",
            stacklevel=2,
        )


def _statistics(layers: Sequence[keras.Layer]) -> Iterator[Variable]:
    for layer in layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            yield from internals.statistics_of(layer)


def _modules(layers: Sequence[keras.Layer]) -> list[Any]:
    wrapper = keras.layers.TorchModuleWrapper
    return [x.module for x in layers if isinstance(x, wrapper)]


def _assign(variable: Variable, value: Any) -> Any:
    # Only the layer's own writes are guarded, not what a user assigns or loads.
    if internals.in_forward_pass() and ops.is_tensor(value):
        if value.shape == variable.shape:
            return BACKEND.guard.assign_finite(variable, value)
    return type(variable).assign(variable, value)
