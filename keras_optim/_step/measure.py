"""Gradient norms, which double as the check for values that are not finite."""

import dataclasses
from collections.abc import Iterable

from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.rule import Scope
from keras_optim._state.keys import ACCUMULATOR
from keras_optim._state.keys import REMAINDER
from keras_optim._state.keys import WEIGHT
from keras_optim._step import accumulate
from keras_optim._step import clip
from keras_optim._step import sparse
from keras_optim._step.passes import Pass
from keras_optim._types import State

MEASURED, NORMS = "result.measured", "result.norms"


@dataclasses.dataclass(frozen=True, eq=False)
class Measure(Pass):
    """Returns the tensor whose norm is wanted, which is the raw gradient.

    Subclasses measure other tensors.
    """

    def __call__(
        self, stored: State, gradient: Gradient, scalars: Scalars
    ) -> State:
        return {MEASURED: gradient.values}

    @property
    def scope(self) -> Scope:
        return "entry"


@dataclasses.dataclass(frozen=True, eq=False)
class MeasureSums(Measure):
    """Measures the sum of the gradients over the micro-batches."""

    def __call__(
        self, stored: State, gradient: Gradient, scalars: Scalars
    ) -> State:
        return {MEASURED: stored[ACCUMULATOR]}

    def _keys(self) -> Iterable[str]:
        return [ACCUMULATOR]


@dataclasses.dataclass(frozen=True, eq=False)
class MeasureDecayed(Measure):
    """Measures the scaled gradient plus its coupled decay."""

    def __call__(
        self, stored: State, gradient: Gradient, scalars: Scalars
    ) -> State:
        parameter = self.parameter
        gradient = accumulate.total(stored, gradient)
        if parameter.is_overwritten:
            return {MEASURED: gradient.values}
        if parameter.rule.lazy:
            gradient = sparse.with_touched(gradient)
        mode = "decay_then_clip"
        values = clip.conditioned(parameter, mode, stored, gradient, scalars)
        return {MEASURED: values}

    @property
    def scope(self) -> Scope:
        return "row" if self.parameter.rule.lazy else "entry"

    def _keys(self) -> Iterable[str]:
        return WEIGHT, REMAINDER, *accumulate.KEYS
