"""What the step notes of each gradient. No file holds it."""

from typing import NamedTuple

import numpy as np

from keras_optim._state.tracking import untracked
from keras_optim._tensors import to_numpy
from keras_optim._types import Variable

# These stand for norms that are not finite. Users and tools check that all of a
# run's variables are finite, so none may hold NaN or infinity.
NAN, INFINITY = -1.0, -2.0


class Statistics(NamedTuple):
    """Vectors with an entry for each weight.

    Attributes:
        gradient_norms: The norms at the last call, or `NAN` or `INFINITY`.
        nonfinite_steps: How many calls there were in which the gradient could
            not be used.
    """

    gradient_norms: Variable
    nonfinite_steps: Variable

    @classmethod
    def allocate(cls, count: int, dtype: str) -> "Statistics":
        return cls(
            untracked("gradient_norms", (count,), dtype),
            untracked("nonfinite_steps", (count,), "int"),
        )

    def norms(self) -> np.ndarray:
        stored = to_numpy(self.gradient_norms).astype("float64")
        return np.select(
            [stored == NAN, stored == INFINITY], [np.nan, np.inf], stored
        )

    def counts(self) -> np.ndarray:
        return np.array(to_numpy(self.nonfinite_steps))
