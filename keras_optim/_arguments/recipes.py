"""Finds each rule's arguments: a group's, the optimizer's, or the default."""

import inspect
from collections.abc import Iterable
from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any
from typing import ClassVar

import keras

from keras_optim import _checks as checks
from keras_optim._arguments import arguments
from keras_optim._arguments.arguments import Argument
from keras_optim._arguments.arguments import Hyper
from keras_optim._arguments.sources import Source
from keras_optim._contracts.rule import RULES
from keras_optim._contracts.rule import Rule
from keras_optim._routing.group import Group
from keras_optim._routing.route import OVERWRITE
from keras_optim._routing.route import Route
from keras_optim._state.recipe import Recipe
from keras_optim._tensors import maximum
from keras_optim._types import Scalar

_RATES = ("learning_rate", "weight_decay")


class RuleHost(arguments.Host):
    """An optimizer, as the rules that it runs know it.

    Attributes:
        host_arguments: Those of its own arguments that are not its rule's.
    """

    _rule_name: ClassVar[str]
    _step_arguments: ClassVar[frozenset[str]]
    host_arguments: ClassVar[Sequence[str]] = ()

    @classmethod
    def hosted_name(cls, rule: str, name: str) -> str:
        """This class's name for an argument of the rule that is called so."""
        return name

    @classmethod
    def hosted_rates(
        cls, rule: str, values: Mapping[str, Scalar]
    ) -> tuple[Scalar, Scalar]:
        """A rule's learning rate and weight decay, from the `Hyper` values."""
        return values["learning_rate"], values["weight_decay"]


OPTIMIZERS: dict[str, type[RuleHost]] = {}
"""The class behind each name that `Group(rule=...)` takes."""


def arguments_of(rule: str) -> dict[str, Argument]:
    """Those that a group may set for the weights of `rule`."""
    if rule == OVERWRITE:
        return {}
    owner = OPTIMIZERS[rule]
    others = {*owner._step_arguments, *owner.host_arguments}
    return {
        name: argument
        for name, argument in arguments.declared(owner).items()
        if name not in others or name in (*_RATES, "state_dtype")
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


class RuleOptions:
    """The arguments of one recipe, as attributes.

    Args:
        host: The optimizer that runs the rule.
        route: That of any weight of the recipe.
        groups: The host's.
        dtype: The type of the step's scalars.
    """

    def __init__(
        self, host: RuleHost, route: Route, groups: Sequence[Group], dtype: str
    ) -> None:
        self._settings, self._class = host._settings, type(host)
        self._rule, self._recipe, self._dtype = route.rule, route.recipe, dtype
        self._arguments = arguments_of(route.rule)
        given = {
            k: x
            for i in route.option_groups
            for k, x in groups[i].options.items()
        }
        # An argument is either its own, or the host's under some name.
        self._own: dict[str, Any] = {}
        self._hosted: dict[str, str] = {}
        for name, argument in self._arguments.items():
            hosted = host.hosted_name(route.rule, name)
            theirs = getattr(self._class, hosted, None)
            is_alike = isinstance(theirs, Argument) and (
                isinstance(theirs, Hyper) == isinstance(argument, Hyper)
            )
            if name in given:
                self._own[name] = _converted(argument, given[name])
            elif is_alike:
                self._hosted[name] = hosted
            else:
                self._own[name] = _converted(argument, self._default(name))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._arguments:
            raise AttributeError(
                f"`options` has no `{name}`. Declare it as a `rules.Option` in "
                f"the optimizer's class. It has: {sorted(self._arguments)}"
            )
        value = self._value(name)
        return value.current() if isinstance(value, Source) else value

    def uses(self, name: str) -> bool:
        """Whether a hyperparameter is on. If not, it has to stay off."""
        source, kept = self._value(name), self._settings.keeps_state_for
        if name not in self._hosted:
            return not source.is_off
        source.is_pinned_off = source.is_off and self._hosted[name] not in kept
        if not source.is_pinned_off:
            kept.add(self._hosted[name])
        return not source.is_pinned_off

    def _value(self, name: str) -> Any:
        if name in self._own:
            return self._own[name]
        return self._settings.values[self._hosted[name]]

    def _default(self, name: str) -> Any:
        for parent in OPTIMIZERS[self._rule].__mro__:
            found = inspect.signature(parent).parameters.get(name)
            if found and found.default is not found.empty:
                return found.default
            if found:
                raise ValueError(
                    f"The rule {self._rule!r} has no default for `{name}`. "
                    "Pass it in the `options` of its `Group`."
                )
        return self._arguments[name].default

    def _functions(self) -> dict[str, Source]:
        """Its own schedules and callables, by their keys among the values."""
        return {
            f"{self._recipe}:{name}": source
            for name, source in self._own.items()
            if isinstance(source, Source) and source.is_function
        }

    def _hypers(self, values: Mapping[str, Scalar]) -> dict[str, Scalar]:
        hypers = dict(zip(_RATES, self._class.hosted_rates(self._rule, values)))
        for name, argument in self._arguments.items():
            if not isinstance(argument, Hyper):
                continue
            if name in self._hosted:
                if name not in _RATES:
                    hypers[name] = values[self._hosted[name]]
            elif self._own[name].is_function:
                hypers[name] = values[f"{self._recipe}:{name}"]
            else:
                hypers[name] = self._own[name].constant(self._dtype)
            if argument.floor is not None:
                hypers[name] = maximum(hypers[name], argument.floor)
        return hypers


def recipes_for(
    host: RuleHost, routes: Sequence[Route], groups: Sequence[Group], dtype: str
) -> tuple[dict[str, Recipe], dict[str, Source]]:
    """The recipes by name, and the functions that their groups have set."""
    for place, group in enumerate(groups):
        if rules := {r.rule for r in routes if place in r.option_groups}:
            check_options(group, rules)
    recipes: dict[str, Recipe] = {}
    functions: dict[str, Source] = {}
    for name, route in {route.recipe: route for route in routes}.items():
        if route.rule not in (*RULES, OVERWRITE):
            raise ValueError(
                f"'{route.path}' was saved with the rule {route.rule!r}, which "
                "is not registered. Import the module that defines it first."
            )
        options = RuleOptions(host, route, groups, dtype)
        is_statistic = route.rule == OVERWRITE
        recipes[name] = Recipe(
            name,
            (_Overwrite if is_statistic else RULES[route.rule])(options),
            options,
            None if is_statistic else options.state_dtype,
            options._hypers,
        )
        functions |= options._functions()
    return recipes, functions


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
    source = Source(argument)
    source.assign(value)
    return source
