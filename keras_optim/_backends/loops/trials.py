"""The verdict on the trial of a generated kernel."""

import math
from collections.abc import Callable

import numpy as np

from keras_optim._linalg.newton_schulz import WrongResult
from keras_optim._types import Tensor

# A fused multiply-add may tip a value over the edge between two codes.
_STRAY_SHARE = 2e-3
_TOLERANCES = {"bfloat16": 2.0**-7, "float16": 2.0**-10}


def compare(
    key: str,
    dtype: str,
    actual: Tensor,
    expected: Tensor,
    isclose: Callable[..., Tensor] = np.isclose,
) -> None:
    """Takes values in float64, which are stored as `dtype`."""
    tolerance = _TOLERANCES.get(dtype, 1e-4)
    is_close = isclose(actual, expected, tolerance, 1e-5, equal_nan=True)
    strays, size = int((~is_close).sum()), math.prod(is_close.shape)
    if strays > _STRAY_SHARE * size:
        raise WrongResult(f"{strays} of {size} values of `{key}` are off")
