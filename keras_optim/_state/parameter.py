"""A parameter: one weight, its rule, and the variables of its state."""

import dataclasses
import functools
from collections.abc import Callable
from collections.abc import Iterable
from collections.abc import Iterator
from collections.abc import Mapping
from typing import Any

from keras_optim._contracts.lookups import TableMark
from keras_optim._contracts.rule import Options
from keras_optim._contracts.rule import Rule
from keras_optim._contracts.store import Store
from keras_optim._routing.route import OVERWRITE
from keras_optim._routing.route import Route
from keras_optim._state import keys
from keras_optim._state.config import StepConfig
from keras_optim._state.formats import Format
from keras_optim._tensors import HALF_TYPES
from keras_optim._tensors import dtype_of
from keras_optim._tensors import working_dtype
from keras_optim._types import Scalar
from keras_optim._types import Shape
from keras_optim._types import State
from keras_optim._types import Variable


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """A rule with the options that some of the weights give it.

    Attributes:
        name: `Route.recipe` of those weights.
        rule: The rule.
        options: What it was constructed from.
        state_dtype: How its slots are stored.
        hypers: Picks its hyperparameters from all of the optimizer's.
        clock: The variables of its shared clock, once they are allocated.
        is_split: Whether it was split from another for weights that a file
            left at another time. Its name is then its own.
    """

    name: str
    rule: Rule
    options: Options
    state_dtype: str | None
    hypers: Callable[[Mapping[str, Scalar]], dict[str, Scalar]]
    clock: dict[str, Variable] = dataclasses.field(default_factory=dict)
    is_split: bool = False


@functools.lru_cache
def _shared(formats: tuple[tuple[str, Format], ...]) -> Mapping[str, Format]:
    """Weights that are stored alike keep one copy between them."""
    return dict(formats)


class Parameter:
    """One weight and what the step knows about it.

    Attributes:
        formats: How each slot is stored, by the rule's name for it.
        clock: The key for each name of the weight's own clock, if it has one.
        state: Its variables by key, once they are allocated.
    """

    def __init__(
        self, index: int, weight: Variable, route: Route, recipe: Recipe
    ) -> None:
        self.index, self.weight = index, weight
        self.route, self.recipe = route, recipe
        self.rule, self.view = recipe.rule, route.view
        self.shape, self.size = self.view.shape, self.view.size
        self.dtype = dtype_of(weight)
        self.working = working_dtype(self.dtype)
        # float64's exponents reach eight times as far.
        reach = 8 if self.working == "float64" else 1
        self.largest_gradient = min(self.rule.largest_gradient, 1e38) ** reach
        self.constraint = weight.constraint
        self.was_trainable = weight.trainable
        self.is_overwritten = route.rule == OVERWRITE
        own_clock = {} if self.rule.shared_clock else self.rule.clock
        self.clock = {name: keys.of_name(name, "clock") for name in own_clock}
        formats = {
            name: Format.choose(
                keys.of_name(name, "slot", taken=own_clock),
                slot,
                self.shape,
                recipe.state_dtype,
                self.working,
                self.rule.lazy,
            )
            for name, slot in self.rule.slots(self.view).items()
        }
        self.formats = _shared(tuple(formats.items()))
        self.state: dict[str, Variable] = {}

    @property
    def is_frozen(self) -> bool:
        """Whether the weight has been frozen since build."""
        return self.was_trainable and not self.weight.trainable

    @property
    def rows_stand_for_dense(self) -> bool:
        mark = TableMark.of(self.weight)
        return mark is not None and mark.stands_for_dense

    @functools.cached_property
    def is_encoded(self) -> bool:
        """Whether some slot is not stored in the working type."""
        return any(f.dtype != self.working for f in self.formats.values())

    @functools.cached_property
    def starts_from_weight(self) -> bool:
        return any(f.slot.initial == "weight" for f in self.formats.values())

    def variable(self, key: str) -> Variable:
        return self.weight if key == keys.WEIGHT else self.state[key]

    def read(self, store: Store, wanted: Iterable[str]) -> State:
        return {key: store.read(self.variable(key)) for key in wanted}

    def write(self, store: Store, stored: State) -> None:
        for key, value in stored.items():
            store.write(self.variable(key), value)

    def needed_state(
        self, config: StepConfig
    ) -> Iterator[tuple[str, Shape, str, Any]]:
        """Each variable's key, shape, type and start, in stored order."""
        shape, working = self.shape, self.working
        for format_ in self.formats.values():
            yield from format_.variables(shape)
        for name, key in self.clock.items():
            yield key, (), working, self.rule.clock[name]
        if self.starts_from_weight:
            yield keys.HAS_STARTED, (), "int", 0
        if self.dtype in HALF_TYPES:
            yield keys.REMAINDER, shape, "float32", 0
        if config.accumulates:
            yield keys.ACCUMULATOR, shape, working, 0
            if self.rule.lazy:
                yield keys.TOUCHED, shape[:1], "uint8", 0
        if config.use_ema:
            yield keys.AVERAGE, shape, working, 0
            yield keys.HAS_AVERAGE, (), "int", 0
