"""Sparse gradients: checking indices, adding duplicates, touched rows.

Shapes never depend on the indices' values, so all of this compiles.
"""

from typing import NamedTuple

from keras import ops

from keras_optim._backends import BACKEND
from keras_optim._contracts.store import Store
from keras_optim._tensors import cast
from keras_optim._tensors import reduce_rows
from keras_optim._types import SparseRows
from keras_optim._types import Tensor


class Gradient(NamedTuple):
    """A gradient as the step sees it.

    Attributes:
        values: For the whole weight, or for `rows`.
        touched: For a lazy rule, which rows of `values` count.
        rows: The table's row for each row of `values`. Padding, which is not
            touched, repeats the first.
    """

    values: Tensor
    touched: Tensor | None = None
    rows: Tensor | None = None

    def gathered(self, store: Store) -> "Gradient":
        """All of a sharded gradient. Call this no sooner than it is needed."""
        if not store.is_sharded:
            return self
        return self._replace(values=BACKEND.whole(self.values))


def in_range(gradient: SparseRows, count: int) -> Tensor:
    return ops.all((gradient.indices >= 0) & (gradient.indices < count))


def sanitize(gradient: SparseRows, count: int, dtype: str) -> SparseRows:
    """Pads to a length worth compiling for; `count` marks what to ignore."""
    indices = gradient.indices
    is_valid = (indices >= 0) & (indices < count)
    indices = ops.where(is_valid, cast(indices, "int32"), count)
    return BACKEND.pad(SparseRows(indices, cast(gradient.values, dtype)), count)


def densify(gradient: SparseRows, count: int, lazy: bool) -> Gradient:
    """The equal dense gradient of a sanitised one."""
    indices, values = gradient
    is_listed = indices < count
    indices = ops.minimum(indices, count - 1)
    dense = BACKEND.sum_rows(values, indices, count)
    if not lazy:
        return Gradient(dense)
    listings = BACKEND.sum_rows(cast(is_listed, "int32"), indices, count)
    return Gradient(dense, listings > 0)


def merge_duplicates(gradient: SparseRows, count: int) -> Gradient:
    """Adds up the rows of a sanitised gradient that share an index."""
    size = ops.shape(gradient.indices)[0]
    order = ops.argsort(gradient.indices)
    indices = ops.take(gradient.indices, order, axis=0)
    previous = ops.concatenate([indices[:1] - 1, indices[:-1]])
    is_first = cast(indices != previous, "int32")
    place = cast(ops.cumsum(is_first), "int32") - 1
    values = ops.take(gradient.values, order, axis=0)
    rows = BACKEND.sum_rows(indices * is_first, place, size)
    touched = (ops.arange(size, dtype="int32") <= place[-1]) & (rows < count)
    rows = ops.where(touched, rows, ops.minimum(rows[0], count - 1))
    return Gradient(BACKEND.sum_rows(values, place, size), touched, rows)


def nonzero_rows(dense: Tensor) -> Tensor:
    # Comparing each entry would take scratch memory in the table's shape. With
    # a maximum of 0 nothing cancels in the sum, which also shows the NaN that
    # XLA's maximum may drop.
    peak, total = reduce_rows(ops.max, dense), reduce_rows(ops.sum, dense)
    return (peak != 0) | (total != 0)


def agree_on_padding(new_rows: Tensor, touched: Tensor) -> Tensor:
    """Gives padding the first row's value, as it has the first row's index."""
    places = ops.arange(ops.shape(touched)[0], dtype="int32")
    return ops.take(new_rows, places * cast(touched, "int32"), axis=0)
