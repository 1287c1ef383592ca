"""Gradient accumulation: sums over the micro-batches of one update."""

import dataclasses
from collections.abc import Iterable

from keras import ops

from keras_optim._compression import halves
from keras_optim._compression.dithering import Noise
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.rule import Scope
from keras_optim._contracts.store import Store
from keras_optim._state.keys import ACCUMULATOR
from keras_optim._state.keys import TOUCHED
from keras_optim._state.parameter import Parameter
from keras_optim._step import sparse
from keras_optim._step.passes import Pass
from keras_optim._tensors import cast
from keras_optim._tensors import maximum
from keras_optim._tensors import times
from keras_optim._types import Scalar
from keras_optim._types import State

KEYS = (ACCUMULATOR, TOUCHED)


@dataclasses.dataclass(frozen=True, eq=False)
class Accumulate(Pass):
    """Adds a micro-batch's gradient to the sums.

    Here `scalars.step` counts micro-batches, because each needs its own noise
    for stochastic rounding.
    """

    def __call__(
        self, stored: State, gradient: Gradient, scalars: Scalars
    ) -> State:
        parameter, total = self.parameter, stored[ACCUMULATOR]
        values = cast(gradient.values, parameter.compute_dtype)
        if parameter.is_overwritten:  # float8 statistics are running maxima.
            return {ACCUMULATOR: maximum(total, values)}
        total = cast(total, parameter.compute_dtype)
        total = total + times(values, scalars.scale)
        if parameter.sums_dtype == "bfloat16":
            noise = Noise.like(
                total, scalars.step, 0, None, parameter.first_row
            )
            total = halves.rounded(total, "bfloat16", noise)
        new = {ACCUMULATOR: total}
        if parameter.rule.lazy:
            touched = sparse.with_touched(gradient).touched
            new[TOUCHED] = stored[TOUCHED] | cast(touched, "uint8")
        return new

    @property
    def scope(self) -> Scope:
        return "row" if self.parameter.rule.lazy else "entry"

    def _keys(self) -> Iterable[str]:
        return KEYS


def total(stored: State, gradient: Gradient) -> Gradient:
    """The gradient of the whole update: the sums, if there are any."""
    if ACCUMULATOR not in stored:
        return gradient
    touched = cast(stored[TOUCHED], "int32") > 0 if TOUCHED in stored else None
    return gradient._replace(values=stored[ACCUMULATOR], touched=touched)


def cleared(stored: State) -> State:
    return {key: ops.zeros_like(stored[key]) for key in KEYS if key in stored}


def is_pending(store: Store, parameter: Parameter) -> Scalar:
    """Whether an earlier micro-batch of this update had a gradient."""
    key = TOUCHED if parameter.rule.lazy else ACCUMULATOR
    return ops.any(cast(store.read(parameter.state[key]) != 0, "bool"))
