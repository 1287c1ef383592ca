"""The last path under XLA: the plain passes, traced once for each shape."""

import functools
import itertools
import math
from collections.abc import Hashable
from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_optim._backends.xla import pacing
from keras_optim._backends.xla import scales
from keras_optim._contracts.store import Store
from keras_optim._linalg import norms
from keras_optim._state.parameter import Parameter
from keras_optim._step.kernels import Kernel
from keras_optim._step.kernels import PassKernel
from keras_optim._step.passes import Pass
from keras_optim._step.paths import Kernels
from keras_optim._step.paths import Plain
from keras_optim._step.update import Update
from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._tensors import shape_of
from keras_optim._types import Function
from keras_optim._types import Tensor

# On a CPU, longer pools and pools of larger tensors were no faster.
_POOL_LENGTH, _SMALL = 8, pacing.SMALL


class Traced(Plain):
    """XLA compiles the step as a whole, so only tracing has to be shared."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__(kernels)
        self.device = kernels.device
        self._traced: dict[Hashable, Any] = {}

    @property
    def engine(self) -> str:
        return f"XLA on {self.device}"

    @property
    def uses_xla(self) -> bool:
        """Whether XLA compiles the step. TensorFlow sometimes does without."""
        return True

    def trace(self, function: Function) -> Function:
        """Traces `function` once per shape, however often a step calls it."""
        raise NotImplementedError

    def sum_each(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The sum of each tensor, in one kernel. They have one shape."""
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

    def barrier(self, tensors: list[Tensor]) -> list[Tensor]:
        """Returns the tensors unchanged. On a GPU, XLA has to store them."""
        raise NotImplementedError

    def norms(self, store: Store, tensors: Sequence[Tensor]) -> Tensor:
        dtype = self.kernels.plan.dtype
        if self.device == "gpu":
            # On a GPU a branch waits for the host, and a second sum is free.
            both = norms.GROW, norms.SHRINK
            return norms.from_sums(*self._sum_squares(tensors, dtype, both))
        return norms.of_each(
            tensors,
            dtype,
            store.cond,
            lambda x, dtype, scale: self._sum_squares(x, dtype, [scale])[0],
        )

    def _trace_pass(self, pass_: Pass) -> Any:
        function: Any = pass_
        if self.device == "gpu" and self.uses_xla and scales.suits(pass_):
            assert isinstance(pass_, Update)
            run = scales.update_in_two_runs
            function = functools.partial(run, pass_, self.barrier)
        elif isinstance(pass_, Update) and self._is_paced:
            function = functools.partial(pacing.in_order, pass_)
        return self.trace(lambda *args: function(*args))

    @functools.cached_property
    def _is_paced(self) -> bool:
        return pacing.applies(self.kernels)

    def _sum_squares(
        self, tensors: Sequence[Tensor], dtype: str, factors: Sequence[float]
    ) -> list[Tensor]:
        """For each factor, a vector with the sum of each tensor's squares.

        XLA launches a kernel or two for each sum. So tensors of one shape form
        pools, and all the sums of a pool are one reduction.
        """

        @self.trace
        def of_pool(members: Sequence[Tensor]) -> Sequence[Tensor]:
            each = [
                self._squares(x, dtype, s) for x in members for s in factors
            ]
            return self.sum_each(each) if len(each) > 1 else [ops.sum(each[0])]

        largest = math.inf if self.device == "gpu" else _SMALL
        alike: dict[Any, list[int]] = {}
        for i, x in enumerate(tensors):
            shape = shape_of(x)
            is_pooled = None not in shape and 1 < math.prod(shape) <= largest
            alike.setdefault(shape if is_pooled else i, []).append(i)
        sums: dict[tuple[int, float], Tensor] = {}
        for members in alike.values():
            for start in range(0, len(members), _POOL_LENGTH):
                pool = members[start : start + _POOL_LENGTH]
                own = [tensors[i] for i in pool]
                if self.device == "cpu" and dtype_of(own[0]) == "float16":
                    # XLA widens float16 into memory. Waiting for the previous
                    # sum keeps only one such copy alive.
                    zero = pacing.zero_after([*sums.values()][-1:], False)
                    own[0] = pacing.widened(own[0], zero)
                sums.update(zip(itertools.product(pool, factors), of_pool(own)))
        places = range(len(tensors))
        return [ops.stack([sums[i, s] for i in places]) for s in factors]

    def _squares(self, x: Tensor, dtype: str, scale: float) -> Tensor:
        shape = shape_of(x)
        is_large = None not in shape and math.prod(shape) > _SMALL
        if scale == 1 or self.device != "cpu" or not is_large:
            return norms.squares(cast(x, dtype), scale)
        # On a CPU, XLA would store a constant factor, or one that tensors
        # share, broadcast to the size of the tensor.
        factor = ops.convert_to_tensor(scale, dtype)
        zero = pacing.zero_after([x], False)
        scaled = cast(x, dtype) * pacing.after(factor, zero)
        return scaled * scaled
