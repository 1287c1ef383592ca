"""Gradient accumulation: sums over the micro-batches of one update."""

from keras import ops

from keras_optim._backends import xla as pacing
from keras_optim._contracts.store import Store
from keras_optim._state.plan import ACCUMULATOR
from keras_optim._state.plan import TOUCHED
from keras_optim._state.plan import Parameter
from keras_optim._step.sparse import Gradient
from keras_optim._tensors import cast
from keras_optim._tensors import larger
from keras_optim._tensors import times
from keras_optim._types import Scalar
from keras_optim._types import Tensor
from keras_optim._types import Variable


def variables(entry: Parameter) -> list[Variable]:
    return [entry.state[k] for k in (ACCUMULATOR, TOUCHED) if k in entry.state]


def add(
    store: Store, entry: Parameter, gradient: Gradient, scale: Scalar
) -> None:
    total = entry.state[ACCUMULATOR]
    values = cast(gradient.values, entry.working)
    if entry.is_overwritten:  # These statistics are maxima.
        store.write(total, larger(store.read(total), values))
        return
    store.add(total, times(values, cast(scale, entry.working)))
    if gradient.touched is not None:
        rows = entry.state[TOUCHED]
        store.write(rows, store.read(rows) | cast(gradient.touched, "uint8"))


def total(store: Store, entry: Parameter) -> Gradient:
    rows = entry.state.get(TOUCHED)
    return Gradient(
        store.read(entry.state[ACCUMULATOR]),
        None if rows is None else cast(store.read(rows), "int32") > 0,
    )


def is_pending(store: Store, entry: Parameter) -> Scalar:
    """Whether an earlier micro-batch of this update had a gradient."""
    gradient = total(store, entry)
    if gradient.touched is not None:
        return ops.any(gradient.touched)
    return ops.any(gradient.values != 0)


def clear(store: Store, entry: Parameter, norm: Tensor | None) -> None:
    """Zeroes the sums. With their `norm`, that waits for all that read them."""
    for variable in variables(entry):
        zeros = ops.zeros_like(store.read(variable))
        if norm is not None:
            readers = [entry.weight, *(entry.state[k] for k in entry.formats)]
            done = pacing.zero_after([norm, *store.read_all(readers)])
            zeros = pacing.after(zeros, done)
        store.write(variable, zeros)
