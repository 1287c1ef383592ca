"""Small helpers over `keras.ops`.

They take Python values as well as tensors: an eager backend hands those out
where they cost nothing, and the helpers then skip whole passes over memory.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_optim._types import Scalar
from keras_optim._types import Shape
from keras_optim._types import Tensor

HALF_TYPES = ("bfloat16", "float16")
LARGEST = {"float16": 65504.0, "bfloat16": 2.0**128 - 2.0**120}
LARGEST |= {"float32": 2.0**128 - 2.0**104, "float64": sys.float_info.max}
EXPONENT_MASK = 0x7F800000


_name_of = functools.cache(keras.backend.standardize_dtype)


def dtype_of(x: Any) -> str:
    return _name_of(x.dtype)


def shape_of(x: Any) -> Shape:
    return tuple(x.shape)


def fits(actual: tuple[Any, ...], expected: tuple[Any, ...]) -> bool:
    """Compares shapes in which None is a size that is not known yet."""
    return len(actual) == len(expected) and all(
        a is None or b is None or a == b for a, b in zip(actual, expected)
    )


def to_numpy(x: Any) -> np.ndarray:
    return ops.convert_to_numpy(x)


def compute_dtype_of(dtype: str) -> str:
    """The type in which arithmetic on a weight of `dtype` is done."""
    return "float64" if dtype == "float64" else "float32"


def cast(x: Scalar, dtype: str) -> Scalar:
    if isinstance(x, float | int) or dtype_of(x) == dtype:
        return x
    return ops.cast(x, dtype)


def is_exactly(x: Scalar, number: float) -> bool:
    """Whether `x` is known to be `number` without reading a tensor."""
    return isinstance(x, float) and x == number


def times(x: Tensor, factor: Scalar) -> Tensor:
    return x if is_exactly(factor, 1.0) else x * factor


def where(condition: Tensor, x: Scalar, y: Scalar) -> Tensor:
    """`ops.where`, with a Python float in the type of the other value."""
    return ops.where(condition, _like(x, y), _like(y, x))


def clip(x: Tensor, low: Scalar, high: Scalar) -> Tensor:
    """`ops.clip`, with Python floats in the type of `x`."""
    return ops.clip(x, _like(low, x), _like(high, x))


def _like(x: Scalar, other: Scalar) -> Scalar:
    """Keras would convert a Python float to `floatx`, which may be 16 bits."""
    if not isinstance(x, float):
        return x
    dtype = "float32" if isinstance(other, float) else dtype_of(other)
    return ops.convert_to_tensor(x, dtype)


def maximum(x: Tensor, y: Scalar) -> Tensor:
    """`ops.maximum`, which some versions of Keras compute in 32 bits.

    Example:

    >>> float(rules.maximum(keras.ops.ones(()), 2.0))
    2.0
    """
    if isinstance(x, float) and isinstance(y, float):
        return y if x < y else x
    return where(x < y, y, x)


def saturate(x: Tensor) -> Tensor:
    """Clips values that have overflowed back into the range of the state.

    Example:

    >>> bool(keras.ops.isfinite(rules.saturate(keras.ops.ones(()) / 0)))
    True
    """
    largest = 1e300 if dtype_of(x) == "float64" else 1e38
    return clip(x, -largest, largest)


def norm(x: Tensor) -> Tensor:
    """The L2 norm of all entries. In float32 it saturates at 1e19.

    Example:

    >>> float(rules.norm(keras.ops.ones((2, 2))))
    2.0
    """
    return ops.sqrt(saturate(ops.sum(x * x)))


def branch(
    flag: Scalar, if_true: Callable[[], Any], if_false: Callable[[], Any]
) -> Any:
    """Calls one of two functions, by a boolean that `Rule.tick` returned.

    Example:

    >>> rules.branch(True, lambda: 1, lambda: 2)
    1
    """
    if isinstance(flag, bool):
        return if_true() if flag else if_false()
    return ops.cond(flag, if_true, if_false)


def per_row(vector: Tensor, like: Tensor) -> Tensor:
    """Shapes one value per row so that it broadcasts against `like`."""
    missing = len(like.shape) - len(vector.shape)
    return vector[(..., *[None] * missing)] if missing else vector


def reduce_rows(reduce: Callable[..., Tensor], x: Tensor) -> Tensor:
    """One value per row. Each entry of a vector is a row."""
    axes = tuple(range(1, len(x.shape)))
    return reduce(x, axis=axes) if axes else x


def view(x: Tensor, dtype: str) -> Tensor:
    """Reinterprets the bits of `x` as a type of the same width."""
    if len(x.shape):
        return ops.view(x, dtype)
    return ops.view(x[None], dtype)[0]


def floor_power_of_two(x: Tensor) -> Tensor:
    """The largest power of two that is at most `abs(x)`, for float32."""
    return view(view(x, "int32") & EXPONENT_MASK, "float32")
