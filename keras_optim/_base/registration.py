"""Ties an optimizer's class to its rule, and both to a name."""

import re
from collections.abc import Callable
from typing import Any
from typing import TypeVar
from typing import get_args

import keras

from keras_optim import _checks as checks
from keras_optim._arguments.recipes import OPTIMIZERS
from keras_optim._base.optimizer import Optimizer
from keras_optim._contracts.rule import RULES
from keras_optim._contracts.rule import Rule
from keras_optim._contracts.rule import Scope
from keras_optim._routing.route import OVERWRITE

_PACKAGE = "keras_optim"
_Class = TypeVar("_Class", bound=type[Optimizer])


def register(name: str, rule: type[Rule]) -> Callable[[_Class], _Class]:
    """Gives the decorated optimizer its rule, and registers it with Keras.

    A name of your own may be registered again, as a notebook does.

    Args:
        name: The rule's name, in snake case. `Group(rule=...)` takes it, and
            saved files hold it.
        rule: A subclass of `Rule`.

    Example:

    >>> class SignRule(rules.Rule):
    ...     def update(self, weight, gradient, state, hyper, view):
    ...         return hyper.learning_rate * keras.ops.sign(gradient), {}
    >>> @rules.register("sign", SignRule)
    ... class Sign(rules.Optimizer):
    ...     pass
    >>> optimizer = Sign(learning_rate=0.01)
    """
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", name)):
        raise checks.invalid("name", "a name in snake case", name)
    if not (isinstance(rule, type) and issubclass(rule, Rule)):
        raise checks.invalid("rule", "a subclass of `rules.Rule`", rule)
    checks.one_of(*get_args(Scope))("scope", rule.scope)
    taken = OPTIMIZERS.get(name)
    if name == OVERWRITE or (taken and taken.__module__ == _PACKAGE):
        raise checks.invalid("name", f"none that {_PACKAGE} uses itself", name)

    def decorate(cls: _Class) -> _Class:
        if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
            raise TypeError(
                "`rules.register` decorates a subclass of `rules.Optimizer`. "
                f"Received: {cls!r}"
            )
        if "family" not in vars(rule):
            rule.family = name
        cls._rule_name = name
        OPTIMIZERS[name], RULES[name] = cls, rule
        if not cls.__module__.startswith(f"{_PACKAGE}."):
            return keras.saving.register_keras_serializable()(cls)
        # Saved files name the module, so it must be the public one.
        cls.__module__ = _PACKAGE
        return keras.saving.register_keras_serializable(_PACKAGE)(cls)

    return decorate


def get(identifier: Any) -> Any:
    """`keras.optimizers.get`, with this package's class for a name.

    Args:
        identifier: A name such as `"adamw"`, an optimizer or its class, a
            serialised one, or None.

    Example:

    >>> type(get("AdamW")) is AdamW
    True
    """
    classes: dict[str, Any] = {
        _plain(name): cls for name, cls in OPTIMIZERS.items()
    }
    if isinstance(identifier, str):
        if _plain(identifier) not in classes:
            checks.one_of(*sorted(OPTIMIZERS))("identifier", identifier)
        return classes[_plain(identifier)]()
    if isinstance(identifier, dict) and "module" not in identifier:
        if cls := classes.get(_plain(str(identifier.get("class_name")))):
            return cls.from_config(identifier.get("config", {}))
    return keras.optimizers.get(identifier)


def _plain(name: str) -> str:
    return name.lower().replace("_", "")
