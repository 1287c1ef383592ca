"""Sparse gradients: checking indices, adding duplicates, touched rows.

Shapes never depend on the indices' values, so all of this compiles.
"""

from keras import ops

from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.primitives import Primitives
from keras_optim._tensors import cast
from keras_optim._tensors import per_row
from keras_optim._tensors import reduce_rows
from keras_optim._types import SparseRows
from keras_optim._types import Tensor


def in_range(gradient: SparseRows, count: int) -> Tensor:
    return ops.all((gradient.indices >= 0) & (gradient.indices < count))


def sanitize(
    primitives: Primitives, gradient: SparseRows, count: int, dtype: str
) -> SparseRows:
    """Pads to a length worth compiling for. The index `count` is ignored."""
    indices = gradient.indices
    is_valid = (indices >= 0) & (indices < count)
    indices = ops.where(is_valid, cast(indices, "int32"), count)
    return primitives.pad(
        SparseRows(indices, cast(gradient.values, dtype)), count
    )


def densify(
    primitives: Primitives, gradient: SparseRows, count: int, lazy: bool
) -> Gradient:
    """The dense form of a sanitised gradient."""
    indices, values = gradient
    is_listed = indices < count
    indices = ops.minimum(indices, count - 1)
    dense = primitives.sum_rows(values, indices, count)
    if not lazy:
        return Gradient(dense)
    listings = primitives.sum_rows(cast(is_listed, "int32"), indices, count)
    return Gradient(dense, listings > 0)


def merge_duplicates(
    primitives: Primitives, gradient: SparseRows, count: int
) -> Gradient:
    """Adds up the rows of a sanitised gradient that share an index."""
    if (merged := primitives.merge_rows(gradient, count)) is not None:
        return merged
    size = ops.shape(gradient.indices)[0]
    order = ops.argsort(gradient.indices)
    indices = ops.take(gradient.indices, order, axis=0)
    previous = ops.concatenate([indices[:1] - 1, indices[:-1]])
    is_first = cast(indices != previous, "int32")
    place = cast(ops.cumsum(is_first), "int32") - 1
    values = ops.take(gradient.values, order, axis=0)
    rows = primitives.sum_rows(indices * is_first, place, size)
    touched = (ops.arange(size, dtype="int32") <= place[-1]) & (rows < count)
    rows = ops.where(touched, rows, ops.minimum(rows[0], count - 1))
    return Gradient(primitives.sum_rows(values, place, size), touched, rows)


def with_touched(gradient: Gradient) -> Gradient:
    """A dense gradient touches the rows that are not all zero."""
    if gradient.touched is not None or gradient.rows is not None:
        return gradient
    dense = gradient.values
    # Comparing each entry would take scratch memory in the table's shape. With
    # a maximum of 0 nothing cancels in the sum, which also shows the NaN that
    # XLA's maximum may drop.
    peak, total = reduce_rows(ops.max, dense), reduce_rows(ops.sum, dense)
    return gradient._replace(touched=(peak != 0) | (total != 0))


def without_zero_rows(gradient: Gradient) -> Gradient:
    """Makes padding of the rows that a dense gradient would not touch."""
    touched = with_touched(Gradient(gradient.values)).touched
    if gradient.touched is not None:
        touched = touched & gradient.touched
    rows: Tensor = gradient.rows
    return Gradient(gradient.values, touched, ops.where(touched, rows, rows[0]))


def where_touched(gradient: Gradient, new: Tensor, old: Tensor) -> Tensor:
    """`new` in touched rows, and `old` elsewhere. A scalar is always new."""
    touched = gradient.touched
    if touched is None or len(new.shape) < len(touched.shape):
        return new
    return ops.where(per_row(touched, new), new, old)


def agree_on_padding(new_rows: Tensor, touched: Tensor | None) -> Tensor:
    """Gives padding the first row's value, as it has the first row's index."""
    if touched is None:
        return new_rows
    places = ops.arange(ops.shape(touched)[0], dtype="int32")
    return ops.take(new_rows, places * cast(touched, "int32"), axis=0)
