"""The numbers that a class chooses for each weight, from a look at them all."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from collections.abc import Sequence

import numpy as np

from keras_optim._backends import BACKEND
from keras_optim._base.descriptions import owner_of
from keras_optim._base.runner import Runner
from keras_optim._routing.weight import Weight
from keras_optim._state.parameter import Parameter
from keras_optim._tensors import to_numpy
from keras_optim._types import Variable

# Users take a step or two to build a model, and then load its weights. Later, a
# replacement is taken for a return to an earlier point of the same run.
_TRIAL_UPDATES = 10


class Survey:
    """Fills the slots whose `initial` is `"build"`, by `initial_state`.

    Keras often builds an optimizer before the weights are loaded: `load_model`
    and `evaluate` do. So the choice is made again if the weights have changed
    when training starts.

    Args:
        runner: The built optimizer's runner.
        weights: What `initial_state` is told of the weights.
        is_restored: Whether the arguments come from a saved run. They then
            cannot overrule its state.
    """

    def __init__(
        self, runner: Runner, weights: Sequence[Weight], is_restored: bool
    ) -> None:
        self.runner, self.weights = runner, weights
        self.is_restored, self._has_warned = is_restored, False
        self._is_open = True
        self._versions: object = None
        self._seen: np.ndarray | None = None

    def begin(self) -> None:
        """Takes a last look before the first step."""
        self.review()
        self._versions = None  # torch does not count writes through `data`.
        self.refresh()

    def refresh(self) -> None:
        """Chooses again for weights that were set before the run got going."""
        if not self._can_look():
            return
        plan, on_host = self.runner.plan, self.runner.on_host()
        on_host.refill_chosen(BACKEND.store())
        calls = _number(plan.counters.iterations) if self._is_open else 0
        micro_batches = plan.gradient_accumulation_steps or 1
        self._is_open &= calls <= _TRIAL_UPDATES * micro_batches
        if not self._is_open or (now := self._new_sample()) is None:
            return
        replaced = on_host.replaced(BACKEND.store(), now)
        self._choose(
            [p for p in self._parameters if p in replaced or not self._ran(p)]
        )

    def review(self) -> None:
        """Takes up numbers that were loaded, and fills in the others."""
        if not self._can_look():
            return
        self.runner.on_host().refill_chosen(BACKEND.store())
        unfit = []
        for p in self._parameters:
            p.chosen = {name: _number(v) for name, v in p.chosen_slots.items()}
            is_accepted = self.is_restored or owner_of(p.route).accepts_state(
                self.weights[p.index], p.chosen, p.recipe.options
            )
            if not (any(p.chosen.values()) and is_accepted):
                unfit.append(p)
        if self._seen is None or len(unfit) == len(self._parameters):
            self._new_sample()
            unfit += [p for p in self._parameters if not self._ran(p)]
        self._choose(unfit)

    def reopen(self, keeps_choice: bool) -> None:
        """Call it after a load, or with `keeps_choice` after a reset."""
        self._is_open = True
        if keeps_choice and self._can_look():
            self.runner.on_host().refill_chosen(BACKEND.store(), True)
            self._new_sample()
        else:
            self.review()

    def warn(self) -> None:
        """Says, once, what a class makes of its rule's clock."""
        parameters = self.runner.plan.parameters
        for p in {p.recipe.name: p for p in parameters}.values():
            clock = {name: _number(x) for name, x in p.recipe.clock.items()}
            message = owner_of(p.route).warning_for(clock, p.recipe.options)
            if message and not self._has_warned:
                self._has_warned = True
                warnings.warn(message, stacklevel=4)

    @functools.cached_property
    def _parameters(self) -> list[Parameter]:
        return [p for p in self.runner.plan.parameters if p.chosen_slots]

    def _can_look(self) -> bool:
        """False while a trainer or a trace holds the variables' values."""
        if not self._parameters:
            return False
        weights = (p.weight for p in self.runner.plan.parameters)
        iterations = self.runner.plan.counters.iterations
        return all(map(BACKEND.is_readable, (iterations, *weights)))

    def _new_sample(self) -> np.ndarray | None:
        """A sample of the weights, if it differs from the one seen last."""
        on_host = self.runner.on_host()
        weights = [p.weight for p in on_host.watched]
        # Sampling sharded weights takes every process, so avoid it if possible.
        versions = BACKEND.versions(weights)
        if not weights or (versions is not None and versions == self._versions):
            return None
        if not all(map(BACKEND.is_initialized, weights)):
            return None
        now = on_host.sample(BACKEND.store())
        seen, self._seen, self._versions = self._seen, to_numpy(now), versions
        is_same = seen is not None and np.array_equal(seen, self._seen, True)
        return None if is_same else now

    def _ran(self, parameter: Parameter) -> bool:
        """Whether the weight's state is that of a run under way.

        The clock tells that best, as `iterations` may come from a file whose
        other state did not fit.
        """
        if not (clock := parameter.recipe.clock):
            return _number(self.runner.plan.counters.iterations) > 0
        starts = parameter.rule.clock
        return any(_number(x) != starts[name] for name, x in clock.items())

    def _choose(self, parameters: Sequence[Parameter]) -> None:
        weights = [
            dataclasses.replace(
                x, read=functools.partial(BACKEND.to_host, p.weight)
            )
            for x, p in zip(self.weights, self.runner.plan.parameters)
        ]
        chosen: dict[object, Sequence[Mapping[str, float]]] = {}
        for p in dict.fromkeys(parameters):
            choose = owner_of(p.route).initial_state
            # Rules of one class, under the same groups, share one answer.
            key = choose.__func__, p.route.option_groups
            if key not in chosen:
                chosen[key] = choose(weights, p.recipe.options)
            _fill(p, chosen[key][p.index])


def _fill(parameter: Parameter, numbers: Mapping[str, float]) -> None:
    slots = parameter.chosen_slots
    values = {name: numbers.get(name, np.nan) for name in slots}
    if not (any(values.values()) and np.isfinite([*values.values()]).all()):
        raise ValueError(
            f"`initial_state` must give '{parameter.route.path}' a finite "
            f"number for each of {sorted(slots)}, and not all of them may be "
            f"0. Received: {dict(numbers)}"
        )
    parameter.chosen = {name: float(x) for name, x in values.items()}
    for name, variable in slots.items():
        BACKEND.assign(variable, np.asarray(values[name], "float64"))


def _number(variable: Variable) -> float:
    return float(BACKEND.to_host(variable))
