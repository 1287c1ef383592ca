"""Updates SFP state on a GPU without holding it in float32.

A row's codes need the row's scale, which depends on all its new values. XLA
would therefore store those values, find their peak, and read them again: 24
bytes of traffic for each weight under Adam. Here the rule runs twice instead.
The first run keeps one byte of each value, which is enough to find the scale.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from keras import ops

from keras_optim._compression import dithering
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Scalars
from keras_optim._state.formats import NEXT_SCALE
from keras_optim._state.formats import Format
from keras_optim._state.keys import SCALE
from keras_optim._step.passes import Pass
from keras_optim._step.update import Update
from keras_optim._tensors import cast
from keras_optim._types import State


def suits(pass_: Pass) -> bool:
    """Whether `pass_` writes SFP codes, and is cheap enough to run twice."""
    if type(pass_) is not Update or pass_.scope != "entry":
        return False
    return bool(_coded(pass_))


def update_in_two_runs(
    update: Update,
    barrier: Callable[[Any], Any],
    stored: State,
    gradient: Gradient,
    scalars: Scalars,
) -> State:
    """Returns what `update` returns."""
    coded = _coded(update)
    first = _Exponents(update.parameter, update.plan)(stored, gradient, scalars)
    exponents = ops.stack(barrier([first[f.key] for f in coded]))
    start = 2 if coded[0].scales == "row" else 1
    axes = tuple(range(start, len(exponents.shape)))
    scales = dithering.scale_of(ops.max(cast(exponents, "int32"), axes))
    stored = dict(stored)
    for i, format_ in enumerate(coded):
        stored[format_.key + NEXT_SCALE] = scales[i]
        # XLA cannot tell that this adds zero. If it could, it would merge the
        # two runs, and store the float32 values after all.
        key = format_.key + SCALE
        stored[key] = stored[key] + 0 * ops.minimum(scales[i], 1.0)
    return update(stored, gradient, scalars)


@dataclasses.dataclass(frozen=True, eq=False)
class _Exponents(Update):
    """Returns the exponent of each value's own scale, in place of its code."""

    def encoded(
        self, stored: State, state: State, gradient: Gradient, scalars: Scalars
    ) -> State:
        super().encoded(stored, state, gradient, scalars)  # Checks the slots.
        return {
            format_.key: dithering.scale_exponents(
                cast(state[name], "float32"), format_.is_root
            )
            for name, format_ in self.slots.items()
            if format_.dtype == "uint8"
        }


def _coded(update: Update) -> list[Format]:
    return [f for f in update.slots.values() if f.dtype == "uint8"]
