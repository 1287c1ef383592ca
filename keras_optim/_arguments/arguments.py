"""An optimizer's arguments: checked, assignable and serialisable.

A class declares each argument as an `Option` or a `Hyper`. Options shape the
step and are fixed at build. Hyperparameters are read afresh at every step,
numbers from a variable, so that assigning one recompiles nothing.
"""

import dataclasses
import inspect
import math
import warnings
from collections.abc import Container
from collections.abc import Iterable
from collections.abc import Mapping
from typing import Any
from typing import Protocol

import keras
import numpy as np

from keras_optim import _checks as checks
from keras_optim._arguments.settings import CLIPS
from keras_optim._arguments.settings import HyperValue
from keras_optim._arguments.settings import Schedule
from keras_optim._arguments.settings import Settings
from keras_optim._arguments.settings import is_off
from keras_optim._arguments.settings import not_assignable
from keras_optim._arguments.settings import number_in
from keras_optim._arguments.settings import too_late
from keras_optim._backends import BACKEND


class Owner(Protocol):
    """An optimizer, as far as the arguments that it declares know it."""

    _settings: Settings


class Argument:
    """A descriptor that keeps its value in the optimizer's `Settings`."""

    def __init__(
        self, check: checks.Check | None = None, default: Any = None
    ) -> None:
        self.check = check or (lambda name, value: value)
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        if optimizer is None:
            return self
        settings = optimizer._settings
        if (
            self.name not in settings.options
            and self.name not in settings.hypers
        ):
            raise AttributeError(self.name)
        return self.read(optimizer)

    def __set__(self, optimizer: Owner, value: Any) -> None:
        self.assign(optimizer._settings, value)

    def read(self, optimizer: Owner) -> Any:
        """The value of the optimizer's attribute."""
        return self.current(optimizer._settings)

    def assign(self, settings: Settings, value: Any) -> None:
        raise NotImplementedError

    def current(self, settings: Settings) -> Any:
        """The value now, in a form that the constructor takes."""
        raise NotImplementedError

    def convert(self, value: Any) -> Any:
        """Checks `value` and returns it in the form that is stored."""
        return self.check(self.name, value)

    def serialize(self, value: Any) -> Any:
        return _as_lists(value)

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

    def assign(self, settings: Settings, value: Any) -> None:
        value = self.convert(value)
        if settings.is_built and value != self.current(settings):
            raise too_late(self.name, "it shapes the step", value)
        settings.options[self.name] = value

    def current(self, settings: Settings) -> Any:
        return settings.options[self.name]


class Hyper(Argument):
    """An argument that takes a number, a tensor, a schedule or a callable.

    Args:
        check: The range of allowed numbers.
        default: The value if the constructor does not pass one.
        named: Values that are not numbers, and the number each is stored as.
        switch: Whether `None` and 0 leave a feature out of the step.
        floor: The least value that the rule gets. It keeps an `epsilon` of 0
            from giving 0 / 0: use 1e-19 beside a root, and 1e-37 under one.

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

    def assign(self, settings: Settings, value: Any) -> None:
        value = self.convert(value)
        hyper = settings.hypers.get(self.name)
        if hyper is None or not (settings.is_built or hyper.owns_variable):
            hyper = settings.hypers[self.name] = HyperValue(self)
        if settings.is_built:
            hyper.check_assignment(value, settings.is_traced)
            settings.undo_zeroing()
        hyper.assign(value)

    def current(self, settings: Settings) -> Any:
        return settings.current(self.name)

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

    def serialize(self, value: Any) -> Any:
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
    """A limit of clipping. It has no state, so it can be turned on later."""

    def __init__(self) -> None:
        check = dataclasses.replace(checks.NON_NEGATIVE, largest=math.inf)
        super().__init__(check, switch=True)

    def assign(self, settings: Settings, value: Any) -> None:
        if settings.is_built and not is_off(value):
            others = {k: settings.hypers[k] for k in CLIPS if k != self.name}
            on = {k: x.given for k, x in others.items() if not x.is_off}
            check_one_clip(on | {self.name: value})
        super().assign(settings, value)


def check_one_clip(clips: Mapping[str, Any]) -> None:
    if sum(value is not None for value in clips.values()) > 1:
        given = ", ".join(f"{name}={value}" for name, value in clips.items())
        raise ValueError(
            "Only one of `clipnorm`, `clipvalue` and `global_clipnorm` can be "
            f"set. Received: {given}"
        )


class LearningRate(Hyper):
    """As in Keras, the rate is a variable, even before build."""

    def __set__(self, optimizer: Any, value: Any) -> None:
        settings: Settings = optimizer._settings
        rate = settings.hypers.get(self.name)
        if rate and isinstance(rate.given, Schedule) and not callable(value):
            raise not_assignable(self.name, value)
        self.assign(settings, value)
        rate = settings.hypers[self.name]
        wide = keras.config.floatx() == "float64"
        rate.materialize(optimizer, "float64" if wide else "float32")
        optimizer._publish_rate(
            rate.given if rate.is_function else rate.variable
        )

    def read(self, optimizer: Any) -> Any:
        rate = optimizer._settings.hypers[self.name]
        if rate.is_function:
            return rate.call(optimizer._call_counter())
        return rate.variable


def assign_all(optimizer: Owner, given: Mapping[str, Any]) -> None:
    """Sets each declared argument to its `given` value, or its default."""
    given, known = dict(given), declared(type(optimizer))
    if given.pop("decay", None) is not None:
        warnings.warn("Argument `decay` is ignored, as in Keras.", stacklevel=4)
    if unknown := {k: v for k, v in given.items() if k not in known}:
        raise ValueError(
            f"Argument(s) not recognized: {unknown}. {_hints(unknown, known)}"
            f"{type(optimizer).__name__} takes {sorted(known)}."
        )
    for name, argument in known.items():
        argument.__set__(optimizer, given.get(name, argument.default))
    settings = optimizer._settings
    check_combination(settings)
    if not (rate := settings.hypers["learning_rate"]).is_function:
        with BACKEND.eagerly():
            settings.initial_rate = rate.current()
            settings.base_rate = number_in(rate.variable) or None


def _hints(unknown: Iterable[str], known: Container[str]) -> str:
    """Names what an optimizer has in place of an argument of Adam's."""
    hints = []
    for name in unknown:
        meanings = {f"adam_{name}": "the weights that get AdamW"}
        if name == "beta_1":
            meanings = {"momentum": "its own rule"} | meanings
        if found := [
            f"`{k}` for {x}" for k, x in meanings.items() if k in known
        ]:
            hints.append(f"In place of `{name}`, pass {', and '.join(found)}. ")
    return "".join(hints)


def check_combination(settings: Settings) -> None:
    """Raises if arguments that are each valid do not go together."""
    check_one_clip({name: settings.current(name) for name in CLIPS})
    micro_batches = settings.options["gradient_accumulation_steps"] or 1
    check = checks.count_or_off(1, (2**31 - 1) // micro_batches)
    for name in ("ema_update_frequency", "ema_overwrite_frequency"):
        check(name, settings.options[name])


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
