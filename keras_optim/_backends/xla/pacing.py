"""Keeps the scratch memory of a compiled step from growing with the model.

XLA orders work by its data alone. It starts on all weights at once, and it
copies a variable whose old value may be read after the new one is written. So
work is put in order through a zero that XLA cannot have any sooner. Its own
optimization barriers do not serve: on a CPU it drops them before it fuses.
"""

import contextlib
from collections.abc import Callable
from collections.abc import Iterable
from collections.abc import Iterator

from keras import ops

from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Kernel
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.store import Store
from keras_optim._step import accumulate
from keras_optim._step.update import Update
from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._types import State
from keras_optim._types import Tensor

KERNELS_IN_FLIGHT = 2


class PacedStore(Store):
    """Remembers, within one branch, when the latest kernels were done."""

    def __init__(self) -> None:
        self.done: list[Tensor] = []

    @contextlib.contextmanager
    def new_branch(self) -> Iterator[None]:
        outer, self.done = self.done, []
        try:
            yield
        finally:
            self.done = outer


class Paced:
    """A kernel that starts only once an earlier one has moved its weights."""

    def __init__(self, kernel: Kernel, update: Update, in_flight: int) -> None:
        self.kernel, self.label, self.in_flight = (
            kernel,
            kernel.label,
            in_flight,
        )
        self.written = list(map(update.parameter.variable, update.keys))

    def __call__(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        assert isinstance(store, PacedStore)
        while len(store.done) >= self.in_flight:
            scale = after(scalars.scale, store.done.pop(0))
            scalars = scalars._replace(scale=scale)
        results = self.kernel(store, gradients, scalars)
        store.done.append(zero_after(store.read_all(self.written)))
        return results


def in_order(
    update: Update,
    is_staged: bool,
    stored: State,
    gradient: Gradient,
    scalars: Scalars,
) -> State:
    """`update`, with every write after all reads of the value it replaces.

    XLA drops what is computed here twice.
    """
    turn = zero_after([scalars.scale])
    if is_staged:
        stored = _on_floats(lambda x: after(x, turn), stored)
    new = update(stored, gradient, scalars)
    late = {k for f in update.slots.values() if f.is_dithered for k in f.keys}
    sums = {key: new.pop(key) for key in accumulate.KEYS if key in new}
    if late:
        # The other results come from the state before rounding.
        early = zero_after(x for key, x in new.items() if key not in late)
        number = after(scalars.number, early)
        again = update(stored, gradient, scalars._replace(number=number))
        new |= {key: again[key] for key in late}
    if is_staged:
        new = _staged(new, turn)
    if sums:
        done = zero_after([scalars.norm, *new.values()])
        new |= {key: after(zeros, done) for key, zeros in sums.items()}
    return new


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


def _staged(new: State, zero: Tensor) -> State:
    """Has all of `new` computed before any is written to its variable."""

    def stored(x: Tensor) -> Tensor:
        # XLA stores a quotient that has two uses, where it would compute most
        # else twice. It must not see that the divisor is one number.
        return x / cast(ops.where(x > 0, 1 + zero, 1.0), dtype_of(x))

    done = _on_floats(stored, new)
    all_done = zero_after(done.values())
    return _on_floats(lambda x: after(x, all_done), done)


def _on_floats(function: Callable[[Tensor], Tensor], tensors: State) -> State:
    return {
        key: function(x) if "float" in dtype_of(x) else x
        for key, x in tensors.items()
    }
