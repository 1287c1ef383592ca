"""The weights to evaluate with, outside a step."""

import contextlib
import zlib
from collections.abc import Iterable
from collections.abc import Iterator
from collections.abc import Mapping

import keras
import numpy as np
from keras import ops

from keras_optim._backends import BACKEND
from keras_optim._base.runner import Runner
from keras_optim._compat.internals import precision
from keras_optim._compression import halves
from keras_optim._contracts.rule import RULES
from keras_optim._contracts.rule import Hypers
from keras_optim._contracts.rule import Rule
from keras_optim._contracts.store import Store
from keras_optim._state import formats
from keras_optim._state.keys import AVERAGE
from keras_optim._state.keys import HAS_AVERAGE
from keras_optim._state.keys import WEIGHT
from keras_optim._state.parameter import Parameter
from keras_optim._state.plan import Plan
from keras_optim._step import average
from keras_optim._step.update import Update
from keras_optim._tensors import cast
from keras_optim._tensors import to_numpy
from keras_optim._types import Scalar
from keras_optim._types import State
from keras_optim._types import Tensor
from keras_optim._types import Variable

_NO_STEPS = (
    "No step can be taken inside `averaged_weights()`: it would be lost when "
    "the weights come back."
)


class Averaging:
    """Moves one optimizer's weights between training and evaluation.

    Attributes:
        runner: The optimizer's runner. It is None before build, and the
            methods then do nothing.
        is_swapped: Whether `averaged_weights()` is open.
    """

    def __init__(self) -> None:
        self.runner: Runner | None = None
        self.is_swapped = False

    def check_can_step(self) -> None:
        if self.is_swapped:
            raise RuntimeError(_NO_STEPS)

    @contextlib.contextmanager
    def swapped_in(self, is_enabled: bool) -> Iterator[None]:
        """The body of `Optimizer.averaged_weights`."""
        if not is_enabled:
            raise ValueError(
                "`averaged_weights()` needs an optimizer that averages. "
                "Received: use_ema=False"
            )
        if self.runner is None:
            yield
            return
        self._follow_weights()
        plan = self.runner.plan
        values = {} if plan.use_ema else self.runner.values()
        was_swapped, self.is_swapped = self.is_swapped, True
        try:
            with _swapped_in(BACKEND.store(), plan, values):
                yield
        finally:
            self.is_swapped = was_swapped

    def finalize(self, indices: Iterable[int | None]) -> None:
        """Under `use_ema`, replaces these weights with their averages."""
        if self.runner is not None and self.runner.plan.use_ema:
            self._follow_weights()
            for index in indices:
                if index is not None:
                    _overwrite(
                        BACKEND.store(), self.runner.plan.parameters[index]
                    )
            self._note_own_change()

    def variables_to_swap(self) -> list[Variable]:
        """Each weight's average, for Keras's `SwapEMAWeights`."""
        parameters = self.runner.plan.parameters if self.runner else []
        return [_to_swap(BACKEND.store(), p) for p in parameters]

    def move(self, to_evaluation: bool) -> None:
        """Moves the weights to the point of evaluation, or back to training.

        The state records which of the two the model holds.
        """
        if self.runner is None:
            return
        plan, store = self.runner.plan, BACKEND.store()
        self._follow_weights()
        with precision(plan.dtype):
            if not plan.use_ema:
                _move(store, plan, self.runner.values(), to_evaluation)
            for p in plan.parameters if plan.use_ema else ():
                (_to_average if to_evaluation else _to_training)(store, p)
        self._note_own_change()

    def _follow_weights(self) -> None:
        """An average must not outlive weights that the user has replaced."""
        if self.runner and not self.is_swapped:
            self.runner.follow_weights()

    def _note_own_change(self) -> None:
        if self.runner and not self.is_swapped:
            self.runner.note_own_change()


def is_enabled(use_ema: bool, rule_names: Iterable[str]) -> bool:
    """Whether such an optimizer has other weights to evaluate with."""
    return use_ema or any(
        RULES[name].evaluation_weight is not Rule.evaluation_weight
        for name in rule_names
    )


@contextlib.contextmanager
def _swapped_in(
    store: Store, plan: Plan, values: Mapping[str, Scalar]
) -> Iterator[None]:
    """Holds the evaluation weights in the model for the block."""
    parameters = [p for p in plan.parameters if not p.is_frozen]
    originals = [ops.copy(store.read(p.weight)) for p in parameters]
    calls = int(to_numpy(plan.counters.iterations))
    try:
        for parameter in parameters:
            if not parameter.is_overwritten:
                point = _evaluation_point(store, parameter, plan, values)
                store.write(
                    parameter.weight, parameter.encode_weight(point)[WEIGHT]
                )
        yield
    finally:
        for parameter, original in zip(parameters, originals):
            store.write(parameter.weight, original)
    # A step that was compiled earlier never reaches `check_can_step`, so it can
    # only be noticed afterwards.
    if int(to_numpy(plan.counters.iterations)) != calls:
        raise RuntimeError(
            f"{_NO_STEPS} The weights are those from before the block, but the "
            "optimizer's state has moved on."
        )


def _overwrite(store: Store, parameter: Parameter) -> None:
    """Makes the weight its average."""
    if not parameter.is_overwritten:
        weight = average.current(_stored(store, parameter))
        parameter.write(store, parameter.encode_weight(weight))


def _to_swap(store: Store, parameter: Parameter) -> Variable:
    """A variable with the average, or with the weight if it has none yet."""
    value_of = formats.decode_weight if parameter.is_frozen else average.current
    value = ops.copy(value_of(_stored(store, parameter)))
    if _flag(store, parameter) < 0:
        # The average's own variable holds the training weight at present.
        return keras.Variable(value, trainable=False, name=AVERAGE)
    store.write(parameter.state[AVERAGE], value)
    return parameter.state[AVERAGE]


def _to_average(store: Store, parameter: Parameter) -> None:
    """Exchanges the weight and its average, so that any checkpoint has both.

    `HAS_AVERAGE` is then negative, which all other code reads as "the average
    is the weight". So if a step comes before `_to_training`, training goes on
    from the average, as in Keras.
    """
    is_moved = not (parameter.is_frozen or parameter.is_overwritten)
    if is_moved and _flag(store, parameter) > 0:
        _exchange(store, parameter)
        BACKEND.assign(parameter.state[HAS_AVERAGE], _checksum(parameter))


def _to_training(store: Store, parameter: Parameter) -> None:
    """Undoes `_to_average`, unless the weight has been set or frozen since."""
    if (flag := _flag(store, parameter)) < 0:
        is_intact = not parameter.is_frozen and flag == _checksum(parameter)
        if is_intact:
            _exchange(store, parameter)
        BACKEND.assign(parameter.state[HAS_AVERAGE], int(is_intact))


def _exchange(store: Store, parameter: Parameter) -> None:
    """Swaps a weight and its average. For 16-bit weights that is exact too."""
    stored = _stored(store, parameter)
    weight, other = map(
        ops.copy, (formats.decode_weight(stored), stored[AVERAGE])
    )
    new = parameter.encode_weight(other)
    if parameter.rounding == "stochastic":
        # This rounding has no variable for the average's remainder. The weight
        # fills only half of the average's float32, so the remainder goes there.
        remainder = halves.split(other, parameter.dtype)[1]
        weight = halves.joined(stored[WEIGHT], remainder)
    parameter.write(store, new | {AVERAGE: weight})


def _flag(store: Store, parameter: Parameter) -> int:
    return int(to_numpy(store.read(parameter.state[HAS_AVERAGE])))


def _checksum(parameter: Parameter) -> int:
    """A checksum of the weight: a negative int32, alike on every backend."""
    values = np.ascontiguousarray(BACKEND.to_host(parameter.weight))
    return -1 - zlib.crc32(values.reshape(-1).view("uint8").data) // 2


def _move(
    store: Store, plan: Plan, values: Mapping[str, Scalar], to_evaluation: bool
) -> None:
    for recipe in plan.recipes.values():
        flag = recipe.clock.get("at_evaluation")
        if flag is None or bool(to_numpy(flag)) == to_evaluation:
            continue
        rule = recipe.rule
        point = (
            rule.evaluation_weight if to_evaluation else rule.training_weight
        )
        for p in plan.parameters:
            if p.recipe is recipe and not p.is_frozen:
                weight = point(*_as_rule_sees(store, p, plan, values))
                weight = (
                    Update(p, plan).constrained(weight)
                    if to_evaluation
                    else weight
                )
                p.write(store, p.encode_weight(weight))
        BACKEND.assign(flag, float(to_evaluation))


def _evaluation_point(
    store: Store,
    parameter: Parameter,
    plan: Plan,
    values: Mapping[str, Scalar],
) -> Tensor:
    if plan.use_ema:
        return average.current(_stored(store, parameter))
    seen = _as_rule_sees(store, parameter, plan, values)
    point = parameter.rule.evaluation_weight(*seen)
    if type(parameter.rule).evaluation_weight is Rule.evaluation_weight:
        return point
    return Update(parameter, plan).constrained(point)


def _as_rule_sees(
    store: Store,
    parameter: Parameter,
    plan: Plan,
    values: Mapping[str, Scalar],
) -> tuple[Tensor, State, Hypers]:
    stored = _stored(store, parameter)
    clock = {k: store.read(v) for k, v in parameter.recipe.clock.items()}
    clock |= {name: stored[key] for name, key in parameter.clock.items()}
    hyper = parameter.recipe.hypers(values) | clock
    return (
        formats.decode_weight(stored),
        Update(parameter, plan).decoded(stored),
        Hypers({k: cast(x, parameter.compute_dtype) for k, x in hyper.items()}),
    )


def _stored(store: Store, parameter: Parameter) -> State:
    return parameter.read(store, (WEIGHT, *parameter.state))
