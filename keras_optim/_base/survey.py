"""The numbers that a class chooses for each weight, from a look at them all."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Iterator
from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_optim import _checks as checks
from keras_optim._arguments import arguments
from keras_optim._arguments.match import Match
from keras_optim._arguments.recipes import OPTIMIZERS
from keras_optim._arguments.settings import Settings
from keras_optim._backends import BACKEND
from keras_optim._base.hooks import Hooks
from keras_optim._compat import internals
from keras_optim._routing import weight as seen
from keras_optim._routing.route import Route
from keras_optim._routing.router import Router
from keras_optim._routing.selection import Candidates
from keras_optim._routing.weight import Weight
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._tensors import to_numpy
from keras_optim._types import Variable


class Survey:
    """Fills the slots whose `initial` is `"build"`, by `initial_state`.

    Keras often builds an optimizer before the weights are loaded: `load_model`
    and `evaluate` do. So the choice stays open until the first step.
    """

    def __init__(self) -> None:
        self.weights: Sequence[Weight] = ()
        self._plan: Plan | None = None
        self._slots: list[tuple[Parameter, str, Variable]] = []
        self._is_open = self._is_stale = self._has_warned = False

    def open(self, plan: Plan) -> None:
        """Chooses for a new plan, after all that waited has been loaded."""
        self._plan = plan
        self._slots = [
            (p, name, p.state[format_.key])
            for p in plan.parameters
            for name, format_ in p.formats.items()
            if format_.slot.initial == "build"
        ]
        if not self._slots:
            return
        self._is_open = True
        self._choose()
        for *_, variable in self._slots:
            guard = functools.partial(_assign_unless_zero, variable)
            internals.patch_assign(variable, guard)
        on_assign = functools.partial(Survey._on_assign, weakref.ref(self))
        for parameter in plan.parameters:
            internals.watch(parameter.weight, "assign", on_assign)

    def refresh(self) -> None:
        """Chooses again if weights have been assigned."""
        if self._is_stale:
            self._choose()

    def close(self) -> None:
        """Before a step. torch and TensorFlow also load without `assign`."""
        if self._is_open:
            self._choose()
            self._is_open = self._is_stale = False

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Puts back the numbers that a reset or a file leaves at 0."""
        with BACKEND.eagerly():
            before = [(x, _number(x)) for *_, x in self._slots]
        yield
        with BACKEND.eagerly():
            for variable, value in before:
                if value and not _number(variable):
                    BACKEND.assign(variable, value)

    def warn(self) -> None:
        """Says, once, what a class makes of its rule's clock."""
        if self._plan is None or self._has_warned:
            return
        for parameter in {
            p.recipe.name: p for p in self._plan.parameters
        }.values():
            owner, recipe = _owner(parameter.route), parameter.recipe
            clock = {name: _number(x) for name, x in recipe.clock.items()}
            if message := owner.warning_for(clock, recipe.options):
                self._has_warned = True
                warnings.warn(message, stacklevel=4)
                return

    @staticmethod
    def _on_assign(own: "weakref.ref[Survey]", *_: Any) -> None:
        if survey := own():
            survey._is_stale = survey._is_open

    def _choose(self) -> None:
        """Leaves out the weights whose state comes from a run under way."""
        assert self._plan is not None
        iterations = self._plan.counters.iterations
        chosen: dict[str, Sequence[Mapping[str, float]]] = {}
        with BACKEND.eagerly():
            weights = (p.weight for p in self._plan.parameters)
            if not all(map(BACKEND.is_readable, (iterations, *weights))):
                return
            self._is_stale = False
            for parameter, name, variable in self._slots:
                route, old = parameter.route, _number(variable)
                if old and _has_stepped(parameter, iterations):
                    continue
                if route.recipe not in chosen:
                    chosen[route.recipe] = _owner(route).initial_state(
                        self.weights, parameter.recipe.options
                    )
                new = chosen[route.recipe][parameter.index].get(name)
                if not (new and np.isfinite(new)):
                    raise ValueError(
                        f"`initial_state` must give '{route.path}' a finite "
                        f"`{name}` that is not 0. Received: {new}"
                    )
                if np.asarray(new, variable.dtype) != old:
                    BACKEND.assign(variable, np.asarray(new, variable.dtype))


def describe(
    optimizer: Any,
    router: Router,
    candidates: Candidates,
    routes: Sequence[Route],
) -> list[Weight]:
    """What `initial_state` gets. It holds no layer, so no model stays alive."""
    default = vars(Hooks)["initial_state"].__func__
    if all(_owner(x).initial_state.__func__ is default for x in routes):
        return []
    _check_groups(router, routes)
    matches: dict[str, Any] = {}
    for name, argument in _matches(optimizer).items():
        value = getattr(optimizer, name)
        if selection := argument.selection(value):
            matches[name] = selection.select(candidates)
        elif value is True:
            matches[name] = range(len(routes))
    return [
        Weight(
            route.path,
            seen.name_of(route, role),
            seen.view_of(route, role),
            functools.partial(BACKEND.to_host, candidates.weights[i]),
            frozenset(name for name, x in matches.items() if i in x),
        )
        for i, (route, role) in enumerate(zip(routes, router.roles(candidates)))
    ]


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
                argument = getattr(_owner(route), name, None)
                if isinstance(argument, Match):
                    if argument.selection(argument.convert(value)):
                        wanted = "`True` or `False` in a `Group`"
                        raise checks.invalid(name, wanted, value)


def _owner(route: Route) -> Any:
    return OPTIMIZERS.get(route.rule, Hooks)


def _matches(optimizer: Any) -> dict[str, Match]:
    declared = arguments.declared(type(optimizer)).items()
    return {name: x for name, x in declared if isinstance(x, Match)}


def _number(variable: Variable) -> float:
    """0 if a trainer or a trace has the value."""
    is_here = BACKEND.is_readable(variable)
    return float(BACKEND.to_host(variable)) if is_here else 0.0


def _has_stepped(parameter: Parameter, iterations: Variable) -> bool:
    """`iterations` may come from a file whose other state did not fit."""
    if not (clock := parameter.recipe.clock):
        return _number(iterations) > 0
    starts = parameter.rule.clock
    return any(_number(x) != starts[name] for name, x in clock.items())


def _assign_unless_zero(variable: Variable, value: Any) -> Any:
    """Zeroing all variables is how Keras's optimizers are reset."""
    if BACKEND.is_readable(variable) and not np.any(to_numpy(value)):
        return value
    return type(variable).assign(variable, value)
