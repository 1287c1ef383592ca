"""The moving average of the weights. It knows nothing of the rules."""

import dataclasses
from collections.abc import Iterable

from keras import ops

from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.rule import Scope
from keras_optim._state import formats
from keras_optim._state.keys import AVERAGE
from keras_optim._state.keys import HAS_AVERAGE
from keras_optim._state.keys import REMAINDER
from keras_optim._state.keys import WEIGHT
from keras_optim._state.parameter import Parameter
from keras_optim._step.passes import Pass
from keras_optim._tensors import LARGEST
from keras_optim._tensors import cast
from keras_optim._tensors import clip
from keras_optim._types import State
from keras_optim._types import Tensor

KEYS = (AVERAGE, HAS_AVERAGE)


@dataclasses.dataclass(frozen=True, eq=False)
class Average(Pass):
    """Moves the average, for weights whose update does not do that."""

    takes_gradient = False

    def __call__(
        self, stored: State, gradient: Gradient, scalars: Scalars
    ) -> State:
        weight = formats.decode_weight(stored)
        return blended(self.parameter, stored, weight, scalars)

    @property
    def scope(self) -> Scope:
        return "entry"

    def _keys(self) -> Iterable[str]:
        return WEIGHT, REMAINDER, *KEYS


@dataclasses.dataclass(frozen=True, eq=False)
class Overwrite(Average):
    """Makes the weight its average."""

    def __call__(
        self, stored: State, gradient: Gradient, scalars: Scalars
    ) -> State:
        return self.parameter.encode_weight(current(stored), scalars.step)


def blended(
    parameter: Parameter, stored: State, weight: Tensor, scalars: Scalars
) -> State:
    """Moves the average towards `weight`. The first time, it is a copy."""
    flag = stored[HAS_AVERAGE]
    momentum = scalars.ema_momentum * cast(flag > 0, parameter.compute_dtype)
    if parameter.is_overwritten:
        momentum = 0 * momentum
    blend = momentum * stored[AVERAGE] + (1 - momentum) * weight
    # Rounding can lift a blend of two huge values to infinity.
    largest = LARGEST[parameter.compute_dtype]
    return {
        AVERAGE: clip(blend, -largest, largest),
        HAS_AVERAGE: ops.ones_like(flag),
    }


def current(stored: State) -> Tensor:
    """The average, or the weight if there is no average yet."""
    return ops.where(
        stored[HAS_AVERAGE] > 0, stored[AVERAGE], formats.decode_weight(stored)
    )
