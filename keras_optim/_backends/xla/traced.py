"""The last path under XLA: the plain passes, traced once for each shape."""

import functools
import math
from collections.abc import Hashable
from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_optim._backends.xla import pacing
from keras_optim._contracts.store import Store
from keras_optim._linalg import norms
from keras_optim._state.parameter import Parameter
from keras_optim._step.kernels import Kernel
from keras_optim._step.kernels import PassKernel
from keras_optim._step.orthogonal.path import Stacks
from keras_optim._step.passes import Pass
from keras_optim._step.paths import Kernels
from keras_optim._step.paths import Plain
from keras_optim._step.update import Update
from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._tensors import shape_of
from keras_optim._types import Function
from keras_optim._types import Tensor

# Measured on a CPU: larger pools, or larger tensors, gain nothing.
_POOL_LENGTH, _SMALL = 8, pacing.SMALL


class XlaStacks(Stacks):
    def normalize(self, stack: Tensor) -> Tensor:
        # On a CPU, XLA stores each constant inside a sum at the stack's size.
        if self.kernels.device == "cpu":
            return norms.normalize_by_peak(stack)
        return super().normalize(stack)


class Traced(Plain):
    """XLA compiles the step as a whole, so only tracing has to be shared."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__(kernels)
        self.device = kernels.device
        self._traced: dict[Hashable, Any] = {}

    @property
    def engine(self) -> str:
        return f"XLA on {self.device}"

    def trace(self, function: Function) -> Function:
        """Traces `function` once per shape, however often a step calls it."""
        raise NotImplementedError

    def sum_each(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The sum of each of some tensors of one shape, in one kernel."""
        raise NotImplementedError

    def bind_dense(
        self, pass_: Pass, weights: Sequence[Parameter]
    ) -> list[Kernel]:
        kernels = [PassKernel(pass_, [p]) for p in weights]
        for kernel in kernels:
            key = (kernel.pass_.kind, kernel.parameters[0].view)
            if key not in self._traced:
                self._traced[key] = self._trace_pass(kernel.pass_)
            kernel.function = self._traced[key]
        return list(kernels)

    def norms(self, store: Store, tensors: Sequence[Tensor]) -> Tensor:
        dtype = self.kernels.plan.dtype
        if self.device != "gpu":
            return norms.of_each(tensors, dtype, store.cond, self._sum_squares)
        # There a branch waits for the host, and a second sum is free.
        scales = (norms.GROW, norms.SHRINK)
        return norms.from_sums(
            *(self._sum_squares(tensors, dtype, x) for x in scales)
        )

    def _trace_pass(self, pass_: Pass) -> Any:
        function: Any = pass_
        if isinstance(pass_, Update) and self._is_large:
            function = functools.partial(pacing.in_order, pass_, self.device)
        return self.trace(lambda *args: function(*args))

    @functools.cached_property
    def _is_large(self) -> bool:
        return pacing.is_large(self.kernels)

    def _sum_squares(
        self, tensors: Sequence[Tensor], dtype: str, scale: float
    ) -> Tensor:
        """XLA launches a kernel for each sum, but only one for a pool."""

        @self.trace
        def of_pool(members: Sequence[Tensor]) -> Sequence[Tensor]:
            each = [self._squares(x, dtype, scale) for x in members]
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
                own = [tensors[i] for i in pool]
                if self.device == "cpu" and dtype_of(own[0]) == "float16":
                    # XLA widens these into memory, so they take turns.
                    zero = pacing.zero_after([*sums.values()][-1:], False)
                    own[0] = pacing.widened(own[0], zero)
                sums.update(zip(pool, of_pool(own)))
        return ops.stack([sums[i] for i in range(len(tensors))])

    def _squares(self, x: Tensor, dtype: str, scale: float) -> Tensor:
        shape = shape_of(x)
        is_large = None not in shape and math.prod(shape) > _SMALL
        if scale == 1 or self.device != "cpu" or not is_large:
            return norms.squares(cast(x, dtype), scale)
        # XLA would store a constant or shared factor at the tensor's size.
        factor = ops.convert_to_tensor(scale, dtype)
        zero = pacing.zero_after([x], False)
        scaled = cast(x, dtype) * pacing.after(factor, zero)
        return scaled * scaled
