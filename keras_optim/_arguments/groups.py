"""The `groups` argument, with a variable for each rate of a named group."""

import copy
from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any

from keras_optim import _checks as checks
from keras_optim._arguments.arguments import Host
from keras_optim._arguments.arguments import Hyper
from keras_optim._arguments.arguments import Option
from keras_optim._backends import BACKEND
from keras_optim._routing.group import RATE_FIELDS
from keras_optim._routing.group import Group
from keras_optim._routing.group import check_groups
from keras_optim._routing.group import key_of
from keras_optim._types import Variable

UNSET = -1.0


class Groups(Option):
    def __init__(self) -> None:
        super().__init__(check_groups)

    def __set__(self, optimizer: Host, value: Any) -> None:
        super().__set__(optimizer, value)
        settings = optimizer._settings
        if settings.sealed:
            return
        for key in [k for k in settings.values if k.startswith("group_")]:
            if not hasattr(type(optimizer), key):
                del settings.values[key]
        for group in settings.values[self.name]:
            for field in RATE_FIELDS if group.name else ():
                argument = Hyper(checks.NON_NEGATIVE, named={None: UNSET})
                argument.name = key_of(group.name, field)
                argument.__set__(optimizer, getattr(group, field))

    def read(self, optimizer: Host) -> list[Group]:
        groups = list(super().read(optimizer))
        for place, group in enumerate(groups):
            for field in RATE_FIELDS if group.name else ():
                value = optimizer._settings.current(key_of(group.name, field))
                value = None if value == UNSET else value
                if value != getattr(group, field):
                    groups[place] = copy.copy(groups[place])
                    setattr(groups[place], field, value)
        return groups

    def serialize(self, optimizer: Any) -> Any:
        model = BACKEND.unwrap(optimizer._setup.model)
        weights = [] if model is None else model.trainable_variables
        return [g._to_config() for g in resolved(self.read(optimizer), weights)]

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


def assign(optimizer: Any, name: str, fields: Mapping[str, Any]) -> None:
    """Sets those of a named group's `fields` that are not None, or none."""
    names = [group.name for group in optimizer.groups if group.name]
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
        optimizer._settings.values[key].argument.__set__(optimizer, number)
        optimizer._settings.values[key].is_reassigned = True
