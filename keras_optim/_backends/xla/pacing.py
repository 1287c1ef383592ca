"""Keeps the scratch memory of a compiled step from growing with the model.

XLA orders work by its data alone. It starts on all weights at once, and it
copies a variable whose old value may be read after the new one is written. So
work is put in order through a zero that XLA cannot have any sooner. Its own
optimization barriers do not serve: on a CPU it drops them before it fuses.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from collections.abc import Iterable
from collections.abc import Iterator
from collections.abc import Sequence

from keras import ops

from keras_optim._backends.xla.entanglement import Entanglement
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Kernel
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.store import Store
from keras_optim._state.keys import WEIGHT
from keras_optim._step import accumulate
from keras_optim._step.kernels import Function
from keras_optim._step.update import Update
from keras_optim._tensors import branch
from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._types import State
from keras_optim._types import Tensor
from keras_optim._types import Variable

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

    def __init__(
        self,
        kernel: Kernel,
        written: Sequence[Variable],
        in_flight: int,
        is_large: bool,
    ) -> None:
        self.kernel, self.label = kernel, kernel.label
        self.in_flight, self.is_large = in_flight, is_large
        self.written = written

    def __call__(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        assert isinstance(store, PacedStore)
        while len(store.done) >= self.in_flight:
            scale = after(scalars.scale, store.done.pop(0))
            scalars = scalars._replace(scale=scale)
        results = self.kernel(store, gradients, scalars)
        store.done.append(
            zero_after(store.read_all(self.written), self.is_large)
        )
        return results


@dataclasses.dataclass(frozen=True)
class Order:
    """Runs an update with every write after all reads of what it replaces.

    XLA drops what is computed here twice.

    Attributes:
        is_large: Whether the passes are long ones on a CPU.
        is_on_cpu: Elsewhere, one kernel can write several outputs.
        is_staged: Whether all results are stored apart first, at two passes
            each. That needs no knowledge of the rule.
        slots: Else, the keys that need care.
    """

    is_large: bool = False
    is_on_cpu: bool = True
    is_staged: bool = False
    slots: Entanglement = Entanglement()

    def __call__(
        self,
        update: Update,
        stored: State,
        gradient: Gradient,
        scalars: Scalars,
    ) -> State:
        late, circular, copied = map(sorted, self.slots)
        if self.is_staged:
            turn = zero_after([scalars.scale], False)
            stored = _on_floats(lambda x: after(x, turn), stored)
        elif late or copied:
            # Or work on their old values alone would not wait its turn.
            old = {key: stored[key] for key in late + copied}
            stored = stored | self._behind(old, {"scale": scalars.scale})
        new = update(stored, gradient, scalars)
        coded = {
            k for f in update.slots.values() if f.is_dithered for k in f.keys
        }
        sums = {key: new.pop(key) for key in accumulate.KEYS if key in new}
        if self.is_on_cpu and (coded or sums):
            # Or Muon's direction would be worked out again from old values.
            results = {k: x for k, x in new.items() if k not in stored}
            new |= _on_floats(once, results)
        if coded:
            # The other results come from the state before rounding.
            early = self._zero(x for key, x in new.items() if key not in coded)
            step = after(scalars.step, early)
            again = update(stored, gradient, scalars._replace(step=step))
            new |= {key: again[key] for key in coded}
        if self.is_staged:
            new = _on_floats(once, new)
            new = self._behind(new, new)
        elif late:
            apart = {key: once(new[key]) for key in circular}
            first = {WEIGHT: new[WEIGHT]}
            first = self._behind(first, apart) if apart else first
            first = _on_floats(once, first)
            last = {key: new[key] for key in late} | apart
            new |= first | self._behind(last, first)
        if sums:
            done = self._zero([scalars.norm, *new.values()])
            new |= {key: after(zeros, done) for key, zeros in sums.items()}
        return new

    def _behind(self, tensors: State, others: State) -> State:
        zero = self._zero(others.values())
        return _on_floats(lambda x: after(x, zero), tensors)

    def _zero(self, tensors: Iterable[Tensor]) -> Tensor:
        return zero_after(tensors, self.is_large)


def in_a_branch(
    function: Function, stored: State, gradient: Gradient, scalars: Scalars
) -> State:
    """Runs one weight's loops back to back, while its values are in the cache.

    XLA would run the first loop of every weight before the second of any.
    """

    def run() -> State:
        new = stored | function(stored, gradient, scalars)
        return {
            key: ops.convert_to_tensor(new[key], dtype_of(old))
            for key, old in stored.items()
        }

    always = ~(scalars.scale > scalars.scale)  # XLA does not see that.
    # With the branches the other way round, it would copy some weights.
    return branch(always, run, lambda: stored)


def once(x: Tensor) -> Tensor:
    """Makes XLA store `x`, instead of working it out again for each use."""
    # XLA stores a quotient that has two uses. Only LLVM sees that the divisor
    # is 1, so no division runs.
    return x / (1 + cast(x > x, dtype_of(x)))


def zero_after(tensors: Iterable[Tensor], is_kept: bool) -> Tensor:
    """A zero that cannot be had before `tensors` have been worked on.

    Unless it `is_kept`, XLA works it out again inside each loop that needs it.
    """
    corners = [
        cast(x[(0,) * len(x.shape)], "float32")
        for x in tensors
        if 0 not in tuple(x.shape)
    ]
    total = sum(corners, ops.zeros((), "float32"))
    zero = 0 * cast(ops.isnan(total), "float32")
    # A sort is the cheapest operation that it never fuses.
    return ops.sort(ops.stack([zero, zero + 1]))[0] if is_kept else zero


def after(x: Tensor, zero: Tensor) -> Tensor:
    """`x`, bit for bit, but no sooner than `zero`."""
    return x - cast(zero, dtype_of(x))


def _on_floats(function: Callable[[Tensor], Tensor], tensors: State) -> State:
    return {
        key: function(x) if "float" in dtype_of(x) else x
        for key, x in tensors.items()
    }
