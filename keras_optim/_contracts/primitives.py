"""Operations on tensors whose best form depends on the backend."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_optim._contracts.kernel import Gradient
from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._tensors import shape_of
from keras_optim._types import Shape
from keras_optim._types import SparseRows
from keras_optim._types import Tensor

SAMPLE_SIZE = 32
"""The entries of a weight that are compared to see whether it was replaced."""


class Primitives:
    """The defaults, in `keras.ops`. Each backend has a subclass."""

    rows_stand_for_dense = False
    """Whether lookups give sparse gradients where other backends give dense."""

    def constants(self, numbers: tuple[float, ...], like: Tensor) -> Tensor:
        """A constant vector in the type of `like`, made only once."""
        return np.array(numbers, dtype_of(like))

    def once(self, x: Tensor) -> Tensor:
        """See `rules.once`."""
        return x

    def after(self, x: Tensor, earlier: Tensor) -> Tensor:
        """`x`, but a compiler has to compute all of `earlier` before it."""
        return x

    def matmul(self, x: Tensor, y: Tensor) -> Tensor:
        """See `rules.matmul`."""
        return x @ y

    def is_dense(self, gradient: Any) -> bool:
        return isinstance(gradient, np.ndarray)

    def dense(self, gradient: Any, dtype: str) -> Tensor:
        return ops.convert_to_tensor(gradient, dtype, sparse=False)

    def rows(self, gradient: Any) -> SparseRows | None:
        """The rows of a gradient in the backend's own sparse form, or None."""
        return None

    def indices(self, indices: Any) -> Tensor:
        """The indices as a tensor, without letting large ones wrap around."""
        if ops.is_tensor(indices):
            return indices
        array = np.asarray(indices)
        if array.dtype.kind in "iu" or not array.size:
            array = np.clip(array.astype("int64"), -1, 2**31 - 1).astype(
                "int32"
            )
        return ops.convert_to_tensor(array)

    def pad(self, gradient: SparseRows, filler: int) -> SparseRows:
        """Appends zero rows with the index `filler`, at least to length 1."""
        indices, values = gradient
        if indices.shape[0]:
            return gradient
        return SparseRows(
            ops.full((1,), filler, "int32"),
            ops.zeros((1, *values.shape[1:]), dtype_of(values)),
        )

    def merge_rows(self, gradient: SparseRows, count: int) -> Gradient | None:
        """Adds up rows with one index, if the backend allows dynamic shapes."""
        return None

    def sum_rows(self, values: Tensor, places: Tensor, count: int) -> Tensor:
        """Adds each row of `values` into its place among `count` rows."""
        return ops.segment_sum(values, places, count)

    def sample(self, tensors: Sequence[Tensor], dtype: str) -> Tensor:
        """A row for each tensor, with its entries at `sample_places`."""
        rows = [
            ops.take(ops.reshape(x, (-1,)), sample_places(shape_of(x)))
            for x in tensors
        ]
        return ops.stack([cast(row, dtype) for row in rows])


def sample_stride(shape: Shape) -> int:
    """The distance between sampled entries. It does not repeat a column."""
    size = math.prod(shape)
    stride = max(size // SAMPLE_SIZE, 1)
    while math.gcd(stride, size) > 1:
        stride -= 1
    return stride


def sample_places(shape: Shape) -> np.ndarray:
    """Evenly spaced places in the flat tensor. A small one repeats them."""
    places = np.arange(SAMPLE_SIZE) * sample_stride(shape) % math.prod(shape)
    return places.astype("int32" if places.max() < 2**31 else "int64")
