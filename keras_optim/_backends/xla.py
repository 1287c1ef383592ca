"""Keeps the scratch memory of a compiled step from growing with the model.

XLA orders work by its data alone. It starts on all weights at once, and it
copies a variable whose old value may be read after the new one is written. So
work is put in order through a zero that XLA cannot have any sooner. Its own
optimization barriers do not serve: on a CPU it drops them before it fuses.
"""

from collections.abc import Callable
from collections.abc import Iterable

from keras import ops

from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._types import Columns
from keras_optim._types import Tensor


def zero_after(tensors: Iterable[Tensor]) -> Tensor:
    """A zero that cannot be had before `tensors` have been worked on."""
    corners = [
        cast(x[(0,) * len(x.shape)], "float32")
        for x in tensors
        if 0 not in tuple(x.shape)
    ]
    total = sum(corners, ops.zeros((), "float32"))
    return 0 * cast(ops.isnan(total), "float32")


def after(x: Tensor, zero: Tensor) -> Tensor:
    """`x`, bit for bit, but no sooner than `zero`."""
    return x - cast(zero, dtype_of(x))


def all_after(columns: Columns, zero: Tensor) -> Columns:
    return _on_floats(lambda x: after(x, zero), columns)


def staged(columns: Columns, zero: Tensor) -> Columns:
    """Has all of `columns` computed before any is written to its variable."""

    def stored(x: Tensor) -> Tensor:
        # XLA stores a quotient that has two uses, where it would compute most
        # else twice. It must not see that the divisor is one number.
        return x / cast(ops.where(x > 0, 1 + zero, 1.0), dtype_of(x))

    done = _on_floats(stored, columns)
    return all_after(done, zero_after(x for xs in done.values() for x in xs))


def _on_floats(
    function: Callable[[Tensor], Tensor], columns: Columns
) -> Columns:
    return {
        key: [function(x) if "float" in dtype_of(x) else x for x in column]
        for key, column in columns.items()
    }
