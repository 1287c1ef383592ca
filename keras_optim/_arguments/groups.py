"""The `groups` argument, with a variable for each rate of a named group."""

import copy
from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any

from keras_optim import _checks as checks
from keras_optim._arguments.arguments import Hyper
from keras_optim._arguments.arguments import Option
from keras_optim._arguments.settings import Settings
from keras_optim._routing.group import RATE_FIELDS
from keras_optim._routing.group import Group
from keras_optim._routing.group import check_groups
from keras_optim._routing.group import key_of
from keras_optim._types import Variable

UNSET = -1.0
"""How a rate that the group leaves to others is stored in its variable."""
BASE_RATE = "base_learning_rate"
"""The key of `Settings.base_rate` in a config."""


class Groups(Option):
    """The list is fixed at build, but named groups' rates stay assignable."""

    def __init__(self) -> None:
        super().__init__(check_groups)

    def assign(self, settings: Settings, value: Any) -> None:
        earlier = settings.options.get(self.name, ())
        super().assign(settings, value)
        if settings.is_built:
            return
        for group in earlier:
            for field in RATE_FIELDS if group.name else ():
                settings.hypers.pop(key_of(group.name, field), None)
        for group in settings.options[self.name]:
            for field in RATE_FIELDS if group.name else ():
                argument = Hyper(checks.NON_NEGATIVE, named={None: UNSET})
                argument.name = key_of(group.name, field)
                argument.assign(settings, getattr(group, field))

    def current(self, settings: Settings) -> list[Group]:
        groups = list(super().current(settings))
        for place, group in enumerate(groups):
            for field in RATE_FIELDS if group.name else ():
                value = settings.current(key_of(group.name, field))
                value = None if value == UNSET else value
                if value != getattr(group, field):
                    groups[place] = copy.copy(groups[place])
                    setattr(groups[place], field, value)
        return groups

    def serialize(self, value: Sequence[Group]) -> Any:
        return [group._to_config() for group in value]

    def deserialize(self, saved: Any, custom_objects: Any) -> Any:
        return [
            Group._from_config(g, custom_objects) if isinstance(g, dict) else g
            for g in saved or ()
        ]


def resolved(
    groups: Sequence[Group], weights: Sequence[Variable]
) -> list[Group]:
    """The groups, with paths in place of their layers and predicates."""
    return [g._selecting(g._selection.without_objects(weights)) for g in groups]


def base_rate_config(settings: Settings) -> dict[str, float | None]:
    """Holds the base rate if groups need it, and the rate has moved from it."""
    rate, groups = settings.hypers["learning_rate"], settings.options["groups"]
    now = None if rate.is_function else rate.constant("float32") or None
    if settings.group_rates or any(
        "learning_rate" in group.options for group in groups
    ):
        return (
            {} if now == settings.base_rate else {BASE_RATE: settings.base_rate}
        )
    return {}


def set_rates(settings: Settings, name: str, fields: Mapping[str, Any]) -> None:
    """Sets a named group's `fields` that are not None, if all are valid."""
    names = [group.name for group in settings.options["groups"] if group.name]
    if name not in names:
        choices = ", ".join(map(repr, names))
        allowed = (
            f"one of {choices}"
            if names
            else "the `name` of a `Group`, and none has one"
        )
        raise checks.invalid("name", allowed, name)
    numbers = {
        key_of(name, field): checks.NON_NEGATIVE(field, value)
        for field, value in fields.items()
        if value is not None
    }
    for key, number in numbers.items():
        settings.hypers[key].argument.assign(settings, number)
        settings.hypers[key].is_reassigned = True
