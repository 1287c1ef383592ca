"""Finds each rule's arguments: a group's, the optimizer's, or the default."""

import inspect
from collections.abc import Iterable
from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any
from typing import ClassVar
from typing import Protocol

import keras

from keras_optim import _checks as checks
from keras_optim._arguments import arguments
from keras_optim._arguments.arguments import Argument
from keras_optim._arguments.arguments import Hyper
from keras_optim._arguments.settings import HyperValue
from keras_optim._arguments.settings import Settings
from keras_optim._contracts.rule import RULES
from keras_optim._contracts.rule import Rule
from keras_optim._routing.group import Group
from keras_optim._routing.route import OVERWRITE
from keras_optim._routing.route import Route
from keras_optim._state.recipe import Recipe

_RATES = ("learning_rate", "weight_decay")
_STORAGE = ("state_dtype", "weight_rounding")


class OptimizerClass(Protocol):
    """What recipes read from an optimizer's class. `Optimizer` describes it."""

    _rule_name: ClassVar[str]
    _shared_arguments: ClassVar[frozenset[str]]
    fallback_rule: ClassVar[str]
    non_rule_arguments: ClassVar[Sequence[str]]
    has_relative_rates: ClassVar[bool]

    @classmethod
    def rule_aliases(cls, rule: str) -> Mapping[str, str]: ...


OPTIMIZERS: dict[str, type[OptimizerClass]] = {}
"""The class behind each name that `Group(rule=...)` takes."""


def rule_names(cls: type[OptimizerClass], settings: Settings) -> list[str]:
    """The rules that an optimizer's weights may get, with its own first."""
    named = [g.rule for g in settings.options["groups"] if g.rule]
    return [cls._rule_name, cls.fallback_rule, *named]


def arguments_of(rule: str) -> dict[str, Argument]:
    """The arguments that a group may set for the weights of `rule`."""
    if rule == OVERWRITE:
        return {}
    owner = OPTIMIZERS[rule]
    others = {*owner._shared_arguments, *owner.non_rule_arguments}
    return {
        name: argument
        for name, argument in arguments.declared(owner).items()
        if name not in others or name in (*_RATES, *_STORAGE)
    }


def check_options(group: Group, rules: Iterable[str]) -> None:
    """Raises unless each option suits some of the rules that it goes to."""
    rules = sorted(set(rules))
    known = {name for rule in rules for name in arguments_of(rule)}
    for name in group.options:
        if name not in known:
            raise ValueError(
                f"{group} has the unknown option {name!r}. The options of "
                f"{' and '.join(rules)} are {sorted(known)}."
            )


def recipes_for(
    cls: type[OptimizerClass],
    settings: Settings,
    routes: Sequence[Route],
    dtype: str,
) -> dict[str, Recipe]:
    """The recipes of `routes` by name, for scalars of the type `dtype`.

    The rates and functions that groups have set are added to `settings`.
    """
    for place, group in enumerate(settings.options["groups"]):
        if rules := {r.rule for r in routes if place in r.option_groups}:
            check_options(group, rules)
    settings.group_functions, settings.group_rates = {}, {}
    return {
        name: _recipe(cls, settings, route, dtype)
        for name, route in {route.recipe: route for route in routes}.items()
    }


def _recipe(
    cls: type[OptimizerClass], settings: Settings, route: Route, dtype: str
) -> Recipe:
    if route.rule not in (*RULES, OVERWRITE):
        raise ValueError(
            f"'{route.path}' was saved with the rule {route.rule!r}, which "
            "is not registered. Import the module that defines it first."
        )
    aliases = cls.rule_aliases(route.rule)
    own, inherited = _resolve(cls, settings, route, aliases)
    sources: dict[str, str | float] = {name: name for name in _RATES}
    floors = {}
    for name, argument in arguments_of(route.rule).items():
        if not isinstance(argument, Hyper):
            continue
        if name in inherited:
            sources[name] = inherited[name]
        elif own[name].is_function:
            sources[name] = key = f"{route.recipe}:{name}"
            settings.group_functions[key] = own[name]
        elif name == "learning_rate" and settings.base_rate:
            sources[name] = key = f"{route.recipe}:{name}"
            settings.group_rates[key] = own[name].constant(dtype)
        else:
            sources[name] = own[name].constant(dtype)
        if argument.floor is not None:
            floors[name] = argument.floor
    options = _Options(settings, own, inherited)
    is_statistic = route.rule == OVERWRITE
    return Recipe(
        route.recipe,
        (_Overwrite if is_statistic else RULES[route.rule])(options),
        options,
        None if is_statistic else options.state_dtype,
        "remainder" if is_statistic else options.weight_rounding,
        sources,
        floors,
        aliases.get("learning_rate_scale"),
        aliases.get("weight_decay_override"),
    )


def _resolve(
    cls: type[OptimizerClass],
    settings: Settings,
    route: Route,
    aliases: Mapping[str, str],
) -> tuple[dict[str, Any], dict[str, str]]:
    """The values that a recipe has of its own, and where it inherits others."""
    given: dict[str, Any] = {}
    for place in route.option_groups:
        given |= settings.options["groups"][place].options
    own, inherited = {}, {}
    # A rate that scales a rule's own steps means something else to other rules.
    is_relative = OPTIMIZERS.get(route.rule, cls).has_relative_rates
    has_same_units = is_relative == cls.has_relative_rates
    for name, argument in arguments_of(route.rule).items():
        alias = aliases.get(name, name)
        theirs = getattr(cls, alias, None)
        is_alike = isinstance(theirs, Argument) and (
            isinstance(theirs, Hyper) == isinstance(argument, Hyper)
        )
        if name in given:
            own[name] = _converted(argument, given[name])
        elif is_alike and (has_same_units or name not in _RATES):
            inherited[name] = alias
        else:
            own[name] = _converted(argument, _default(route.rule, argument))
    return own, inherited


def _default(rule: str, argument: Argument) -> Any:
    """The default in the constructor of the rule's own class."""
    for parent in OPTIMIZERS[rule].__mro__:
        found = inspect.signature(parent).parameters.get(argument.name)
        if found and found.default is not found.empty:
            return found.default
        if found:
            raise ValueError(
                f"The rule {rule!r} has no default for `{argument.name}`. "
                "Pass it in the `options` of its `Group`."
            )
    return argument.default


class _Options:
    """The `rules.Options` that a rule gets: its arguments, as attributes."""

    def __init__(
        self, settings: Settings, own: dict[str, Any], inherited: dict[str, str]
    ) -> None:
        self._settings, self._own, self._inherited = settings, own, inherited

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._own and name not in self._inherited:
            names = sorted([*self._own, *self._inherited])
            raise AttributeError(
                f"`options` has no `{name}`. Declare it as a `rules.Option` in "
                f"the optimizer's class. It has: {names}"
            )
        value = self._value(name)
        return value.current() if isinstance(value, HyperValue) else value

    def uses(self, name: str) -> bool:
        """Whether a hyperparameter is on. If not, it has to stay off."""
        hyper, kept = self._value(name), self._settings.keeps_state_for
        if name in self._own:
            return not hyper.is_off
        hyper.is_pinned_off = hyper.is_off and self._inherited[name] not in kept
        if not hyper.is_pinned_off:
            kept.add(self._inherited[name])
        return not hyper.is_pinned_off

    def _value(self, name: str) -> Any:
        if name in self._own:
            return self._own[name]
        alias, settings = self._inherited[name], self._settings
        return settings.hypers.get(alias) or settings.options[alias]


class _Overwrite(Rule):
    family, scope = OVERWRITE, "entry"


def _converted(argument: Argument, value: Any) -> Any:
    value = argument.convert(value)
    if not isinstance(argument, Hyper):
        return value
    if isinstance(value, keras.Variable):
        raise checks.invalid(
            argument.name, "a number, schedule or callable in a `Group`", value
        )
    hyper = HyperValue(argument)
    hyper.assign(value)
    return hyper
