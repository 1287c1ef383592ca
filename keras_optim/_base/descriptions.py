"""Describes the weights to an optimizer's `initial_state`."""

import functools
from collections.abc import Sequence
from typing import Any

import keras

from keras_optim import _checks as checks
from keras_optim._arguments import arguments
from keras_optim._arguments.match import Match
from keras_optim._arguments.recipes import OPTIMIZERS
from keras_optim._arguments.settings import Settings
from keras_optim._backends import BACKEND
from keras_optim._base.hooks import Hooks
from keras_optim._compat import internals
from keras_optim._contracts.view import MatrixView
from keras_optim._routing import weight as seen
from keras_optim._routing.route import Route
from keras_optim._routing.router import Router
from keras_optim._routing.selection import Candidates
from keras_optim._routing.weight import Weight
from keras_optim._types import Variable


def describe(
    optimizer: Any,
    router: Router,
    candidates: Candidates,
    routes: Sequence[Route],
) -> list[Weight]:
    """The weights for `initial_state`. They keep no layer or model alive."""
    default = vars(Hooks)["initial_state"].__func__
    if all(owner_of(x).initial_state.__func__ is default for x in routes):
        return []
    _check_groups(router, routes)
    matches = selected(optimizer, candidates)
    frozen = _frozen_inputs(router.owners.trained)
    return [
        Weight(
            route.path,
            seen.name_of(route, role),
            seen.view_of(route, role),
            functools.partial(BACKEND.to_host, candidates.weights[i]),
            frozenset(name for name, x in matches.items() if i in x),
            frozen.get(id(candidates.weights[i])),
        )
        for i, (route, role) in enumerate(zip(routes, router.roles(candidates)))
    ]


def selected(optimizer: Any, candidates: Candidates) -> dict[str, set[int]]:
    """The indices that each `Match` argument selects."""
    matches = {}
    for name, argument in _matches(optimizer).items():
        value = getattr(optimizer, name)
        if selection := argument.selection(value):
            try:
                matches[name] = selection.select(candidates)
            except ValueError as error:
                refusal = checks.invalid(name, argument.allowed, value)
                raise ValueError(f"{refusal}. {error}") from None
        elif value is True:
            matches[name] = set(range(len(candidates.weights)))
    return matches


def check_selections(optimizer: Any, model: keras.Layer | None) -> None:
    """Raises now what `build` would, if the model has its weights already."""
    if model is None or optimizer.built or not _matches(optimizer):
        return
    if all(x.built for x in internals.layers_of(model)):
        selected(optimizer, Candidates(model.weights, optimizer._key_of))


def release(
    optimizer: Any, settings: Settings, weights: Sequence[Variable]
) -> None:
    """Puts paths in place of the layers and predicates in `Match` arguments."""
    for name, argument in _matches(optimizer).items():
        selection = argument.selection(settings.options[name])
        if selection and selection.objects:
            settings.options[name] = selection.without_objects(weights)


def _check_groups(router: Router, routes: Sequence[Route]) -> None:
    for route in routes:
        for place in route.option_groups:
            for name, value in router.groups[place].options.items():
                argument = getattr(owner_of(route), name, None)
                if isinstance(argument, Match):
                    if argument.selection(argument.convert(value)):
                        wanted = "`True` or `False` in a `Group`"
                        raise checks.invalid(name, wanted, value)


def owner_of(route: Route) -> Any:
    """The class that declares the route's rule."""
    return OPTIMIZERS.get(route.rule, Hooks)


def _matches(optimizer: Any) -> dict[str, Match]:
    declared = arguments.declared(type(optimizer)).items()
    return {name: x for name, x in declared if isinstance(x, Match)}


def _frozen_inputs(model: keras.Layer | None) -> dict[int, Weight]:
    """By a weight's id, the model's previous matrix if that one is frozen."""
    found, latest = {}, None
    for weight in model.weights if model is not None else ():
        if latest is not None:
            found[id(weight)] = latest
        if len(weight.shape) > 1 and "float" in weight.dtype:
            read = functools.partial(BACKEND.to_host, weight)
            view = MatrixView(tuple(weight.shape))
            frozen = Weight(weight.path, "other", view, read)
            latest = None if weight.trainable else frozen
    return found
