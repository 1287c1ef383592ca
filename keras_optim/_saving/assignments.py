"""Keeps bias correction right when a user assigns state variable by variable.

Keras's optimizers work their correction out from `iterations`, so Orbax trees
of them, and code that moves moments by name, bring no beta powers. Ours are
running products in a clock. A compiled step cannot tell cheaply whether its
moments are empty, so the clock is put right at the time of the assignment.
"""

import weakref
from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_optim._arguments.settings import Schedule
from keras_optim._backends import BACKEND
from keras_optim._compat import internals
from keras_optim._contracts.rule import Hypers
from keras_optim._contracts.rule import Options
from keras_optim._state.bucket import grouped
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._tensors import to_numpy
from keras_optim._types import Scalar
from keras_optim._types import Variable


class ClockKeeper:
    """Sets a plan's clocks when `iterations` or a moment is assigned."""

    def __init__(self, plan: Plan) -> None:
        self._plan = weakref.ref(plan)
        # Once a clock is assigned, its owner keeps it. On JAX that is also how
        # steps write, and they must not wait for a look at the moments.
        self._is_watching = bool(_by_clock(plan))
        # The updates that a clock was last set for, by its first weight.
        self._set_for: dict[int, int] = {}
        internals.watch(plan.counters.iterations, "assign", self._on_iterations)
        for parameter in plan.parameters:
            for variable in _clock_variables(parameter).values():
                internals.watch(variable, "assign", self._on_clock)
            for variable in _moments(parameter) if parameter.rule.clock else ():
                internals.watch(variable, "assign", self._on_moment)

    def _on_clock(self, variable: Variable, value: Any) -> None:
        self._is_watching = False

    def _on_iterations(self, variable: Variable, value: Any) -> None:
        if (plan := self._plan()) is None:
            return
        if isinstance(value, int | float | np.ndarray | np.generic):
            if value == 0:  # As in Keras, this starts bias correction anew.
                for members in _by_clock(plan):
                    self._set(plan, members[0], 0)
                    self._is_watching = True
                return
        if self._is_watching:
            self._catch_up(plan, None)

    def _on_moment(self, variable: Variable, value: Any) -> None:
        if self._is_watching and (plan := self._plan()):
            self._catch_up(plan, variable)

    def _catch_up(self, plan: Plan, assigned: Variable | None) -> None:
        """Advances each clock that no step has moved, if it has moments."""
        if not BACKEND.is_readable(plan.counters.iterations):
            return
        calls = int(to_numpy(plan.counters.iterations))
        updates = calls // (plan.gradient_accumulation_steps or 1)
        for members in _by_clock(plan) if updates else ():
            first = members[0]
            before = self._set_for.get(first.index, 0)
            if before == updates:
                continue
            moments = [v for p in members for v in _moments(p)]
            if assigned is not None:
                moments = [v for v in moments if v is assigned]
            if moments and _stands_at(plan, first, before):
                if any(map(_is_filled, moments)):
                    self._set(plan, first, updates)

    def _set(self, plan: Plan, parameter: Parameter, updates: int) -> None:
        was_watching = self._is_watching
        values = _whole_clock(plan, parameter, updates)
        for name, variable in _clock_variables(parameter).items():
            BACKEND.assign(variable, values[name])
        self._is_watching = was_watching
        self._set_for[parameter.index] = updates


def clock_after(
    plan: Plan, parameter: Parameter, updates: int
) -> dict[str, np.ndarray]:
    """What the rule knows of its clock after that many updates."""
    calls = updates * (plan.gradient_accumulation_steps or 1)
    hyper = _Arguments(parameter.recipe.options, calls)
    clock = parameter.rule.clock_after(updates, hyper)
    return {name: np.asarray(value) for name, value in clock.items()}


class _Arguments(Hypers):
    """A rule's arguments as numbers, with schedules at the step `calls`."""

    def __init__(self, options: Options, calls: int) -> None:
        self._options, self._calls = options, calls

    def __getattr__(self, name: str) -> Scalar:
        value = getattr(self._options, name)
        if isinstance(value, Schedule):
            return float(value(ops.convert_to_tensor(self._calls)))
        return float(value()) if callable(value) else value


def _whole_clock(
    plan: Plan, parameter: Parameter, updates: int
) -> Mapping[str, Any]:
    later = clock_after(plan, parameter, updates) if updates else {}
    return {**parameter.rule.clock, **later}


def _stands_at(plan: Plan, parameter: Parameter, updates: int) -> bool:
    values = _whole_clock(plan, parameter, updates)
    return all(
        BACKEND.is_readable(v)
        and to_numpy(v) == np.asarray(values[name], v.dtype)
        for name, v in _clock_variables(parameter).items()
    )


def _by_clock(plan: Plan) -> Sequence[Sequence[Parameter]]:
    return grouped(
        [p for p in plan.parameters if p.rule.clock],
        lambda p: p.index if p.clock else p.recipe.name,
    )


def _clock_variables(parameter: Parameter) -> dict[str, Variable]:
    own = {name: parameter.state[key] for name, key in parameter.clock.items()}
    return own or parameter.recipe.clock


def _moments(parameter: Parameter) -> list[Variable]:
    """The slots that are zero until the first update."""
    formats = parameter.formats.values()
    return [parameter.state[f.key] for f in formats if f.slot.initial == 0]


def _is_filled(moment: Variable) -> bool:
    if not BACKEND.is_readable(moment):
        return False
    return bool(ops.any(BACKEND.store().read(moment) != 0))
