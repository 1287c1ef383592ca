"""An optimizer's arguments: checked, assignable and serialisable.

A class declares each argument as an `Option` or a `Hyper`. Options shape the
step and are fixed at build. Hyperparameters are read afresh at every step,
numbers from a variable, so that assigning one recompiles nothing.
"""

import dataclasses
import inspect
import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_optim import _checks as checks
from keras_optim import _keras_internals as internals
from keras_optim._arguments.sources import CLIPS
from keras_optim._arguments.sources import Schedule
from keras_optim._arguments.sources import Settings
from keras_optim._arguments.sources import Source
from keras_optim._arguments.sources import is_off
from keras_optim._arguments.sources import number_in
from keras_optim._arguments.sources import schedule_in_the_way
from keras_optim._arguments.sources import too_late
from keras_optim._backends import BACKEND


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
            raise too_late(self.name, "it shapes the step", value)
        optimizer._settings.values[self.name] = value


class Hyper(Argument):
    """An argument that takes a number, a tensor, a schedule or a callable.

    Args:
        check: The range of allowed numbers.
        default: The value if the constructor does not pass one.
        named: Values that are not numbers, and the number each is stored as.
        switch: Whether `None` and 0 leave a feature out of the step.
        floor: The rule gets no less. It keeps an `epsilon` of 0 from giving
            0 / 0: use 1e-19 beside a root, and 1e-37 under one.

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
        floor: float | None = None,
    ) -> None:
        super().__init__(check, default)
        self.named = {None: 0.0} if switch else dict(named or {})
        self.switch, self.floor = switch, floor

    def __set__(self, optimizer: "Host", value: Any) -> None:
        settings = optimizer._settings
        value = self.convert(value)
        source = settings.values.get(self.name)
        if source is None or not (settings.sealed or source.variable_fits):
            source = settings.values[self.name] = Source(self)
        if settings.sealed:
            source.check_assignment(value, settings.is_traced)
            settings.undo_zeroing()
        source.assign(value)

    def convert(self, value: Any) -> Any:
        if isinstance(value, str | None) and value in self.named:
            return value
        is_tensor = isinstance(value, keras.Variable | np.ndarray)
        if is_tensor or keras.ops.is_tensor(value):
            if any(size != 1 for size in value.shape):
                raise checks.invalid(self.name, "a scalar", value)
            number = self.check(self.name, number_in(value))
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
        return optimizer._settings.current(self.name)

    def serialize(self, optimizer: "Host") -> Any:
        value = optimizer._settings.current(self.name)
        if isinstance(value, Schedule):
            return keras.optimizers.schedules.serialize(value)
        if callable(value):
            return keras.saving.serialize_keras_object(value)
        return value

    def deserialize(self, saved: Any, custom_objects: Any) -> Any:
        if isinstance(saved, dict):
            return keras.saving.deserialize_keras_object(saved, custom_objects)
        return saved


class Clip(Hyper):
    """A limit of clipping. Turning it on or off needs a new step, no state."""

    def __init__(self) -> None:
        check = dataclasses.replace(checks.NON_NEGATIVE, largest=math.inf)
        super().__init__(check, switch=True)

    def __set__(self, optimizer: "Host", value: Any) -> None:
        settings = optimizer._settings
        if settings.sealed and not is_off(value):
            others = {k: settings.values[k] for k in CLIPS if k != self.name}
            on = {k: x.given for k, x in others.items() if not x.is_off}
            check_one_clip(on | {self.name: value})
        super().__set__(optimizer, value)


def check_one_clip(clips: Mapping[str, Any]) -> None:
    if sum(value is not None for value in clips.values()) > 1:
        given = ", ".join(f"{name}={value}" for name, value in clips.items())
        raise ValueError(
            "Only one of `clipnorm`, `clipvalue` and `global_clipnorm` can be "
            f"set. Received: {given}"
        )


class LearningRate(Hyper):
    """As in Keras, this one is a variable from the start and reads as one."""

    def __set__(self, optimizer: "Host", value: Any) -> None:
        source = optimizer._settings.values.get(self.name)
        if source and isinstance(source.given, Schedule):
            if not callable(value):
                raise schedule_in_the_way(self.name, value)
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


class Host(internals.KerasOptimizer):
    """An optimizer, as far as its arguments know it."""

    _settings: Settings

    def _take_over(self, assigned: Mapping[str, Any]) -> None:
        """Sets the arguments that a file has `assigned`, where they fit."""
        settings = self._settings
        for name, source in settings.sources().items():
            value = assigned.get(name, source.given)
            keeps_shape = source.is_off == is_off(value) or not (
                source.is_pinned_off or source.argument.switch
            )
            if name in assigned and keeps_shape and not source.is_function:
                if is_off(value) and not source.is_off and not self.built:
                    settings.keeps_state_for.add(name)
                source.argument.__set__(self, value)
                settings.values[name].is_reassigned = True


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


def _takes_no_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    except ValueError:  # Some built-ins have no signature.
        pass
    return True
