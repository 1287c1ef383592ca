"""Loads Keras's `LossScaleOptimizer` and `MultiOptimizer` around ours."""

import itertools
from collections.abc import Callable
from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_optim._backends import BACKEND
from keras_optim._compat import hooks
from keras_optim._compat import internals
from keras_optim._migrations.by_position import OldStores
from keras_optim._saving import keras_checkpoint


def install(base: type, old_stores_of: Callable[[Any], OldStores]) -> None:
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
        inner = {id(x): old_stores_of(x) for x in ours(multi)}
        if not _set_older_weights(multi, weights, inner):
            assign(multi, weights)

    hooks.patch_wrapper_loading(load_own_variables)
    hooks.patch_multi_set_weights(set_weights)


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
    # A wrapper that was saved unbuilt has the inner rate where the scale would
    # be. That is told by the value being below 1 in a short list.
    elif len(first) == 5 and (first[3] >= 1 or len(keys) > 6):
        if wrapper.built:
            BACKEND.assign(wrapper.step_counter, first[2])
            BACKEND.assign(wrapper.dynamic_scale, first[3])
        else:
            wrapper.initial_scale = float(first[3])


def _set_older_weights(
    multi: Any, weights: Sequence[Any], ours: Mapping[int, OldStores]
) -> bool:
    """Cuts up a list of an older format, and returns whether it was one.

    `ours` has the converters of the inner optimizers, by their ids.
    """
    inner, total = multi.optimizers, len(multi.variables)
    own = total - sum(len(x.variables) for x in inner)
    for older in zip(*(x.lacking for x in ours.values())):
        if len(weights) == total - sum(older):
            lacking, rest = dict(zip(ours, older)), iter(weights)
            for variable, value in zip(multi.variables[:own], rest):
                variable.assign(value)
            for x in inner:
                count = len(x.variables) - lacking.get(id(x), 0)
                x.set_weights(list(itertools.islice(rest, count)))
            return True
    return False
