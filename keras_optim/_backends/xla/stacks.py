"""Orthogonalisation under XLA, with few passes over memory around it."""

from collections.abc import Sequence

from keras import ops

from keras_optim._backends.xla.traced import Traced
from keras_optim._linalg import norms
from keras_optim._step.orthogonal.path import Stacks
from keras_optim._step.orthogonal.stacks import Stack
from keras_optim._tensors import cast
from keras_optim._tensors import shape_of
from keras_optim._types import Tensor


class XlaStacks(Stacks):
    """Tells XLA's GPU compiler which tensors to store, and in which order.

    Left alone, it transposes tall matrices in float32, in the same kernel that
    writes their momentum or weights. Such a kernel cannot work in place, so
    each of its results is then copied.
    """

    def gather(
        self, stack: Stack, blocks: Sequence[Tensor], dtype: str
    ) -> Tensor:
        if self.kernels.device != "gpu":
            return super().gather(stack, blocks, dtype)
        # A registered function is promised a stack in the compute dtype.
        narrows = self.kernels.registered.orthogonalize is None

        def normalize(x: Tensor) -> Tensor:
            x = self.normalize(x)
            return self._stored(cast(x, dtype) if narrows else x)

        blocks = [self._stored(block) for block in blocks]
        return stack.gather(blocks, normalize, in_one_call=True)

    def scatter(self, stack: Stack, result: Tensor) -> list[Tensor]:
        if self.kernels.device != "gpu":
            return super().scatter(stack, result)
        return stack.scatter(result, self._stored)

    def normalize(self, stack: Tensor) -> Tensor:
        # On a CPU, XLA stores each constant inside a sum at the stack's size.
        if self.kernels.device == "cpu":
            return norms.normalize_by_peak(stack)
        return super().normalize(stack)

    def _stored(self, x: Tensor) -> Tensor:
        """Has XLA store `x` row by row, as a vector has no other layout."""
        traced = self.kernels.last
        assert isinstance(traced, Traced)
        (vector,) = traced.barrier([ops.reshape(x, (-1,))])
        return ops.reshape(vector, shape_of(x))
