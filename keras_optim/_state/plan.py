"""The plan made at build: all parameters, and the variables of their state."""

import dataclasses
from collections.abc import Sequence
from typing import Any
from typing import NamedTuple
from typing import Protocol

import keras

from keras_optim._contracts.backend import Backend
from keras_optim._state.config import StepConfig
from keras_optim._state.parameter import Parameter
from keras_optim._state.parameter import Recipe
from keras_optim._state.placement import Placement
from keras_optim._state.statistics import Statistics
from keras_optim._types import Shape
from keras_optim._types import Variable


class Counters(NamedTuple):
    """The variables that exist before build, under their keys in a file."""

    iterations: Variable
    skipped_steps: Variable
    gradient_norm: Variable


class AddVariable(Protocol):
    def __call__(
        self, shape: Shape, initializer: Any, dtype: str, **options: Any
    ) -> Variable: ...


class Plan:
    """The parameters, and the state that is not any one weight's."""

    def __init__(
        self,
        parameters: Sequence[Parameter],
        config: StepConfig,
        counters: Counters,
    ) -> None:
        self.parameters = list(parameters)
        self.config, self.counters = config, counters
        self.recipes = {p.recipe.name: p.recipe for p in parameters}
        is_wide = any(p.dtype == "float64" for p in parameters)
        self.dtype = "float64" if is_wide else "float32"
        self.placement = Placement()
        self.statistics: Statistics
        self.starts: list[tuple[Variable, keras.Initializer]] = []

    def allocate(self, add_variable: AddVariable, backend: Backend) -> None:
        """Creates the state. Checkpoints hold these names and this order."""
        for recipe in self.recipes.values():
            if recipe.rule.shared_clock:
                self._add_clock(add_variable, recipe)
        for parameter in self.parameters:
            prefix = parameter.route.path.replace("/", "_")
            for key, shape, dtype, start in parameter.needed_state(self.config):
                layout = self.placement.layout(parameter, shape)
                name = f"{prefix}_{key.replace('.', '_')}"
                with backend.beside(parameter.weight):
                    parameter.state[key] = self._add(
                        add_variable, name, shape, dtype, start, layout
                    )
                self.placement.place(parameter, parameter.state[key])

    def split_clock(
        self, members: Sequence[Parameter], add_variable: AddVariable
    ) -> None:
        """Gives some of a recipe's weights a clock apart from the others'."""
        old = members[0].recipe
        name = f"{old.name}.split{len(self.recipes)}"
        recipe = dataclasses.replace(old, name=name, clock={}, is_split=True)
        self.recipes[name] = recipe
        self._add_clock(add_variable, recipe)
        for parameter in members:
            parameter.recipe = recipe

    def state(self) -> list[Variable]:
        """All variables that the plan has created."""
        return [variable for variable, _ in self.starts]

    def _add_clock(self, add_variable: AddVariable, recipe: Recipe) -> None:
        for key, start in recipe.rule.clock.items():
            name = f"{recipe.name.replace('.', '_')}_{key}"
            recipe.clock[key] = self._add(
                add_variable, name, (), self.dtype, start
            )

    def _add(
        self,
        add_variable: AddVariable,
        name: str,
        shape: Shape,
        dtype: str,
        start: Any,
        layout: Any = None,
    ) -> Variable:
        fill = _Fill(start) if start else keras.initializers.Zeros()
        variable = add_variable(shape, fill, dtype, layout=layout, name=name)
        self.starts.append((variable, fill))
        return variable


class _Fill(keras.initializers.Initializer):
    """A constant, or a stack of identity matrices."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __call__(self, shape: Shape, dtype: Any = None) -> Any:
        if self.value == "identity":
            return keras.ops.tile(
                keras.ops.eye(shape[-1], dtype=dtype), (*shape[:-2], 1, 1)
            )
        # On TensorFlow, `ops.full` takes its value through float32.
        return keras.ops.zeros(shape, dtype) + self.value
