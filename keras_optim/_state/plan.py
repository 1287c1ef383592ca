"""The plan made at build: all parameters, and the variables of their state."""

import dataclasses
import functools
from collections.abc import Callable
from collections.abc import Iterator
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any
from typing import Literal
from typing import NamedTuple
from typing import Protocol

import keras

from keras_optim._state import keys
from keras_optim._state.formats import sums_dtype
from keras_optim._state.parameter import Parameter
from keras_optim._state.placement import Placement
from keras_optim._state.recipe import Recipe
from keras_optim._state.statistics import Statistics
from keras_optim._state.tracking import Tracking
from keras_optim._state.tracking import untracked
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


@dataclasses.dataclass(eq=False)
class Plan:
    """The parameters, the state that is not any one weight's, and the options.

    The options are the optimizer's arguments of the same names. `clip` names
    the kind of clipping in use, and is the only one that may change.
    """

    parameters: list[Parameter]
    counters: Counters
    clip: Literal["clipnorm", "clipvalue", "global_clipnorm", None]
    weight_decay_mode: str
    skip_nonfinite: bool
    loss_scale_factor: float | None
    gradient_accumulation_steps: int | None
    use_ema: bool
    ema_update_frequency: int
    ema_overwrite_frequency: int | None
    ema_start_step: int
    shard_state: bool

    def __post_init__(self) -> None:
        self.recipes = {p.recipe.name: p.recipe for p in self.parameters}
        is_wide = any(p.dtype == "float64" for p in self.parameters)
        self.dtype = "float64" if is_wide else "float32"
        self.placement = Placement()
        self.statistics: Statistics
        # The steps whose tensors a CUDA graph of the user's still points to.
        self.retained: set[object] = set()
        self.starts: list[tuple[Variable, keras.Initializer]] = []
        self.tracking: Tracking
        for p in self.parameters if self.accumulates else ():
            p.sums_dtype = p.sums_dtype or sums_dtype(
                p.shape, p.recipe.state_dtype, p.compute_dtype
            )

    @property
    def accumulates(self) -> bool:
        return self.gradient_accumulation_steps is not None

    @functools.cached_property
    def watched(self) -> list[Parameter]:
        """The weights whose state has to follow when a user replaces them."""
        return [
            p
            for p in self.parameters
            if p.size and not p.is_overwritten
            if self.use_ema
            or p.starts_from_weight
            or p.chosen_slots
            or p.offset_slots
        ]

    @property
    def clips_by_norm(self) -> bool:
        return self.clip in ("clipnorm", "global_clipnorm")

    @property
    def couples_decay(self) -> bool:
        """Whether the decay goes into the gradient."""
        return self.weight_decay_mode in ("decay_then_clip", "clip_then_decay")

    def needed_state(
        self, parameter: Parameter
    ) -> Iterator[tuple[str, Shape, str, Any]]:
        """Each variable's key, shape, type and start, in stored order."""
        shape, dtype = parameter.shape, parameter.compute_dtype
        for format_ in parameter.formats.values():
            yield from format_.variables(shape)
        for name, key in parameter.clock.items():
            yield key, (), dtype, parameter.rule.clock[name]
        if parameter.starts_from_weight:
            yield keys.HAS_STARTED, (), "int", 0
        if parameter.rounding == "remainder":
            yield keys.REMAINDER, shape, "int16", 0
        elif parameter.rounding:
            yield keys.NO_REMAINDER, (), "int16", 0
        if parameter.sums_dtype:
            yield keys.ACCUMULATOR, shape, parameter.sums_dtype, 0
            if parameter.rule.lazy:
                yield keys.TOUCHED, shape[:1], "uint8", 0
        if self.use_ema:
            yield keys.AVERAGE, shape, dtype, 0
            yield keys.HAS_AVERAGE, (), "int", 0

    def allocate(
        self,
        add_variable: AddVariable,
        creating: Callable[[Parameter, str], AbstractContextManager[Any]],
    ) -> None:
        """Creates the state. Checkpoints hold these names and this order.

        `creating` gives the scope in which to create a weight's variable that
        has the given key.
        """
        for recipe in self.recipes.values():
            if recipe.rule.shared_clock:
                self._add_clock(add_variable, recipe)
        for parameter in self.parameters:
            prefix = parameter.route.path.replace("/", "_")
            for key, shape, dtype, start in self.needed_state(parameter):
                layout = self.placement.layout(parameter, shape, dtype)
                name = f"{prefix}_{key.replace('.', '_')}"
                with creating(parameter, key):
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

    def optional_clocks(self) -> list[Variable]:
        """The variables of each rule's `optional_clock`. Keras tracks none."""
        return [
            variable
            for recipe in self.recipes.values()
            for key, variable in recipe.clock.items()
            if key in recipe.rule.optional_clock
        ]

    def _add_clock(self, add_variable: AddVariable, recipe: Recipe) -> None:
        for key, start in recipe.rule.clock.items():
            name = f"{recipe.name.replace('.', '_')}_{key}"
            if key in recipe.rule.optional_clock:
                variable = untracked(name, (), self.dtype)
                self.starts.append((variable, keras.initializers.Zeros()))
            else:
                variable = self._add(add_variable, name, (), self.dtype, start)
            recipe.clock[key] = variable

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
        # On TensorFlow, `ops.full` would round a float64 value to float32.
        return keras.ops.zeros(shape, dtype) + self.value
