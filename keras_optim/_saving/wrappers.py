"""Loads Keras's `LossScaleOptimizer` and `MultiOptimizer` around ours."""

from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_optim._backends import BACKEND
from keras_optim._compat import internals
from keras_optim._saving import keras_checkpoint
from keras_optim._state.plan import Plan
from keras_optim._tensors import to_numpy


def install(base: type, plan_of: Callable[[Any], Plan | None]) -> None:
    """Patches the wrappers for when they hold an instance of `base`."""

    def ours(wrapper: Any) -> list[Any]:
        return [x for x in internals.unwrapped(wrapper) if isinstance(x, base)]

    def load_own_variables(
        wrapper: Any, store: Any, load: Callable[..., None]
    ) -> None:
        (_load if ours(wrapper) else load)(wrapper, store)

    def set_weights(
        multi: Any, weights: Sequence[Any], assign: Callable[..., None]
    ) -> None:
        plans = [plan for x in ours(multi) if (plan := plan_of(x))]
        assign(multi, _with_statistics(multi, weights, plans))

    internals.patch_wrapper_loading(load_own_variables)
    internals.patch_multi_set_weights(set_weights)


def _load(wrapper: Any, store: Any) -> None:
    """Loads only what is the wrapper's own.

    Keras's method goes by position. It would drop the loss scale when the
    count of variables differs, and else overwrite the hyperparameters. Each
    inner optimizer has a group of its own in the file.
    """
    inner, keys = getattr(wrapper, "inner_optimizer", None), set(store.keys())
    if inner is None:
        if "0" in keys:
            BACKEND.assign(wrapper.iterations, np.asarray(store["0"]))
        return
    first = [np.asarray(store[k]) for k in "01234" if k in keys]
    if not keras_checkpoint.is_of_wrapper(first):
        inner.load_own_variables(store)
    # In place of the scale, an unbuilt wrapper has saved the inner rate.
    elif len(first) == 5 and (first[3] >= 1 or len(keys) > 6):
        if wrapper.built:
            BACKEND.assign(wrapper.step_counter, first[2])
            BACKEND.assign(wrapper.dynamic_scale, first[3])
        else:
            wrapper.initial_scale = float(first[3])


def _with_statistics(
    multi: Any, weights: Sequence[Any], plans: Sequence[Plan]
) -> Sequence[Any]:
    """Fills in the statistics that a list of format 1 lacks."""
    lacking = {id(variable) for plan in plans for variable in plan.statistics}
    if not lacking or len(weights) + len(lacking) != len(multi.variables):
        return weights
    given = iter(weights)
    return [
        to_numpy(v) if id(v) in lacking else next(given)
        for v in multi.variables
    ]
