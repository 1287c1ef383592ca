"""Types that every part of the package shares."""

from collections.abc import Callable
from typing import Any
from typing import NamedTuple
from typing import TypeAlias
from typing import TypeVar

Tensor: TypeAlias = Any
"""A tensor of the active backend."""

Scalar: TypeAlias = Any
"""A scalar tensor, or a Python value where the backend knows it for free."""

Variable: TypeAlias = Any
"""A `keras.Variable` or a `tf.Variable`."""

Hyperparameter: TypeAlias = Any
"""A number, a scalar tensor, a `LearningRateSchedule` or a callable."""

Shape: TypeAlias = tuple[int, ...]

State: TypeAlias = dict[str, Tensor]
"""Tensors by name."""

Function = TypeVar("Function", bound=Callable[..., Any])

Coefficients: TypeAlias = tuple[tuple[float, float, float], ...]

Orthogonalize: TypeAlias = Callable[[Tensor, Coefficients, str], Tensor]


class SparseRows(NamedTuple):
    """A gradient for some rows of a table.

    It passes through `jax.jit` and `tf.function`. Rows with the same index
    are added up.

    Attributes:
        indices: Integer tensor of shape `(n,)`.
        values: Tensor of shape `(n, *table.shape[1:])`.

    Example:

    >>> table = keras.Variable(np.zeros((1000, 4), "float32"))
    >>> gradient = SparseRows([3, 3, 7], np.ones((3, 4), "float32"))
    >>> RowwiseAdagrad().apply([gradient], [table])
    """

    indices: Tensor
    values: Tensor
