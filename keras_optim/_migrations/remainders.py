"""Opens the float32 remainders of formats 1 and 2, from any kind of store."""

from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from keras_optim._backends import BACKEND
from keras_optim._compression import halves
from keras_optim._state.keys import REMAINDER
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._types import Tensor


class OldRemainders:
    """Keeps them until training starts.

    They are differences, and today's count in units of their weight's spacing.
    So converting one takes its weight, which a store may well load later.
    """

    def __init__(self) -> None:
        self._differences: dict[Parameter, Any] = {}

    def take(self, parameter: Parameter, difference: Any) -> Tensor:
        """Keeps one, and returns its remainder beside the present weight."""
        self._differences[parameter] = difference
        return _remainder(parameter, difference)

    def take_among(self, plan: Plan, values: Mapping[int, Any]) -> None:
        """Converts those among `values`, which go by their variables' ids."""
        self.forget()
        for parameter in plan.parameters:
            value = values.get(id(parameter.state.get(REMAINDER)))
            dtype = getattr(value, "dtype", None)
            if dtype is not None and keras.backend.is_float_dtype(dtype):
                self._differences[parameter] = value
        self.convert()

    def convert(self) -> None:
        """Converts all again, as their weights may have been loaded since."""
        for parameter, difference in self._differences.items():
            if BACKEND.is_readable(parameter.weight):
                new = _remainder(parameter, difference)
                BACKEND.assign(parameter.state[REMAINDER], new)

    def forget(self) -> None:
        self._differences.clear()


def _remainder(parameter: Parameter, difference: Any) -> Tensor:
    return halves.remainder_for(
        BACKEND.store().read(parameter.weight),
        ops.convert_to_tensor(difference, "float32"),
    )
