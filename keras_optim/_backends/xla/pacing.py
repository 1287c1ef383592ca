"""Keeps the scratch memory of a compiled step from growing with the model.

XLA orders work by its data alone. It starts on all weights at once, and it
copies a variable whose old value may be read after the new one is written. So
work is put in order through a zero that XLA cannot have any sooner. Its own
optimization barriers do not serve: on a CPU it drops them before it fuses.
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


class Pacing(Path):
    """Wraps the updates that take scratch memory, so that they take turns."""

    def bind(
        self, pass_: Pass, weights: Sequence[Parameter], fallback: Bind
    ) -> list[Kernel]:
        if not (isinstance(pass_, Update) and self._takes_scratch(pass_)):
            return []
        device = self.kernels.device
        return [Paced(kernel, device) for kernel in fallback(pass_, weights)]

    def _takes_scratch(self, update: Update) -> bool:
        """Whether it stores more than the next values, or gains from caches."""
        kernels, parameter = self.kernels, update.parameter
        return self._is_large and (
            parameter.rule.scope != "entry"
            or (kernels.device == "cpu" and parameter.size > kernels.chunk_size)
            or parameter.is_encoded
            or parameter.rule.lazy
            or parameter.dtype != parameter.compute_dtype
            or parameter.constraint is not None
            or update.plan.weight_decay_mode == "cautious"
        )

    @functools.cached_property
    def _is_large(self) -> bool:
        return is_large(self.kernels)


class Paced(Kernel):
    """A kernel that starts only once an earlier one has moved its weights."""

    def __init__(self, kernel: Kernel, device: str) -> None:
        super().__init__(kernel.pass_, kernel.parameters)
        self.kernel, self.label = kernel, kernel.label
        parameter = kernel.parameters[0]
        self.written = list(map(parameter.variable, self.pass_.keys))
        # One large pass keeps all cores busy, and its scratch stays cached.
        self.is_alone = parameter.rule.scope != "matrix" and _is_long(
            parameter, device
        )
        # A zero that is worked out again would hold on to decoded inputs.
        decodes = bool(parameter.is_dithered or parameter.rounding)
        self.is_kept = self.is_alone or (decodes and device == "cpu")

    def __call__(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        assert isinstance(store, PacedStore)
        while len(store.done) >= (1 if self.is_alone else KERNELS_IN_FLIGHT):
            scale = after(scalars.scale, store.done.pop(0))
            scalars = scalars._replace(scale=scale)
        results = self.kernel(store, gradients, scalars)
        store.done.append(
            zero_after(store.read_all(self.written), self.is_kept)
        )
        return results


def is_large(kernels: Kernels) -> bool:
    """Whether the model is larger than the chunks that may be in flight."""
    size = sum(parameter.size for parameter in kernels.plan.parameters)
    return size > KERNELS_IN_FLIGHT * kernels.chunk_size


def in_order(
    update: Update,
    device: str,
    stored: State,
    gradient: Gradient,
    scalars: Scalars,
) -> State:
    """Runs an update so that low-bit state and sums are overwritten last.

    The other results need their old values, which XLA would otherwise copy.
    """
    is_kept = _is_long(update.parameter, device)
    if device == "cpu":
        stored, gradient = _read_late(stored, gradient, scalars)
    new = update(stored, gradient, scalars)
    if device == "cpu" and REMAINDER in new:
        # Each needs the old value of the other, so both would be copied.
        new |= update.parameter.encode_weight(once(decode_weight(new)))
    coded = {k for f in update.slots.values() if f.is_dithered for k in f.keys}
    sums = {key: new.pop(key) for key in accumulate.KEYS if key in new}
    if device == "cpu" and (coded or sums):
        # Muon's direction is stored, so that it needs the old values only once.
        new |= {key: once(x) for key, x in new.items() if key not in stored}
    if coded:
        # XLA drops all of this second call but the rounding.
        early = zero_after(
            (x for k, x in new.items() if k not in coded), is_kept
        )
        step = after(scalars.step, early)
        again = update(stored, gradient, scalars._replace(step=step))
        new |= {key: again[key] for key in coded}
    if sums:
        done = zero_after([scalars.norm, *new.values()], is_kept)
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
    """A plain cast would be shared by all that need it, and so be stored."""
    if x is None or dtype_of(x) not in HALF_TYPES:
        return x
    negated = after(_bits(x), zero) ^ -(2**15)
    return -cast(view(negated, dtype_of(x)), "float32")


def _bits(x: Tensor) -> Tensor:
    """To slice a 16-bit float, XLA would first widen all of it."""
    return view(x, "int16") if dtype_of(x) in HALF_TYPES else x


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
        cast(_bits(x)[(0,) * len(x.shape)], "float32")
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


def _is_long(parameter: Parameter, device: str) -> bool:
    return device == "cpu" and parameter.size > SMALL
