"""Operations for rules whose best form depends on the backend."""

from keras_optim._backends import BACKEND
from keras_optim._types import Tensor


def once(x: Tensor) -> Tensor:
    """Returns `x`, and has XLA compute it only once for all its uses.

    On a CPU, XLA has a loop for each result, and repeats shared work in each.

    Example:

    >>> float(rules.once(keras.ops.ones(())))
    1.0
    """
    return BACKEND.primitives.once(x)


def matmul(x: Tensor, y: Tensor) -> Tensor:
    """`x @ y` at the full precision of their type.

    On a GPU, TensorFlow's own product rounds float32 factors to 11 bits.

    Example:

    >>> ones = keras.ops.ones((2, 2))
    >>> float(rules.matmul(ones, ones)[0, 0])
    2.0
    """
    return BACKEND.primitives.matmul(x, y)
