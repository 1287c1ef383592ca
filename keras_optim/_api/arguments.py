"""An optimizer's arguments: checked, assignable and serialisable.

A class declares each argument as an `Option` or a `Hyper`. Options shape the
step and are fixed at build. Hyperparameters are read afresh at every step,
numbers from a variable, so that assigning one recompiles nothing.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_optim import _checks as checks
from keras_optim import _keras_internals as internals
from keras_optim._backends import BACKEND
from keras_optim._tensors import cast
from keras_optim._types import Scalar
from keras_optim._types import Variable

Schedule = keras.optimizers.schedules.LearningRateSchedule


class Argument:
    """What `Option` and `Hyper` share."""

    def __init__(
        self, check: checks.Check | None = None, default: Any = None
    ) -> None:
        self.check = check or (lambda name, value: value)
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(
        self, optimizer: "Host | None", owner: type | None = None
    ) -> Any:
        if optimizer is None:
            return self
        if self.name not in optimizer._settings.values:
            raise AttributeError(self.name)
        return self.read(optimizer)

    def __set__(self, optimizer: "Host", value: Any) -> None:
        raise NotImplementedError

    def convert(self, value: Any) -> Any:
        """Checks `value` and returns it in the form that is stored."""
        return self.check(self.name, value)

    def read(self, optimizer: "Host") -> Any:
        return optimizer._settings.values[self.name]

    def serialize(self, optimizer: "Host") -> Any:
        return _as_lists(self.read(optimizer))

    def deserialize(self, saved: Any, custom_objects: Any) -> Any:
        return saved


class Option(Argument):
    """An argument that cannot change once the optimizer is built.

    Args:
        check: Takes the name and a value, and returns the value or raises.
        default: The value if the constructor does not pass one.

    Example:

    >>> class Mine(rules.Optimizer):
    ...     nesterov = rules.Option(rules.checks.flag)
    """

    def __set__(self, optimizer: "Host", value: Any) -> None:
        value = self.convert(value)
        if optimizer._settings.sealed and value != self.read(optimizer):
            raise _too_late(self.name, "it shapes the step", value)
        optimizer._settings.values[self.name] = value


class Hyper(Argument):
    """An argument that takes a number, a tensor, a schedule or a callable.

    Args:
        check: The range of allowed numbers.
        default: The value if the constructor does not pass one.
        named: Values that are not numbers, and the number each is stored as.
        switch: Whether `None` and 0 leave a feature out of the step.

    Example:

    >>> class Mine(rules.Optimizer):
    ...     momentum = rules.Hyper(rules.checks.BELOW_ONE)
    """

    def __init__(
        self,
        check: checks.Check = checks.FINITE,
        default: Any = None,
        *,
        named: Mapping[Any, float] | None = None,
        switch: bool = False,
    ) -> None:
        super().__init__(check, default)
        self.named = {None: 0.0} if switch else dict(named or {})
        self.switch = switch

    def __set__(self, optimizer: "Host", value: Any) -> None:
        settings = optimizer._settings
        value = self.convert(value)
        source = settings.values.get(self.name)
        if source is None or not (settings.sealed or source.variable_fits):
            source = settings.values[self.name] = Source(self)
        if settings.sealed:
            source.check_assignment(value, settings.in_use)
        source.assign(value)

    def convert(self, value: Any) -> Any:
        if isinstance(value, str | None) and value in self.named:
            return value
        is_tensor = isinstance(value, keras.Variable | np.ndarray)
        if is_tensor or keras.ops.is_tensor(value):
            if any(size != 1 for size in value.shape):
                raise checks.invalid(self.name, "a scalar", value)
            number = self.check(self.name, _number_in(value))
            if isinstance(value, keras.Variable):
                return value
            if BACKEND.is_mutable(value):
                return keras.Variable(value, trainable=False, name=self.name)
            return number
        if isinstance(value, Schedule):
            return value
        if callable(value):
            if not _takes_no_argument(value):
                raise checks.invalid(
                    self.name,
                    "a callable without arguments, or a `LearningRateSchedule`",
                    value,
                )
            return value
        return self.check(self.name, value)

    def read(self, optimizer: "Host") -> Any:
        return optimizer._settings.values[self.name].current()

    def serialize(self, optimizer: "Host") -> Any:
        value = optimizer._settings.values[self.name].current()
        if isinstance(value, Schedule):
            return keras.optimizers.schedules.serialize(value)
        if callable(value):
            return keras.saving.serialize_keras_object(value)
        return value

    def deserialize(self, saved: Any, custom_objects: Any) -> Any:
        if isinstance(saved, dict):
            return keras.saving.deserialize_keras_object(saved, custom_objects)
        return saved


class LearningRate(Hyper):
    """As in Keras, this one is a variable from the start and reads as one."""

    def __set__(self, optimizer: "Host", value: Any) -> None:
        source = optimizer._settings.values.get(self.name)
        if source and isinstance(source.given, Schedule):
            if not callable(value):
                raise _schedule_in_the_way(self.name, value)
        super().__set__(optimizer, value)
        source = optimizer._settings.values[self.name]
        wide = keras.config.floatx() == "float64"
        source.materialize(optimizer, "float64" if wide else "float32")
        optimizer._publish_rate(
            source.given if source.is_function else source.variable
        )

    def read(self, optimizer: "Host") -> Any:
        source = optimizer._settings.values[self.name]
        if source.is_function:
            return source.call(optimizer._call_counter())
        return source.variable


class Source:
    """Where the step finds one hyperparameter."""

    def __init__(self, argument: Hyper) -> None:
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

    def check_assignment(self, value: Any, in_use: bool) -> None:
        name = self.argument.name
        if self.is_function and value is not self.given:
            raise _schedule_in_the_way(name, value)
        if self.is_pinned_off and not is_off(value):
            raise _too_late(name, "it was off and needs new state", value)
        if self.argument.switch and is_off(value) and not self.is_off:
            raise _too_late(name, "it cannot be turned off", value)
        if callable(value) and value is not self.given and in_use:
            raise ValueError(
                f"`{name}` can only be assigned a number once a step has run: "
                "a compiled step would go on reading the old one. Create a "
                f"new optimizer. Received: {name}={value!r}"
            )

    def assign(self, value: Any) -> None:
        if isinstance(value, keras.Variable):
            if self.variable is None:
                self.variable, self.is_adopted = value, True
                self.given = value
                return
            value = _number_in(value)
        self.is_function = callable(value)
        if self.variable is not None and not self.is_function:
            self.is_reassigned = True
            self._write(value)
        self.given = value

    def materialize(self, optimizer: "Host", dtype: str) -> None:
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
        number = _number_in(self.variable)
        if not isinstance(self.given, keras.Variable):
            expected = self._stored(self.given)
            if number in (expected, float(np.float32(expected))):
                return self.given
        return number

    def restore_variable(self) -> None:
        """Puts what was given back into the variable."""
        if self.variable_fits and not self.is_function:
            self._write(self.given)

    def call(self, step: Variable) -> Any:
        if isinstance(self.given, Schedule):
            return BACKEND.scheduled(self.given, step)
        return self.given()

    def evaluate(self, step: Variable, dtype: str) -> Scalar:
        value = self.call(step) if self.is_function else self.variable
        return cast(BACKEND.scalar(value, dtype), dtype)

    def constant(self, dtype: str) -> float:
        """The number that a variable of `dtype` would hold."""
        return float(np.asarray(self._stored(self.current()), dtype))

    def _stored(self, value: Any) -> float:
        return self.argument.named.get(value, value)

    def _write(self, value: Any) -> None:
        assert self.variable is not None
        shape = tuple(self.variable.shape)
        BACKEND.assign(self.variable, np.full(shape, self._stored(value)))


class Settings:
    """The values of one optimizer's arguments, hidden from Keras's tracking."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.sealed = False  # The optimizer is built.
        self.in_use = False  # A step has run or has been traced.
        # Hyperparameters that have been on. At 0 they still keep their state.
        self.keeps_state_for: set[str] = set()

    def sources(self) -> dict[str, Source]:
        return {k: v for k, v in self.values.items() if isinstance(v, Source)}

    def assigned(self) -> dict[str, Any]:
        """What a weight file holds of the arguments.

        As in Keras, a file brings its learning rate, and other arguments are
        the constructor's. Only what the run itself changed wins.
        """
        return {
            name: source.current()
            for name, source in self.sources().items()
            if not source.is_function
            if source.is_reassigned
            or source.is_adopted
            or name == "learning_rate"
        }


class Host(internals.KerasOptimizer):
    """An optimizer, as far as its arguments know it."""

    _settings: Settings

    def _take_over(self, assigned: Mapping[str, Any]) -> None:
        """Sets the arguments that a file has `assigned`, where they fit."""
        for name, source in self._settings.sources().items():
            value = assigned.get(name, source.given)
            keeps_shape = source.is_off == is_off(value) or not (
                source.is_pinned_off or source.argument.switch
            )
            if name in assigned and keeps_shape and not source.is_function:
                if is_off(value) and not source.is_off and not self.built:
                    self._settings.keeps_state_for.add(name)
                setattr(self, name, value)
                self._settings.values[name].is_reassigned = True
            else:
                # `LossScaleOptimizer` has just loaded it by position.
                source.restore_variable()


def declared(cls: type) -> dict[str, Argument]:
    """The arguments that `cls` and its parents declare."""
    return {
        name: member
        for parent in reversed(cls.__mro__)
        for name, member in vars(parent).items()
        if isinstance(member, Argument)
    }


def passed(local_variables: dict[str, Any]) -> dict[str, Any]:
    """The arguments of the `__init__` whose `locals()` these are.

    Example:

    >>> class Mine(rules.Optimizer):
    ...     def __init__(self, learning_rate=0.1, **kwargs):
    ...         super().__init__(**rules.passed(locals()))
    """
    arguments = dict(local_variables)
    del arguments["self"], arguments["__class__"]
    extra = arguments.pop("kwargs", {})
    return arguments | extra


def _as_lists(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_as_lists(x) for x in value]
    return value


def is_off(value: Any) -> bool:
    return value is None or (checks.is_number(value) and value == 0)


def _number_in(tensor: Any) -> float:
    if not isinstance(tensor, np.ndarray):
        tensor = keras.ops.convert_to_numpy(tensor)
    return float(tensor.item())


def _takes_no_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    except ValueError:  # Some built-ins have no signature.
        pass
    return True


def _too_late(name: str, why: str, value: Any) -> ValueError:
    return ValueError(
        f"`{name}` cannot take this value once the optimizer is built: {why}. "
        f"Pass it to the constructor. Received: {name}={value!r}"
    )


class ScheduleError(TypeError, ValueError):
    """A `TypeError` as in Keras; a `ValueError` as other refused values."""


def _schedule_in_the_way(name: str, value: Any) -> ScheduleError:
    return ScheduleError(
        f"`{name}` is a schedule or a callable, so it cannot be assigned. To "
        "use `ReduceLROnPlateau` or `LearningRateScheduler`, create the "
        f"optimizer with a number. Received: {name}={value!r}"
    )
