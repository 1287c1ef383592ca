"""The plan made at build: each weight's rule, and its state's variables."""

import dataclasses
from collections.abc import Iterator
from collections.abc import Sequence
from typing import Any

import keras

from keras_optim import _keras_internals as internals
from keras_optim._compression import codes
from keras_optim._contracts import rule as rules
from keras_optim._routing.route import OVERWRITE
from keras_optim._routing.route import Route
from keras_optim._state import formats as storage
from keras_optim._tensors import HALF_TYPES
from keras_optim._tensors import dtype_of
from keras_optim._tensors import working_dtype
from keras_optim._types import Shape
from keras_optim._types import Variable

# State that the shared step keeps for a weight, beside the rule's slots.
REMAINDER = "remainder"
ACCUMULATOR = "accumulated_gradient"
TOUCHED = "accumulated_rows"
AVERAGE = "average"
HAS_AVERAGE = "has_average"


@dataclasses.dataclass(eq=False)
class Parameter:
    """One weight and what the step knows about it."""

    index: int
    weight: Variable
    route: Route
    rule: rules.Rule
    dtype: str
    was_trainable: bool
    formats: dict[str, storage.Format] = dataclasses.field(default_factory=dict)
    state: dict[str, Variable] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.shape = self.route.layout.shape
        self.working = working_dtype(self.dtype)
        self.constraint = self.weight.constraint
        self.is_overwritten = self.route.rule == OVERWRITE

    def check_constraint(self) -> None:
        """Lets a faulty constraint fail now, and not halfway through a step."""
        if self.constraint is not None:
            result = self.constraint(keras.ops.cast(self.weight, self.working))
            if tuple(result.shape) != self.shape:
                raise ValueError(
                    f"The constraint of '{self.route.path}' must keep its "
                    f"shape, {self.shape}. Received: {tuple(result.shape)}"
                )

    @property
    def is_frozen(self) -> bool:
        """Whether the weight has been frozen since build."""
        return self.was_trainable and not self.weight.trainable


class Plan:
    """The entries, and the state that is not any one weight's."""

    def __init__(
        self, optimizer: Any, weights: Sequence[Variable], routes: list[Route]
    ) -> None:
        names = list(dict.fromkeys(route.rule for route in routes))
        self.options = {
            name: rules.Options(optimizer, name)
            for name in names
            if name != OVERWRITE
        }
        self.rules: dict[str, rules.Rule] = {
            name: rules.OPTIMIZERS[name]._rule_class(options)
            for name, options in self.options.items()
        }
        self.entries = [
            Parameter(
                i,
                weight,
                route,
                self.rules.get(route.rule) or _Overwrite(),
                dtype_of(weight),
                weight.trainable,
            )
            for i, (weight, route) in enumerate(zip(weights, routes))
        ]
        is_wide = any(e.dtype == "float64" for e in self.entries)
        self.dtype = "float64" if is_wide else "float32"
        self.clocks: dict[str, dict[str, Variable]] = {}
        self.starts: list[tuple[Variable, keras.Initializer]] = []

    def allocate(self, optimizer: Any) -> None:
        """Creates the state, among the variables of `optimizer`."""

        def add(
            name: str, shape: Shape, dtype: str, start: Any, layout: Any = None
        ) -> Variable:
            fill = _Fill(start) if start else keras.initializers.Zeros()
            variable = optimizer.add_variable(
                shape, fill, dtype, layout=layout, name=name
            )
            self.starts.append((variable, fill))
            return variable

        for name, rule in self.rules.items():
            self.clocks[name] = {
                key: add(f"{name}_{key}", (), self.dtype, start)
                for key, start in rule.clock.items()
                if rule.shared_clock
            }
        for entry in self.entries:
            prefix = entry.route.path.replace("/", "_")
            for key, shape, dtype, start in _state_of(entry, optimizer):
                entry.state[key] = add(
                    f"{prefix}_{key.replace('.', '_')}",
                    shape,
                    dtype,
                    start,
                    internals.layout_like(entry.weight, shape),
                )

    def state(self) -> list[Variable]:
        """All variables that the plan has created."""
        return [variable for variable, _ in self.starts]


class _Overwrite(rules.Rule):
    family = OVERWRITE

    def __init__(self) -> None:
        pass

    def slots(self, layout: Any) -> dict[str, rules.Slot]:
        return {}


def _state_of(
    entry: Parameter, optimizer: Any
) -> Iterator[tuple[str, Shape, str, Any]]:
    """Yields the key, shape, type and start of each variable of `entry`."""
    rule, shape, working = entry.rule, entry.shape, entry.working
    for key, slot in rule.slots(entry.route.layout).items():
        format_ = entry.formats[key] = storage.Format.choose(
            slot, shape, optimizer.state_dtype, working, rule.lazy
        )
        start: Any = slot.initial
        if format_.scales:
            # The code of 1, times a scale, holds any constant exactly.
            scale = start**0.5 if format_.root else start
            yield key, shape, "uint8", codes.ONE if start else 0
            scales = format_.scale_shape(shape)
            yield key + storage.SCALE, scales, "float32", scale or 1.0
        else:
            own = shape if slot.shape is None else slot.shape
            yield key, own, format_.dtype, start
    if not rule.shared_clock:
        for key, start in rule.clock.items():
            yield key, (), working, start
    if entry.dtype in HALF_TYPES:
        yield REMAINDER, shape, "float32", 0
    if optimizer.gradient_accumulation_steps:
        yield ACCUMULATOR, shape, working, 0
        if rule.lazy:
            yield TOUCHED, shape[:1], "uint8", 0
    if optimizer.use_ema:
        yield AVERAGE, shape, working, 0
        yield HAS_AVERAGE, (), "int32", 0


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
