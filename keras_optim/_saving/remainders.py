"""Opens the float32 remainders of formats 1 and 2, from any kind of store.

Those are differences, and today's count in units of their weight's spacing.
So converting one takes its weight, which a store may well load later.
"""

import weakref
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_optim._backends import BACKEND
from keras_optim._compat import internals
from keras_optim._compression import halves
from keras_optim._state.keys import NO_REMAINDER
from keras_optim._state.keys import REMAINDER
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._tensors import shape_of
from keras_optim._types import Tensor
from keras_optim._types import Variable


def settle(plan: Plan, values: Mapping[int, Any]) -> None:
    """Converts the older remainders among values that were just assigned.

    `values` has them by the `id` of their variable.
    """
    for parameter in plan.parameters:
        variable = parameter.state.get(REMAINDER)
        if variable is not None and id(variable) in values:
            _settle(plan, parameter, variable, values[id(variable)])


def in_place_of(
    plan: Plan, pairs: list[tuple[Variable, np.ndarray]]
) -> list[tuple[Variable, np.ndarray]]:
    """Lets a list that was made under one rounding fit the other."""
    other_shapes = {
        id(p.state[key]): shape
        for p in plan.parameters
        for key, shape in ((REMAINDER, ()), (NO_REMAINDER, p.shape))
        if key in p.state and (p.shape or key == NO_REMAINDER)
    }
    return [
        (v, np.zeros(shape_of(v), "int16"))
        if other_shapes.get(id(v)) == x.shape
        else (v, x)
        for v, x in pairs
    ]


class Watcher:
    """Follows the stores that fill a remainder without asking the optimizer.

    It does not keep the optimizer's state alive.
    """

    def __init__(
        self, plan: Plan, parameter: Parameter, remainder: Variable
    ) -> None:
        self._plan, self._index = weakref.ref(plan), parameter.index
        internals.watch(remainder, "assign", self._on_remainder)
        for method in BACKEND.loading_methods:
            internals.watch(parameter.weight, method, self._on_weight)

    def convert(self, value: Any) -> Tensor:
        """For a store that writes the result itself."""
        if (plan := self._plan()) is None:
            return value
        plan.old_remainders[self._index] = value
        return _remainder(plan.parameters[self._index], value)

    def _on_remainder(self, variable: Variable, value: Any) -> None:
        if plan := self._plan():
            _settle(plan, plan.parameters[self._index], variable, value)

    def _on_weight(self, variable: Variable, value: Any) -> None:
        if (plan := self._plan()) and self._index in plan.old_remainders:
            parameter = plan.parameters[self._index]
            new = _remainder(parameter, plan.old_remainders.pop(self._index))
            BACKEND.assign(parameter.state[REMAINDER], new)


def _settle(
    plan: Plan, parameter: Parameter, variable: Variable, value: Any
) -> None:
    """The plan keeps an older value, in case that its weight comes later."""
    plan.old_remainders.pop(parameter.index, None)
    dtype = getattr(value, "dtype", None)
    if dtype is not None and keras.backend.is_float_dtype(dtype):
        BACKEND.assign(variable, _remainder(parameter, value))
        plan.old_remainders[parameter.index] = value


def _remainder(parameter: Parameter, difference: Any) -> Tensor:
    return halves.remainder_for(
        BACKEND.store().read(parameter.weight),
        ops.convert_to_tensor(difference, "float32"),
    )
