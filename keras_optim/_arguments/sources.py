"""Where the values of an optimizer's arguments are kept."""

import functools
import operator
from collections.abc import Collection
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_optim import _checks as checks
from keras_optim._backends import BACKEND
from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._types import Scalar
from keras_optim._types import Variable

Schedule = keras.optimizers.schedules.LearningRateSchedule
CLIPS = ("clipnorm", "clipvalue", "global_clipnorm")


class Source:
    """Where the step finds one hyperparameter."""

    def __init__(self, argument: Any) -> None:
        self.argument = argument
        self.given: Any = None
        self.variable: Variable | None = None
        self.is_function = False
        self.is_adopted = False  # The variable is the user's.
        self.is_pinned_off = False  # The step was built without the feature.
        self.is_reassigned = False

    @property
    def variable_fits(self) -> bool:
        """Whether a later number may go into the present variable."""
        return self.variable is not None and not self.is_adopted

    @property
    def is_off(self) -> bool:
        return is_off(self.given)

    def check_assignment(self, value: Any, is_traced: bool) -> None:
        name, is_new = self.argument.name, value is not self.given
        if self.is_function and not callable(value):
            raise schedule_in_the_way(name, value)
        if self.is_pinned_off and not is_off(value):
            raise too_late(name, "it was off and needs new state", value)
        flips = self.argument.switch and is_off(value) != self.is_off
        if flips and name not in CLIPS:
            raise too_late(name, "it cannot be turned off", value)
        if is_traced and (flips or (callable(value) and is_new)):
            raise ValueError(
                f"`{name}` cannot take this value once a step has been "
                "compiled: that step would go on without it. Only numbers can "
                "replace numbers then. Create a new optimizer, or assign it "
                f"before the first step. Received: {name}={value!r}"
            )

    def assign(self, value: Any) -> None:
        if isinstance(value, keras.Variable):
            if self.variable is None:
                self.variable, self.is_adopted = value, True
                self.given, self.is_function = value, False
                return
            value = number_in(value)
        self.is_function = callable(value)
        if self.variable is not None and not self.is_function:
            self.is_reassigned = True
            self._write(value)
        self.given = value

    def materialize(self, optimizer: Any, dtype: str) -> None:
        """Gives a number its variable, among the optimizer's variables."""
        if self.is_adopted:
            optimizer._own(self.variable)
        elif self.variable is None and not self.is_function:
            self.variable = optimizer.add_variable(
                (), dtype=dtype, name=self.argument.name
            )
            with BACKEND.eagerly():
                self._write(self.given)

    def current(self) -> Any:
        """What was given, unless the variable has been changed since."""
        if self.is_function or self.variable is None:
            return self.given
        if not BACKEND.is_readable(self.variable):
            return self.given
        number = number_in(self.variable)
        if not isinstance(self.given, keras.Variable):
            expected = self._stored(self.given)
            if number in (expected, float(np.float32(expected))):
                return self.given
        return number

    @property
    def given_number(self) -> float:
        """What was put into the variable."""
        assert self.variable is not None
        return _rounded(self._stored(self.given), dtype_of(self.variable))

    def call(self, step: Variable) -> Any:
        if isinstance(self.given, Schedule):
            return BACKEND.scheduled(self.given, step)
        return self.given()

    def evaluate(self, step: Variable, dtype: str) -> Scalar:
        value = self.call(step) if self.is_function else self.variable
        return cast(BACKEND.scalar(value, dtype), dtype)

    def constant(self, dtype: str) -> float:
        """The number that a variable of `dtype` would hold."""
        return _rounded(self._stored(self.current()), dtype)

    def _stored(self, value: Any) -> float:
        return min(self.argument.named.get(value, value), 1e38)

    def _write(self, value: Any) -> None:
        assert self.variable is not None
        shape = tuple(self.variable.shape)
        BACKEND.assign(self.variable, np.full(shape, self._stored(value)))


class Settings:
    """The values of one optimizer's arguments, hidden from Keras's tracking."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.sealed = False  # The optimizer is built.
        self.is_traced = False  # A step is part of a compiled function.
        self.first_rate: float | None = None  # As constructed, if a number.
        # Hyperparameters that have been on. At 0 they still keep their state.
        self.keeps_state_for: set[str] = set()

    def sources(self) -> dict[str, Source]:
        return {k: v for k, v in self.values.items() if isinstance(v, Source)}

    def clip(self) -> Any:
        """The name of the clipping that is on, if any."""
        return next((k for k in CLIPS if not self.values[k].is_off), None)

    def current(self, name: str) -> Any:
        self.undo_zeroing()
        return self.values[name].current()

    def assigned(self) -> dict[str, Any]:
        """What a weight file holds of the arguments.

        As in Keras, a file brings its learning rate, and other arguments are
        the constructor's. Only what the run itself changed wins.
        """
        return {
            name: self.current(name)
            for name, source in self.sources().items()
            if not source.is_function
            if source.is_reassigned
            or source.is_adopted
            or name == "learning_rate"
        }

    def in_variables(self) -> dict[str, Source]:
        """Those in variables of ours where Keras's optimizers have none."""
        return {
            name: source
            for name, source in self.sources().items()
            if source.variable_fits and not source.is_function
            if name != "learning_rate"
        }

    def undo_zeroing(self) -> None:
        """Refills those variables after a reset by zeroing all variables."""
        own = self.in_variables()
        variables = [own[name].variable for name in witnesses(own)]
        if own and all(
            BACKEND.is_readable(v) and number_in(v) == 0 for v in variables
        ):
            for source in own.values():
                source._write(source.given)

    def unless_zeroed(self, values: dict[str, Scalar]) -> dict[str, Scalar]:
        """`values`, with what was given in place of a reset's zeros."""
        own = self.in_variables()
        read = [values[name] for name in own]
        if all(isinstance(x, float) for x in read):
            if any(values[name] for name in witnesses(own)):
                return values
            return values | {k: x.given_number for k, x in own.items()}
        flags = [values[name] == 0 for name in witnesses(own)]
        numbers = tuple(source.given_number for source in own.values())
        chosen = ops.where(
            functools.reduce(operator.and_, flags),
            BACKEND.constants(numbers, read[0]),
            ops.stack(read),
        )
        return values | dict(zip(own, ops.unstack(chosen)))


def _rounded(number: float, dtype: str) -> float:
    return float(np.asarray(number, dtype))


def witnesses(names: Collection[str]) -> list[str]:
    """Hyperparameters that no run has at 0 together."""
    never_zero = [x for x in ("gradient_scale", "ema_momentum") if x in names]
    return never_zero or list(names)


def is_off(value: Any) -> bool:
    return value is None or (checks.is_number(value) and value == 0)


def number_in(tensor: Any) -> float:
    if not isinstance(tensor, np.ndarray):
        tensor = keras.ops.convert_to_numpy(tensor)
    return float(tensor.item())


def too_late(name: str, why: str, value: Any) -> ValueError:
    return ValueError(
        f"`{name}` cannot take this value once the optimizer is built: {why}. "
        f"Pass it to the constructor. Received: {name}={value!r}"
    )


class ScheduleError(TypeError, ValueError):
    """A `TypeError` as in Keras; a `ValueError` as other refused values."""


def schedule_in_the_way(name: str, value: Any) -> ScheduleError:
    return ScheduleError(
        f"`{name}` is a schedule or a callable, so it cannot be assigned. To "
        "use `ReduceLROnPlateau` or `LearningRateScheduler`, create the "
        f"optimizer with a number. Received: {name}={value!r}"
    )
