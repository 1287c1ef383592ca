"""The values of an optimizer's arguments, and what a step reads of them."""

import functools
import operator
from collections.abc import Collection
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_optim import _checks as checks
from keras_optim._backends import BACKEND
from keras_optim._compat.internals import KerasOptimizer
from keras_optim._state.tracking import untracked
from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._types import Scalar
from keras_optim._types import Variable

Schedule = keras.optimizers.schedules.LearningRateSchedule
CLIPS = ("clipnorm", "clipvalue", "global_clipnorm")


class HyperValue:
    """One hyperparameter: a number in a variable, a schedule or a callable.

    Attributes:
        argument: The `Hyper` that declares it.
        given: What was last passed or assigned.
        variable: Holds a number, so that assigning one recompiles nothing.
        is_function: Whether `given` is a schedule or a callable.
        is_adopted: Whether `variable` is one that the user passed.
        is_pinned_off: Whether the step was built without this feature.
        is_reassigned: Whether the run has changed it, so that files hold it.
    """

    def __init__(self, argument: Any) -> None:
        self.argument = argument
        self.given: Any = None
        self.variable: Variable | None = None
        self.is_function = False
        self.is_adopted = False
        self.is_pinned_off = False
        self.is_reassigned = False

    @property
    def owns_variable(self) -> bool:
        """Whether a later number may go into the present variable."""
        return self.variable is not None and not self.is_adopted

    @property
    def is_off(self) -> bool:
        return is_off(self.given)

    def check_assignment(self, value: Any, is_traced: bool) -> None:
        name, is_new = self.argument.name, value is not self.given
        if self.is_function and not callable(value):
            raise not_assignable(name, value)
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
            self.write(value)
        self.given = value

    def materialize(
        self, optimizer: KerasOptimizer, dtype: str, goes_last: bool = False
    ) -> None:
        """Gives a number its variable. Keras tracks it unless it goes last."""
        name = self.argument.name
        if self.is_adopted and not goes_last:
            optimizer._own(self.variable)
        elif self.variable is None and not self.is_function:
            if goes_last:
                with keras.name_scope(optimizer.name, caller=optimizer):
                    self.variable = untracked(name, (), dtype)
            else:
                self.variable = optimizer.add_variable(
                    (), dtype=dtype, name=name
                )
            with BACKEND.eagerly():
                self.write(self.given)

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
        """The number that was last put into the variable."""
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

    def write(self, value: Any) -> None:
        assert self.variable is not None
        shape = tuple(self.variable.shape)
        BACKEND.assign(self.variable, np.full(shape, self._stored(value)))


class Settings:
    """The values of one optimizer's arguments, hidden from Keras's tracking.

    Attributes:
        options: Each `Option`'s value.
        hypers: Each `Hyper`'s value, and each rate of a named group. Their
            variables are created in this order, which stored files rely on.
        group_functions: The schedules and callables in groups' `options`.
        group_rates: The numeric learning rates there that follow `base_rate`.
        base_rate: The optimizer's rate at which `group_rates` hold as given. If
            that was no number above 0, this is None and they stay constant.
        is_built: Whether the optimizer is built, which fixes the options.
        is_traced: Whether a step is part of a compiled function.
        initial_rate: The learning rate as constructed, if it is a number.
        keeps_state_for: The hyperparameters that have been on. At 0 they still
            keep their state.
    """

    def __init__(self) -> None:
        self.options: dict[str, Any] = {}
        self.hypers: dict[str, HyperValue] = {}
        self.group_functions: dict[str, HyperValue] = {}
        self.group_rates: dict[str, float] = {}
        self.base_rate: float | None = None
        self.is_built = False
        self.is_traced = False
        self.initial_rate: float | None = None
        self.keeps_state_for: set[str] = set()

    @property
    def is_scheduled(self) -> bool:
        hypers = (*self.hypers.values(), *self.group_functions.values())
        return any(
            x.is_function and isinstance(x.given, Schedule) for x in hypers
        )

    def clip(self) -> Any:
        """The name of the clipping that is on, if any."""
        return next((k for k in CLIPS if not self.hypers[k].is_off), None)

    def current(self, name: str) -> Any:
        self.undo_zeroing()
        return self.hypers[name].current()

    def materialize(
        self, optimizer: KerasOptimizer, dtype: str, last: Mapping[str, str]
    ) -> list[Variable]:
        """Gives each number its variable, and pins unused features off.

        `last` maps each hyperparameter whose variable goes at the end of
        `optimizer.variables` to the one that takes its place in the order. The
        variables that go at the end are returned.
        """
        for name in last:
            self.hypers[name].materialize(optimizer, dtype, goes_last=True)
        for name, hyper in self.hypers.items():
            if (placed := last.get(name, name)) not in last:
                self.hypers[placed].materialize(optimizer, dtype)
            if hyper.argument.switch and name not in CLIPS:
                hyper.is_pinned_off |= hyper.is_off
        variables = (self.hypers[name].variable for name in last)
        return [variable for variable in variables if variable is not None]

    def evaluate(self, step: Variable, dtype: str) -> dict[str, Scalar]:
        """Each hyperparameter's value for the next step."""
        hypers = self.hypers | self.group_functions
        values = {k: x.evaluate(step, dtype) for k, x in hypers.items()}
        values, clip = self._unless_zeroed(values), self.clip()
        for key, rate in self.group_rates.items():
            values[key] = values["learning_rate"] / self.base_rate * rate
        return {k: x for k, x in values.items() if k == clip or k not in CLIPS}

    def undo_zeroing(self) -> None:
        """Refills the hyperparameters after a user has zeroed all variables.

        Users reset Keras's optimizers in that way, which is harmless there
        because those keep only the rate in a variable.
        """
        own = self._zeroable()
        variables = [own[name].variable for name in _sentinels(own)]
        if own and all(
            BACKEND.is_readable(v) and number_in(v) == 0 for v in variables
        ):
            for hyper in own.values():
                hyper.write(hyper.given)

    def _zeroable(self) -> dict[str, HyperValue]:
        """The hyperparameters in variables that Keras's optimizers lack."""
        return {
            name: hyper
            for name, hyper in self.hypers.items()
            if hyper.owns_variable and not hyper.is_function
            if name != "learning_rate"
        }

    def _unless_zeroed(self, values: dict[str, Scalar]) -> dict[str, Scalar]:
        """`undo_zeroing` within a step, where variables may be symbolic."""
        own = self._zeroable()
        read = [values[name] for name in own]
        if all(isinstance(x, float) for x in read):
            if any(values[name] for name in _sentinels(own)):
                return values
            return values | {k: x.given_number for k, x in own.items()}
        flags = [values[name] == 0 for name in _sentinels(own)]
        numbers = tuple(hyper.given_number for hyper in own.values())
        chosen = ops.where(
            functools.reduce(operator.and_, flags),
            BACKEND.primitives.constants(numbers, read[0]),
            ops.stack(read),
        )
        return values | dict(zip(own, ops.unstack(chosen)))


def _rounded(number: float, dtype: str) -> float:
    return float(np.asarray(number, dtype))


def _sentinels(names: Collection[str]) -> list[str]:
    """Hyperparameters that are all 0 only if every variable was zeroed."""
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


def not_assignable(name: str, value: Any) -> TypeError:
    return TypeError(
        f"`{name}` is a schedule or a callable, so it cannot be assigned. To "
        "use `ReduceLROnPlateau` or `LearningRateScheduler`, create the "
        f"optimizer with a number. Received: {name}={value!r}"
    )
