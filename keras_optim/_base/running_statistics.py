"""Keeps a bad batch out of BatchNormalization's statistics, and their like.

The forward pass writes them before the step can know that it will skip, and on
JAX they never reach the optimizer. So the write itself is guarded.
"""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_optim._backends import BACKEND
from keras_optim._compat import internals
from keras_optim._tensors import to_numpy
from keras_optim._types import Variable


def guard(layers: Sequence[keras.Layer]) -> list[Variable]:
    """Has the layers keep an entry's old value where its new one is not finite.

    Returns the variables that are guarded. One that holds infinity or NaN
    already is taken to do so on purpose, unless it is BatchNormalization's.
    """
    guarded = []
    for layer in layers:
        if isinstance(layer, keras.layers.TorchModuleWrapper):
            BACKEND.guard.guard_buffers(layer.module)
        for variable in internals.statistics_of(layer):
            if not keras.backend.is_float_dtype(variable.dtype):
                continue
            if not _is_finite(variable):
                if not isinstance(layer, keras.layers.BatchNormalization):
                    continue
                _restart(variable)
            assign = functools.partial(_assign, variable)
            internals.patch_assign(variable, assign)
            guarded.append(variable)
    return guarded


def _assign(variable: Variable, value: Any) -> Any:
    # What the user assigns or loads holds.
    if internals.in_forward_pass() and ops.is_tensor(value):
        if value.shape == variable.shape:
            return BACKEND.guard.assign_finite(variable, value)
    return type(variable).assign(variable, value)


def _is_finite(variable: Variable) -> bool:
    if not BACKEND.is_readable(variable):
        return True
    return bool(np.isfinite(BACKEND.to_host(variable)).all())


def _restart(variable: Variable) -> None:
    """An eager loop may run its first batch before the optimizer is built."""
    values = to_numpy(variable)
    start = float("mean" not in variable.name)
    BACKEND.assign(variable, np.where(np.isfinite(values), values, start))
    warnings.warn(
        f"'{variable.path}' was not finite when the optimizer was built. Those "
        f"entries start again from {start:g}. To keep them through a bad first "
        "batch, call `optimizer.build(model.trainable_variables)` before it.",
        stacklevel=2,
    )
