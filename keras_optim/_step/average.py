"""The moving average of the weights. It knows nothing of the rules."""

import contextlib
from collections.abc import Iterator
from collections.abc import Sequence

from keras import ops

from keras_optim._contracts.store import Store
from keras_optim._state import formats as storage
from keras_optim._state.plan import AVERAGE
from keras_optim._state.plan import HAS_AVERAGE
from keras_optim._state.plan import REMAINDER
from keras_optim._state.plan import Parameter
from keras_optim._tensors import cast
from keras_optim._types import Scalar
from keras_optim._types import Tensor


def blend(
    store: Store, entry: Parameter, momentum: Scalar, warm: Tensor
) -> None:
    """Moves the average towards the weight; copies it until `warm`."""
    average, has_average = entry.state[AVERAGE], entry.state[HAS_AVERAGE]
    weight, flag = _exact_weight(store, entry), store.read(has_average)
    momentum = cast(momentum, entry.working)
    if not entry.is_overwritten:
        blended = momentum * store.read(average) + (1 - momentum) * weight
        weight = ops.where(warm & (flag > 0), blended, weight)
    store.write(average, ops.copy(weight))
    store.write(has_average, ops.ones_like(flag))


def overwrite(store: Store, entry: Parameter) -> None:
    """Makes the weight its average."""
    if entry.is_overwritten:
        return
    weight = _average(store, entry)
    if REMAINDER in entry.state:
        weight, remainder = storage.split_master(weight, entry.dtype)
        store.write(entry.state[REMAINDER], remainder)
    store.write(entry.weight, weight)


def refresh(store: Store, entry: Parameter) -> None:
    """Copies the weight, if it is frozen or has no average yet."""
    value_of = _exact_weight if entry.is_frozen else _average
    store.write(entry.state[AVERAGE], ops.copy(value_of(store, entry)))


@contextlib.contextmanager
def swapped_in(store: Store, entries: Sequence[Parameter]) -> Iterator[None]:
    """Holds the averages in the weights, and then puts the weights back."""
    originals = [ops.copy(store.read(entry.weight)) for entry in entries]
    try:
        for entry in entries:
            if not entry.is_overwritten:
                average = cast(_average(store, entry), entry.dtype)
                store.write(entry.weight, average)
        yield
    finally:
        for entry, original in zip(entries, originals):
            store.write(entry.weight, original)


def _average(store: Store, entry: Parameter) -> Tensor:
    return ops.where(
        store.read(entry.state[HAS_AVERAGE]) > 0,
        store.read(entry.state[AVERAGE]),
        _exact_weight(store, entry),
    )


def _exact_weight(store: Store, entry: Parameter) -> Tensor:
    remainder = entry.state.get(REMAINDER)
    return storage.master(
        store.read(entry.weight),
        None if remainder is None else store.read(remainder),
    )
