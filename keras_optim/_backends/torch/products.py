"""torch's products: fused multiply-adds, and on a GPU a symmetric kernel."""

from collections.abc import Callable
from typing import Any

import torch

from keras_optim._linalg import newton_schulz
from keras_optim._linalg import norms
from keras_optim._tensors import dtype_of
from keras_optim._types import Tensor


class TorchProducts(newton_schulz.Products):
    def general(
        self,
        x: Tensor,
        y: Tensor | None,
        z: Tensor | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
    ) -> Tensor:
        if y is None:
            return torch.bmm(x, x.mT)
        if is_tall(y):
            # Computing the transposed product keeps the result in the same
            # layout as `y`, so nothing is copied.
            z = None if z is None else z.mT
            return _product(y.mT, x.mT, z, alpha, beta).mT
        return _product(x, y, z, alpha, beta)

    def gains_from_block_rows(self, x: Tensor) -> bool:
        is_large = x.shape[1] >= newton_schulz.MIN_SYMMETRIC_SIDE
        return is_large and x.is_cpu and x.dtype is torch.float32

    def shifted(self, x: Tensor, shift: float) -> Tensor:
        x.diagonal(0, 1, 2).add_(shift)
        return x


class GpuProducts(TorchProducts):
    """Computes one triangle of each large symmetric product.

    Args:
        symmetric: A user's product, which then serves in all cases.
        kernel_for: Returns the kernel for a type, or None if it cannot run.
    """

    on_tensor_cores = True

    def __init__(
        self,
        symmetric: newton_schulz.SymmetricProduct | None,
        kernel_for: Callable[[torch.dtype], Any],
    ) -> None:
        super().__init__(symmetric)
        self.kernel_for = kernel_for

    def symmetric(
        self,
        x: Tensor,
        y: Tensor | None = None,
        z: Tensor | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
        shift: float = 0.0,
    ) -> Tensor:
        _, n, m = x.shape
        if (
            self.registered is None
            and newton_schulz.gains_from_symmetry(n, dtype_of(x))
            and n % 8 == m % 8 == 0
            and (kernel := self.kernel_for(x.dtype))
        ):
            return kernel(x, y, z, alpha, beta, shift)
        return super().symmetric(x, y, z, alpha, beta, shift)


def is_tall(stack: Tensor) -> bool:
    """Whether `stack` is the transpose of what lies in memory."""
    return stack.mT.is_contiguous() and not stack.is_contiguous()


def normalize(stack: Tensor) -> Tensor:
    """`norms.normalize` in two passes, unless a square is out of range."""
    if stack.is_cpu:
        each = torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True)
        low, high = torch.aminmax(each)
        if 1e-12 < low and high < 1e18:
            return stack * each.reciprocal_()
    return norms.normalize(stack)


def _product(
    x: Tensor, y: Tensor, z: Tensor | None, alpha: float, beta: float
) -> Tensor:
    if z is None:
        return torch.bmm(x, y)
    return torch.baddbmm(z, x, y, alpha=alpha, beta=beta)
