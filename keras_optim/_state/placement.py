"""Where a weight's state lives."""

from typing import Any

from keras_optim._compat import internals
from keras_optim._state.parameter import Parameter
from keras_optim._types import Shape
from keras_optim._types import Variable


class Placement:
    """Lays state out as its weight is. A subclass may shard it further."""

    def layout(self, parameter: Parameter, shape: Shape, dtype: str) -> Any:
        """Keras's layout for a variable that is about to be created."""
        return internals.layout_like(parameter.weight, shape)

    def place(self, parameter: Parameter, variable: Variable) -> None:
        """Moves a variable that has just been created."""
