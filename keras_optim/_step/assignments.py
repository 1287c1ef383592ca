"""Keeps the state true to values that a user has assigned between two steps.

No variable reports an assignment. The step notes values in `Tracking`, and
compares them with those that it finds the next time.
"""

import enum
import functools
from collections.abc import Callable
from collections.abc import Mapping
from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_optim._contracts.primitives import Primitives
from keras_optim._contracts.rule import Hypers
from keras_optim._contracts.store import Store
from keras_optim._state import keys
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._state.recipe import Recipe
from keras_optim._state.tracking import UNKNOWN
from keras_optim._step import clocks
from keras_optim._step import replacement
from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._tensors import shape_of
from keras_optim._tensors import to_numpy
from keras_optim._types import Scalar
from keras_optim._types import Tensor
from keras_optim._types import Variable


class Following(enum.Enum):
    """What a backend's step does about assignments. Python does the rest."""

    NONE = enum.auto()
    """On torch, Python sees for free whether a tensor has been written."""
    VALUES = enum.auto()
    """On JAX, Python sees only when state is taken from the variables."""
    ALL = enum.auto()
    """On TensorFlow, a compiled step reads the variables unseen by Python."""


class Assignments:
    """Follows assignments, within a step or between two.

    Args:
        plan: The optimizer's plan.
        primitives: The backend's operations on tensors.
        reachable: The weights that may be read. A stateless step is not given
            the frozen ones.
        is_on_host: Whether Python may wait for a value. Nothing is then
            written unless something has been assigned.
    """

    def __init__(
        self,
        plan: Plan,
        primitives: Primitives,
        reachable: Sequence[Parameter],
        is_on_host: bool,
    ) -> None:
        self.plan, self.primitives = plan, primitives
        self.is_on_host = is_on_host
        indices = {p.index for p in reachable}
        self.rows = [
            i for i, p in enumerate(plan.watched) if p.index in indices
        ]
        self.watched = [plan.watched[i] for i in self.rows]

    def follow_iterations(
        self, store: Store, values: Callable[[], Mapping[str, Scalar]]
    ) -> None:
        """Sets the clocks from `iterations`, if that has been assigned.

        Keras's optimizers work bias correction out from that counter, so users
        assign it to restart a run, or together with moments to resume one.
        `values` returns the optimizer's hyperparameters.
        """
        plan, counter = self.plan, self.plan.tracking.next_iteration
        calls, expected = map(store.read, (plan.counters.iterations, counter))
        calls = cast(calls, dtype_of(expected))
        is_assigned = (expected != calls + 1) & (expected != UNKNOWN)
        if self.is_on_host and not to_numpy(is_assigned):
            return
        count = calls // (plan.gradient_accumulation_steps or 1)
        updates = (
            int(to_numpy(count)) if self.is_on_host else cast(count, plan.dtype)
        )
        given = values()
        for recipe in plan.recipes.values():
            later = _clock_after(recipe, updates, given)
            for name, variable in _clock_variables(plan, recipe):
                old = store.read(variable)
                start = clocks.as_stored(recipe.rule.clock[name], old)
                new = clocks.as_stored(later.get(name, old), old)
                new = ops.where(count > 0, new, start)
                store.write(variable, ops.where(is_assigned, new, old))
        store.write(counter, calls + 1)

    def refill_chosen(self, store: Store, is_zeroed: Scalar = None) -> None:
        """Puts back the numbers of `initial_state` after a user zeroed them.

        Zeroing all variables is how Keras's optimizers are reset.
        """
        chosen = [
            (variable, p.chosen[name])
            for p in self.plan.parameters
            if p.chosen
            for name, variable in p.chosen_slots.items()
        ]

        def refill() -> None:
            for variable, value in chosen:
                store.write(variable, ops.zeros((), dtype_of(variable)) + value)

        if chosen:
            if is_zeroed is None:
                is_zeroed = store.read(self.plan.tracking.next_iteration) == 0
            if self.is_on_host:
                is_zeroed = bool(is_zeroed)
            store.when(is_zeroed, refill, [variable for variable, _ in chosen])

    def sample(self, store: Store) -> Tensor:
        """A row for each watched weight. A frozen one keeps its last sample."""
        weights = [store.read_shard(p.weight) for p in self.watched]
        now = self.primitives.sample(weights, self.plan.dtype)
        if len(self.rows) == len(self.plan.watched):
            return now
        order = self.primitives.constants(self._order, cast(now, "int32"))
        both = ops.concatenate([store.read(self._samples)[1], now])
        return ops.take(both, order, axis=0)

    def replaced(self, store: Store, now: Tensor) -> list[Parameter]:
        """On the host, the weights whose sample `now` shows a replacement."""
        noted = store.read(self._samples)
        old = to_numpy(noted)
        if not old.any() or np.array_equal(old[1], to_numpy(now)):
            return []
        flags = to_numpy(replacement.verdicts(noted[0], noted[1], now))
        return [p for row, p in zip(self.rows, self.watched) if flags[row]]

    def follow_weights(self, store: Store) -> Tensor | None:
        """Restarts state that holds earlier positions of replaced weights.

        Returns the sample that it took, if any weight is watched.
        """
        if not self.watched:
            return None
        now = self.sample(store)
        if self.is_on_host:
            for parameter in self.replaced(store, now):
                _restart(store, parameter, True)
        else:
            noted = store.read(self._samples)
            flags = replacement.verdicts(noted[0], noted[1], now)
            for row, parameter in zip(self.rows, self.watched):
                _restart(store, parameter, flags[row])
        self._set_latest(store, now)
        return now

    def note_update(self, store: Store, has_updated: Scalar | None) -> None:
        """Samples the weights after a call, if that call has updated them.

        With `has_updated=None`, a change in the samples counts as an update.
        """
        if self.watched:
            old = store.read(self._samples)
            now = self.sample(store)
            if has_updated is None:
                has_updated = ops.any(now != old[1])
            new = ops.where(has_updated, ops.stack([old[1], now]), old)
            store.write(self._samples, new)

    def note_own_change(self, store: Store) -> None:
        """Samples weights that the optimizer has moved outside a step."""
        if self.watched:
            self._set_latest(store, self.sample(store))

    @property
    def _samples(self) -> Variable:
        return self.plan.tracking.weight_samples

    def _set_latest(self, store: Store, now: Tensor) -> None:
        before = store.read(self._samples)[0]
        store.write(self._samples, ops.stack([before, now]))

    @functools.cached_property
    def _order(self) -> tuple[int, ...]:
        count = len(self.plan.watched)
        places = {row: count + i for i, row in enumerate(self.rows)}
        return tuple(places.get(row, row) for row in range(count))


def _clock_after(
    recipe: Recipe, updates: Scalar, values: Mapping[str, Scalar]
) -> Mapping[str, Scalar]:
    try:
        return recipe.rule.clock_after(updates, Hypers(recipe.hypers(values)))
    except TypeError:  # A user's rule may only take a Python number.
        return {}


def _clock_variables(plan: Plan, recipe: Recipe) -> list[tuple[str, Variable]]:
    """The recipe's shared clock, or the clocks of each of its weights."""
    return [*recipe.clock.items()] + [
        (name, p.state[key])
        for p in plan.parameters
        if p.recipe is recipe
        for name, key in p.clock.items()
    ]


def _restart(store: Store, parameter: Parameter, flag: Scalar) -> None:
    """Zeroes the offsets, and the flags that say that a position is stored."""
    offsets = [format_.key for format_ in parameter.offset_slots]
    for key in (*offsets, keys.HAS_STARTED, keys.HAS_AVERAGE):
        if (variable := parameter.state.get(key)) is not None:
            zeros = ops.zeros(shape_of(variable), dtype_of(variable))
            if flag is not True:
                zeros = ops.where(flag, zeros, store.read(variable))
            store.write(variable, zeros)
