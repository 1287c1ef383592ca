"""A parameter: one weight, its rule, and the variables of its state."""

import copy
import functools
from collections.abc import Iterable
from collections.abc import Mapping

import keras

from keras_optim._compression.dithering import WEIGHT_TIME
from keras_optim._compression.dithering import Noise
from keras_optim._contracts.rule import OrthogonalRule
from keras_optim._contracts.rule import Rule
from keras_optim._contracts.store import Store
from keras_optim._contracts.view import MatrixView
from keras_optim._routing.route import OVERWRITE
from keras_optim._routing.route import Route
from keras_optim._state import keys
from keras_optim._state.formats import Format
from keras_optim._state.formats import encode_weight
from keras_optim._state.recipe import Recipe
from keras_optim._tensors import HALF_TYPES
from keras_optim._tensors import compute_dtype_of
from keras_optim._tensors import dtype_of
from keras_optim._types import Shape
from keras_optim._types import State
from keras_optim._types import Tensor
from keras_optim._types import Variable


@functools.lru_cache
def _shared(formats: tuple[tuple[str, Format], ...]) -> Mapping[str, Format]:
    """One dictionary for all weights that are stored alike, to save memory."""
    return dict(formats)


def _is_orthogonalized(rule: Rule, slot: str) -> bool:
    if not isinstance(rule, OrthogonalRule):
        return False
    others = *rule.after_slots, *rule.finish_slots, *rule.float32_slots
    return slot not in others


class Parameter:
    """One weight and what the step knows about it.

    Attributes:
        formats: How each slot is stored, by the rule's name for it.
        clock: The key for each name of the weight's own clock, if it has one.
        state: Its variables by key, once they are allocated.
        rounding: The `weight_rounding` of a 16-bit weight, and else None.
        sums_dtype: The type of its accumulated gradients, if the plan has any.
        chosen: The values that `initial_state` gave its `chosen_slots`.
        first_row: If it is a `part` of a weight, where that part starts.
    """

    def __init__(
        self, index: int, weight: Variable, route: Route, recipe: Recipe
    ) -> None:
        self.index, self.weight = index, weight
        self.route, self.recipe = route, recipe
        self.rule, self.view = recipe.rule, route.view
        self.shape, self.size = self.view.shape, self.view.size
        self.dtype = dtype_of(weight)
        self.compute_dtype = compute_dtype_of(self.dtype)
        # float64's exponents reach eight times as far.
        reach = 8 if self.compute_dtype == "float64" else 1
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
                self.compute_dtype,
                self.rule.lazy,
                _is_orthogonalized(self.rule, name),
            )
            for name, slot in self.rule.slots(self.view).items()
        }
        for name, format_ in formats.items():
            if name in self.rule.float32_slots:
                formats[name] = format_.widened()
        self.formats = _shared(tuple(formats.items()))
        self.state: dict[str, Variable] = {}
        is_half = self.dtype in HALF_TYPES
        self.rounding = recipe.weight_rounding if is_half else None
        self.sums_dtype: str | None = None
        self.chosen: dict[str, float] = {}
        self.first_row = 0

    def part(self, shape: Shape, first_row: int) -> "Parameter":
        """A copy that stands for a shard or a slice of the weight."""
        part = copy.copy(self)
        part.view = MatrixView(shape)
        part.shape, part.size = shape, part.view.size
        part.first_row = self.first_row + first_row
        return part

    @property
    def has_custom_rule(self) -> bool:
        return not type(self.rule).__module__.startswith("keras_optim.")

    @property
    def has_custom_constraint(self) -> bool:
        """Whether there is a constraint that is not one of Keras's classes."""
        if self.constraint is None:
            return False
        return type(self.constraint) not in vars(keras.constraints).values()

    @property
    def goes_by_rows(self) -> bool:
        """Whether each row can be updated without the others."""
        return (
            bool(self.shape)
            and self.rule.scope in ("entry", "row")
            and self.constraint is None
            and all(f.scales != "tensor" for f in self.formats.values())
        )

    @property
    def is_dithered(self) -> bool:
        """Whether some noise or scale depends on an entry's place."""
        return (
            self.rounding == "stochastic"
            or self.sums_dtype == "bfloat16"
            or any(f.is_dithered or f.scales for f in self.formats.values())
        )

    @property
    def is_frozen(self) -> bool:
        """Whether the weight has been frozen since build."""
        return self.was_trainable and not self.weight.trainable

    @functools.cached_property
    def is_encoded(self) -> bool:
        """Whether some slot is not stored plainly, in the compute dtype."""
        formats = self.formats.values()
        return any(f.dtype != self.compute_dtype or f.scales for f in formats)

    @functools.cached_property
    def starts_from_weight(self) -> bool:
        return any(f.slot.initial == "weight" for f in self.formats.values())

    @property
    def chosen_slots(self) -> dict[str, Variable | None]:
        """By name, the variables of the slots whose `initial` is `"build"`."""
        return {
            name: self.state.get(format_.key)
            for name, format_ in self.formats.items()
            if format_.slot.initial == "build"
        }

    @property
    def offset_slots(self) -> list[Format]:
        """Those of the rule's `offset_slots` that this weight has."""
        names = self.rule.offset_slots
        return [f for name, f in self.formats.items() if name in names]

    def encode_weight(
        self,
        exact: Tensor,
        step: Tensor | None = None,
        rows: Tensor | None = None,
    ) -> State:
        """The stored tensors. Without a `step`, it rounds to the nearest."""
        noise = None
        if self.rounding == "stochastic" and step is not None:
            noise = Noise.like(
                exact, step, 0, rows, self.first_row, WEIGHT_TIME
            )
        return encode_weight(exact, self.dtype, self.rounding, noise)

    def variable(self, key: str) -> Variable:
        return self.weight if key == keys.WEIGHT else self.state[key]

    def read(self, store: Store, wanted: Iterable[str]) -> State:
        return {key: store.read(self.variable(key)) for key in wanted}

    def write(self, store: Store, stored: State) -> None:
        for key, value in stored.items():
            store.write(self.variable(key), value)
