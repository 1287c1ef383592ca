"""Keeps the scratch memory of a step on a CPU from growing with the model.

XLA orders work only by the flow of data. So it starts on all weights at once,
and it copies a variable whose old value may be read after the new one has been
written. This module makes later work depend on earlier work, by subtracting a
zero that is computed from the earlier results. Optimization barriers cannot do
that on a CPU, where XLA drops them before it fuses.

XLA's GPU compiler simplifies these zeros away, so a GPU does without them.
"""

import contextlib
import functools
from collections.abc import Iterable
from collections.abc import Iterator
from collections.abc import Sequence

from keras import ops

from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.store import Store
from keras_optim._state.formats import decode_weight
from keras_optim._state.keys import ACCUMULATOR
from keras_optim._state.keys import REMAINDER
from keras_optim._state.keys import SCALE
from keras_optim._state.parameter import Parameter
from keras_optim._step import accumulate
from keras_optim._step.kernels import Kernel
from keras_optim._step.passes import Pass
from keras_optim._step.paths import Bind
from keras_optim._step.paths import Kernels
from keras_optim._step.paths import Path
from keras_optim._step.update import Update
from keras_optim._tensors import HALF_TYPES
from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._tensors import view
from keras_optim._types import State
from keras_optim._types import Tensor

KERNELS_IN_FLIGHT = 2
SMALL = 2**16
"""On a CPU, a pass over more values than this keeps all cores busy."""


class PacedStore(Store):
    """A store that also keeps the zeros of the kernels that ran last.

    Attributes:
        done: One zero for each such kernel. A branch has a list of its own,
            because its tensors cannot be used outside it.
    """

    def __init__(self) -> None:
        self.done: list[Tensor] = []

    @contextlib.contextmanager
    def new_branch(self) -> Iterator[None]:
        outer, self.done = self.done, []
        try:
            yield
        finally:
            self.done = outer


class Pacing(Path):
    """Wraps the updates that take scratch memory, so that they take turns."""

    def bind(
        self, pass_: Pass, weights: Sequence[Parameter], fallback: Bind
    ) -> list[Kernel]:
        if not (isinstance(pass_, Update) and self._takes_scratch(pass_)):
            return []
        return [Paced(kernel) for kernel in fallback(pass_, weights)]

    def _takes_scratch(self, update: Update) -> bool:
        """Whether `update` stores temporaries, or runs faster alone."""
        parameter = update.parameter
        return self._applies and (
            parameter.rule.scope != "entry"
            or parameter.size > self.kernels.chunk_size
            or parameter.is_encoded
            or parameter.rule.lazy
            or parameter.dtype != parameter.compute_dtype
            or parameter.constraint is not None
            or update.plan.weight_decay_mode == "cautious"
        )

    @functools.cached_property
    def _applies(self) -> bool:
        return applies(self.kernels)


class Paced(Kernel):
    """A kernel that starts only once an earlier one has moved its weights."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel.pass_, kernel.parameters)
        self.kernel, self.label = kernel, kernel.label
        parameter = kernel.parameters[0]
        self.written = list(map(parameter.variable, self.pass_.keys))
        # One large pass keeps all cores busy, and its scratch stays cached.
        self.is_alone = (
            parameter.rule.scope != "matrix" and parameter.size > SMALL
        )
        # If XLA recomputed the zero in the next kernel, it would keep this
        # kernel's decoded inputs in memory until then.
        decodes = bool(parameter.is_dithered or parameter.rounding)
        self.is_stored = self.is_alone or decodes

    def __call__(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        assert isinstance(store, PacedStore)
        while len(store.done) >= (1 if self.is_alone else KERNELS_IN_FLIGHT):
            scale = after(scalars.scale, store.done.pop(0))
            scalars = scalars._replace(scale=scale)
        results = self.kernel(store, gradients, scalars)
        store.done.append(
            zero_after(store.read_all(self.written), self.is_stored)
        )
        return results


def applies(kernels: Kernels) -> bool:
    """Whether the model is on a CPU, and larger than the chunks in flight."""
    size = sum(parameter.size for parameter in kernels.plan.parameters)
    is_large = size > KERNELS_IN_FLIGHT * kernels.chunk_size
    return is_large and kernels.device == "cpu"


def in_order(
    update: Update, stored: State, gradient: Gradient, scalars: Scalars
) -> State:
    """Runs an update so that low-bit state and sums are overwritten last.

    The other results need their old values, which XLA would otherwise copy.
    """
    is_stored = update.parameter.size > SMALL
    stored, gradient = _read_late(stored, gradient, scalars)
    new = update(stored, gradient, scalars)
    if REMAINDER in new:
        # The weight and its remainder each need the other's old value. Storing
        # their float32 sum first spares a copy of both.
        new |= update.parameter.encode_weight(once(decode_weight(new)))
    coded = {k for f in update.slots.values() if f.is_dithered for k in f.keys}
    sums = {key: new.pop(key) for key in accumulate.KEYS if key in new}
    if coded or sums:
        # Muon's direction is stored, so that the old state is read only once.
        new |= {key: once(x) for key, x in new.items() if key not in stored}
    if coded:
        # The step number seeds only the rounding of the state. So XLA shares
        # all else with the first call, and only the rounding has to wait.
        early = zero_after(
            (x for k, x in new.items() if k not in coded), is_stored
        )
        step = after(scalars.step, early)
        again = update(stored, gradient, scalars._replace(step=step))
        new |= {key: again[key] for key in coded}
    if sums:
        done = zero_after([scalars.norm, *new.values()], is_stored)
        new |= {key: after(zeros, done) for key, zeros in sums.items()}
    return new


def _read_late(
    stored: State, gradient: Gradient, scalars: Scalars
) -> tuple[State, Gradient]:
    """Keeps XLA from decoding the inputs of all weights at the start."""
    zero, stored = zero_after([scalars.scale], False), dict(stored)
    for key, x in stored.items():
        if dtype_of(x) == "int8":
            stored[key + SCALE] = after(stored[key + SCALE], zero)
        elif key == ACCUMULATOR and dtype_of(x) in HALF_TYPES:
            stored[key] = once(widened(x, zero))
    return stored, gradient._replace(values=widened(gradient.values, zero))


def widened(x: Tensor, zero: Tensor) -> Tensor:
    """A 16-bit `x` in float32, converted only once `zero` has been computed.

    XLA would share a plain cast among all its users, and so store the result.
    """
    if x is None or dtype_of(x) not in HALF_TYPES:
        return x
    negated = after(_bits(x), zero) ^ -(2**15)
    return -cast(view(negated, dtype_of(x)), "float32")


def _bits(x: Tensor) -> Tensor:
    """Views 16-bit floats as integers, which XLA slices without widening."""
    return view(x, "int16") if dtype_of(x) in HALF_TYPES else x


def once(x: Tensor) -> Tensor:
    """Makes XLA store `x`, instead of computing it again for each use."""
    # XLA stores a quotient that has two uses. Only LLVM sees that the divisor
    # is 1, so no division runs.
    return x / (1 + cast(x > x, dtype_of(x)))


def zero_after(tensors: Iterable[Tensor], is_stored: bool) -> Tensor:
    """A zero that depends on `tensors`, and so is computed after them.

    Unless it `is_stored`, XLA computes it again inside each loop that uses it.
    """
    corners = [
        cast(_bits(x)[(0,) * len(x.shape)], "float32")
        for x in tensors
        if 0 not in tuple(x.shape)
    ]
    total = sum(corners, ops.zeros((), "float32"))
    zero = 0 * cast(ops.isnan(total), "float32")
    # A sort is the cheapest operation that XLA never fuses.
    return ops.sort(ops.stack([zero, zero + 1]))[0] if is_stored else zero


def after(x: Tensor, zero: Tensor) -> Tensor:
    """`x`, bit for bit, but available only once `zero` has been computed."""
    return x - cast(zero, dtype_of(x))


def after_all_of(x: Tensor, earlier: Tensor) -> Tensor:
    """`x`, available only once every entry of `earlier` has been computed."""
    return after(x, zero_after([ops.sum(earlier)], is_stored=False))
