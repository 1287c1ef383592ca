"""`Group`: settings for some of the weights."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import keras

from keras_optim import _checks as checks
from keras_optim._contracts.rule import RULES
from keras_optim._routing.selection import Selection

RATE_FIELDS = ("learning_rate_scale", "weight_decay")
"""The fields that a named group keeps in variables, so that they can change."""
FIELDS = (
    "name",
    "rule",
    "learning_rate_scale",
    "weight_decay",
    "input_axes",
    "batch_axes",
    "splits",
)


class Group:
    """Settings for the weights that `match` selects.

    Every matching group applies, and later fields override earlier ones.
    `None` leaves a field alone.

    Args:
        match: A pattern, a variable, a layer, a predicate on a variable, or a
            list of them. A pattern is a glob over whole, consecutive segments
            of `variable.path`: `"dense_1"` matches `model/dense_1/kernel` and
            not `dense_10`.
        name: Lets `optimizer.set_group` change the group's rate and decay.
        rule: An optimizer's name in snake case, such as `"adamw"`. Biases
            and scales keep their rule if this one needs a matrix.
        learning_rate_scale: Multiplies the learning rate, for the decay too.
        weight_decay: Replaces the optimizer's.
        input_axes: The axes that make up a matrix's fan-in.
        batch_axes: Axes along which each index is a matrix of its own. Axes
            that are neither input nor batch are outputs.
        splits: Cuts the last axis: a count of equal parts, or their sizes.
        options: Arguments of a rule's class, which win over the optimizer's.
            `learning_rate`, `weight_decay`, `state_dtype` and `weight_rounding`
            count as such. Each goes to the weights whose rule takes it.

    Example:

    >>> optimizer = Muon(groups=[
    ...     Group("item_embedding", rule="rowwise_adagrad"),
    ...     Group("block_*/qkv/kernel", splits=3),
    ...     Group("*/embeddings", options={"beta_2": 0.95, "lazy": True}),
    ... ])
    """

    def __init__(
        self,
        match: Any,
        *,
        name: str | None = None,
        rule: str | None = None,
        learning_rate_scale: float | None = None,
        weight_decay: float | None = None,
        input_axes: int | list[int] | tuple[int, ...] | None = None,
        batch_axes: int | list[int] | tuple[int, ...] | None = None,
        splits: int | list[int] | tuple[int, ...] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        rate = checks.optional(checks.NON_NEGATIVE)
        self._selection = Selection.of("match", match)
        self.name = checks.optional(_name)("name", name)
        self.rule = checks.optional(checks.one_of(*sorted(RULES)))("rule", rule)
        self.learning_rate_scale = rate(
            "learning_rate_scale", learning_rate_scale
        )
        self.weight_decay = rate("weight_decay", weight_decay)
        self.input_axes = _axes("input_axes", input_axes)
        self.batch_axes = _axes("batch_axes", batch_axes)
        self.splits = _splits(splits)
        self.options = _options(options)
        if self.input_axes == []:
            raise checks.invalid("input_axes", "at least one axis", input_axes)
        if set(self.input_axes or ()) & set(self.batch_axes or ()):
            raise checks.invalid(
                "batch_axes", "apart from `input_axes`", batch_axes
            )

    def __repr__(self) -> str:
        plain = self._selection.without_objects()
        given = self._fields() | (
            {"options": self.options} if self.options else {}
        )
        fields = "".join(f", {k}={v!r}" for k, v in given.items())
        return (
            f"Group({[*plain.patterns, *plain.paths, *plain.objects]}{fields})"
        )

    def _fields(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in FIELDS}
        return {name: x for name, x in values.items() if x is not None}

    def _fixed_fields(self) -> dict[str, Any]:
        """The fields that cannot change once the optimizer is built."""
        later = RATE_FIELDS if self.name else ()
        return {k: x for k, x in self._fields().items() if k not in later}

    def _selecting(self, selection: Selection) -> "Group":
        group = copy.copy(self)
        group._selection = selection
        return group

    def _to_config(self) -> dict[str, Any]:
        config = {"match": self._selection.to_config(), **self._fields()}
        if self.options:
            config["options"] = keras.saving.serialize_keras_object(
                self.options
            )
        return config

    @classmethod
    def _from_config(
        cls, config: dict[str, Any], custom_objects: Any
    ) -> "Group":
        fields = dict(config)
        selection = Selection.from_config(fields.pop("match"), custom_objects)
        fields["options"] = {
            name: keras.saving.deserialize_keras_object(value, custom_objects)
            for name, value in fields.get("options", {}).items()
        }
        return cls([], **fields)._selecting(selection)


def check_groups(name: str, value: Any) -> list[Group]:
    groups = [] if value is None else value
    if isinstance(groups, list | tuple) and all(
        isinstance(g, Group) for g in groups
    ):
        names = [group.name for group in groups if group.name]
        if len(set(names)) < len(names):
            raise checks.invalid(name, "groups with distinct names", value)
        return list(groups)
    raise checks.invalid(name, "a list of `Group`", value)


def key_of(name: str, field: str) -> str:
    """The key of a named group's field among the hyperparameters."""
    return f"group_{name}_{field}"


def _name(argument: str, value: Any) -> str:
    if isinstance(value, str) and re.fullmatch(r"[\w.-]+", value, re.ASCII):
        return value
    raise checks.invalid(argument, "made of letters, digits and `_.-`", value)


def _options(value: Any) -> dict[str, Any]:
    options = {} if value is None else value
    if not isinstance(options, Mapping) or not all(
        isinstance(name, str) for name in options
    ):
        raise checks.invalid("options", "a dict of arguments by name", value)
    return {
        name: checks.dtype_name(x) if name.endswith("dtype") else x
        for name, x in options.items()
    }


def _axes(name: str, value: Any) -> list[int] | None:
    if value is None:
        return None
    axes = list(value) if isinstance(value, list | tuple) else [value]
    if not all(map(checks.is_integer, axes)) or len(set(axes)) < len(axes):
        raise checks.invalid(name, "an axis or a list of distinct axes", value)
    return [int(axis) for axis in axes]


def _splits(value: Any) -> int | list[int] | None:
    if value is None:
        return None
    sizes = list(value) if isinstance(value, list | tuple) else [value]
    if not sizes or not all(checks.is_integer(n) and n > 0 for n in sizes):
        raise checks.invalid(
            "splits", "a count or a list of sizes, all > 0", value
        )
    if checks.is_integer(value):
        checks.integer(1, 2**16)("splits", value)
    return int(value) if checks.is_integer(value) else [int(n) for n in sizes]
