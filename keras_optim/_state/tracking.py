"""What the step notes so that it can tell when a user has assigned state."""

from typing import NamedTuple

import keras

from keras_optim._contracts.primitives import SAMPLE_SIZE
from keras_optim._types import Shape
from keras_optim._types import Variable

UNKNOWN = -1
"""As `next_iteration`, it says that the clocks fit `iterations` as they are."""


class Tracking(NamedTuple):
    """The variables that `_step/assignments.py` compares with.

    Attributes:
        next_iteration: One more than the value of `iterations` that the clocks
            go with. It is never 0, unless a user has zeroed all variables.
        weight_samples: For each watched weight, `SAMPLE_SIZE` entries before
            and after its latest update, in the shape `(2, weights, entries)`.
            They are all 0 where they are not known. It is None if no weight is
            watched.
    """

    next_iteration: Variable
    weight_samples: Variable | None

    @classmethod
    def allocate(cls, watched: int, dtype: str) -> "Tracking":
        shape = (2, watched, SAMPLE_SIZE)
        return cls(
            untracked("next_iteration", (), "int", "ones"),
            untracked("weight_samples", shape, dtype) if watched else None,
        )

    @property
    def variables(self) -> list[Variable]:
        return [variable for variable in self if variable is not None]


def untracked(
    name: str, shape: Shape, dtype: str, start: str = "zeros"
) -> Variable:
    """A variable that Keras does not add to the optimizer's list by itself.

    Such variables go at the end of `optimizer.variables`, so the earlier ones
    keep the places that stores by position rely on.
    """
    return keras.Variable(
        start, shape, dtype, trainable=False, aggregation="none", name=name
    )
