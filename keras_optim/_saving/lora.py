"""Lets LoRA's adapters learn after a load.

Keras saves a kernel with its adapter `a @ b` added, and loads both factors as
zero. Each one's gradient is then zero too. So `a` is drawn anew, which changes
no output while `b` is zero, and the state of the old factors is dropped.
"""

import itertools
import math
from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from keras_optim._backends import BACKEND
from keras_optim._state import keys
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._tensors import shape_of
from keras_optim._types import Variable

_NAMES = {f"lora_{x}_b": f"lora_{x}_a" for x in ("kernel", "embeddings")}


def is_factor(parameter: Parameter) -> bool:
    """Whether a file of Keras's holds this weight only merged into another."""
    return parameter.weight.name in (*_NAMES, *_NAMES.values())


class Adapters:
    """The adapters whose factor `b` is trained.

    Args:
        plan: The optimizer's.
        layers: The model's, if it is known. They hold any `a` that is frozen.
    """

    def __init__(self, plan: Plan, layers: Sequence[keras.Layer]) -> None:
        first = {
            id(getattr(layer, b)): getattr(layer, a, None)
            for layer in layers
            for b, a in _NAMES.items()
            if hasattr(layer, b)
        }
        self._adapters: list[tuple[list[Parameter], Variable | None]] = []
        for a, b in itertools.pairwise([None, *plan.parameters]):
            if b is None or b.weight.name not in _NAMES:
                continue
            if a is not None and a.weight.name == _NAMES[b.weight.name]:
                self._adapters.append(([a, b], None))
            elif (frozen := first.get(id(b.weight))) is not None:
                self._adapters.append(([b], frozen))

    def revive(self) -> None:
        """Draws `a` anew wherever both factors are zero."""
        for trained, frozen in self._adapters:
            a = trained[0].weight if frozen is None else frozen
            if not (_is_zero(trained[-1].weight) and _is_zero(a)):
                return  # A load zeroes all adapters, so the rest need no look.
            # This is Keras's default, He's uniform. All replicas draw alike.
            limit = math.sqrt(6 / math.prod(a.shape[:-1]))
            random = np.random.default_rng(trained[0].index)
            BACKEND.assign(a, random.uniform(-limit, limit, shape_of(a)))
            # A stored position would add the merged adapter a second time.
            for state in (parameter.state for parameter in trained):
                for key in state.keys() & {keys.HAS_AVERAGE, keys.HAS_STARTED}:
                    BACKEND.assign(state[key], 0)


def _is_zero(factor: Variable) -> bool:
    return (
        BACKEND.is_readable(factor)
        and BACKEND.is_initialized(factor)
        and not ops.any(BACKEND.store().read(factor) != 0)
    )
