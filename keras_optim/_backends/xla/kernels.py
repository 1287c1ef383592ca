"""Kernels for a step that XLA compiles as a whole."""

import functools
import math
from collections.abc import Hashable
from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_optim._backends.xla import entanglement
from keras_optim._backends.xla import pacing
from keras_optim._backends.xla.entanglement import Entanglement
from keras_optim._contracts.backend import Function
from keras_optim._contracts.kernel import Kernel
from keras_optim._contracts.rule import OrthogonalRule
from keras_optim._contracts.store import Store
from keras_optim._linalg import norms
from keras_optim._state.bucket import Bucket
from keras_optim._state.parameter import Parameter
from keras_optim._step.kernels import Kernels
from keras_optim._step.kernels import OrthogonalKernel
from keras_optim._step.kernels import PassKernel
from keras_optim._step.passes import Pass
from keras_optim._step.update import Update
from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._tensors import shape_of
from keras_optim._types import Tensor

# Measured on a CPU: larger pools, or larger tensors, gain nothing.
_POOL_LENGTH, _SMALL = 8, 2**16
# Below this size, a branch costs more than the cache saves.
_TINY = 2**13


class XlaKernels(Kernels):
    """The plain passes, traced once for each shape, and put in order."""

    def trace(self, function: Function) -> Function:
        """Traces `function` once per shape, however often a step calls it."""
        raise NotImplementedError

    def sum_each(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The sum of each of some tensors of one shape, in one kernel."""
        raise NotImplementedError

    def bind(self, pass_: Pass, bucket: Bucket) -> list[Kernel]:
        kernels = super().bind(pass_, bucket)
        if not (isinstance(pass_, Update) and self._needs_pacing(pass_)):
            return kernels
        paced: list[Kernel] = []
        late = self._order(pass_).slots.late
        for kernel in kernels:
            assert isinstance(kernel, PassKernel | OrthogonalKernel)
            parameter = kernel.parameters[0]
            # One large pass keeps all cores busy, and its scratch stays cached.
            is_alone = (
                self.device == "cpu"
                and parameter.rule.scope != "matrix"
                and parameter.size > _SMALL
            )
            in_flight = 1 if is_alone else pacing.KERNELS_IN_FLIGHT
            # To wait for a late write, XLA would read the old value once more.
            own = pass_.of(parameter)
            written = [parameter.variable(k) for k in own.keys if k not in late]
            paced.append(pacing.Paced(kernel, written, in_flight, is_alone))
        return paced

    def kernel(self, pass_: Pass, part: Sequence[Parameter]) -> PassKernel:
        kernel = PassKernel(pass_, part)
        own, function = kernel.pass_, kernel.function
        key = (own.kind, part[0].view)
        if key not in self._traced:
            if isinstance(own, Update) and self._is_large:
                function = functools.partial(self._order(own), own)
                if self._gains_from_a_branch(own):
                    function = functools.partial(pacing.in_a_branch, function)
            self._traced[key] = self.trace(lambda *args: function(*args))
        kernel.function = self._traced[key]
        return kernel

    def norms(self, store: Store, tensors: Sequence[Tensor]) -> Tensor:
        dtype = self.plan.dtype
        if self.device != "gpu":
            return norms.of_each(tensors, dtype, store.cond, self._sum_squares)
        # There a branch waits for the host, and a second sum is free.
        scales = (norms.GROW, norms.SHRINK)
        return norms.from_sums(
            *(self._sum_squares(tensors, dtype, x) for x in scales)
        )

    def normalize(self, stack: Tensor) -> Tensor:
        # On a CPU, XLA stores each constant inside a sum at the stack's size.
        if self.device == "cpu":
            return norms.normalize_by_peak(stack)
        return super().normalize(stack)

    def describe(self, labels: Sequence[str]) -> str:
        return f"XLA on {self.device}"

    def _sum_squares(
        self, tensors: Sequence[Tensor], dtype: str, scale: float
    ) -> Tensor:
        """XLA launches a kernel for each sum, but only one for a pool."""

        @self.trace
        def of_pool(members: Sequence[Tensor]) -> Sequence[Tensor]:
            each = [self._squares(cast(x, dtype), scale) for x in members]
            return self.sum_each(each) if len(each) > 1 else [ops.sum(each[0])]

        alike: dict[Any, list[int]] = {}
        for i, x in enumerate(tensors):
            shape = shape_of(x)
            is_small = None not in shape and 1 < math.prod(shape) <= _SMALL
            alike.setdefault(shape if is_small else i, []).append(i)
        sums: dict[int, Tensor] = {}
        for members in alike.values():
            for start in range(0, len(members), _POOL_LENGTH):
                pool = members[start : start + _POOL_LENGTH]
                sums.update(zip(pool, of_pool([tensors[i] for i in pool])))
        return ops.stack([sums[i] for i in range(len(tensors))])

    def _squares(self, x: Tensor, scale: float) -> Tensor:
        shape = shape_of(x)
        is_large = None not in shape and math.prod(shape) > _SMALL
        if scale == 1 or self.device != "cpu" or not is_large:
            return norms.squares(x, scale)
        # XLA would store a constant or shared factor at the tensor's size.
        factor = ops.convert_to_tensor(scale, dtype_of(x))
        scaled = x * pacing.after(factor, pacing.zero_after([x], False))
        return scaled * scaled

    @functools.cached_property
    def _traced(self) -> dict[Hashable, Any]:
        return {}

    @functools.cached_property
    def _is_large(self) -> bool:
        size = sum(parameter.size for parameter in self.plan.parameters)
        return size > pacing.KERNELS_IN_FLIGHT * self.chunk_size

    def _needs_pacing(self, update: Update) -> bool:
        """Whether it stores more than the next values, or gains from caches."""
        parameter = update.parameter
        return self._is_large and (
            parameter.rule.scope != "entry"
            or (self.device == "cpu" and parameter.size > self.chunk_size)
            or parameter.is_encoded
            or parameter.constraint is not None
            or update.plan.weight_decay_mode == "cautious"
            or (found := self._entanglement(update)) is None
            or any(found)
        )

    def _gains_from_a_branch(self, update: Update) -> bool:
        return (
            self.device == "cpu"
            and _TINY <= update.parameter.size <= _SMALL
            and bool(update.slots)
            and not (update.plan.accumulates or self._needs_pacing(update))
        )

    def _order(self, update: Update) -> pacing.Order:
        if self.device != "cpu":
            return pacing.Order(is_on_cpu=False)
        is_large = update.parameter.size > _SMALL
        found = self._entanglement(update)
        if found is None or (any(found) and update.parameter.is_encoded):
            return pacing.Order(is_large, is_staged=True)
        formats = update.parameter.formats
        keys = (frozenset(formats[k].key for k in x) for x in found)
        return pacing.Order(is_large, slots=Entanglement(*keys))

    def _entanglement(self, update: Update) -> Entanglement | None:
        """How next values need each other's old values, if that is known."""
        parameter = update.parameter
        if parameter.rule.lazy or parameter.dtype != parameter.compute_dtype:
            return None
        rule, free = parameter.rule, Entanglement()
        if parameter.is_overwritten:
            return free
        if isinstance(rule, OrthogonalRule):
            # A lone momentum is read only through its next value.
            early = parameter.formats.keys() - set(rule.after_slots)
            return free if len(early) <= 1 else None
        return entanglement.find(parameter)
