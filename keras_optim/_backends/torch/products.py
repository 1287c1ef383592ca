"""When symmetric products on a GPU go to the Triton kernel."""

import importlib
import importlib.util
import warnings
from typing import Any

import torch

from keras_optim._linalg.newton_schulz import Product
from keras_optim._types import Tensor

# Published timings of such kernels (flash-muon, on A100 and H800) gain on both
# cards from this size on. At 1024 they lose on the H800.
MIN_SIZE = 2048


class SymmetricProducts:
    """A `Product` that uses the kernel once it has proved itself on a device.

    Args:
        plain: The product that it is checked against, and falls back to.
    """

    def __init__(self, plain: Product) -> None:
        self.plain = plain
        self.is_usable = importlib.util.find_spec("triton") is not None
        self.proven: set[Any] = set()

    def __call__(
        self,
        x: Tensor,
        y: Tensor | None = None,
        z: Tensor | None = None,
        *,
        alpha: float = 1.0,
        beta: float = 1.0,
        symmetric: bool = True,
    ) -> Tensor:
        def plain() -> Tensor:
            return self.plain(
                x, y, z, alpha=alpha, beta=beta, symmetric=symmetric
            )

        if not (symmetric and self.is_usable and self.gains(x)):
            return plain()
        try:
            kernel = importlib.import_module(f"{__package__}.symmetric_kernel")
            case = (x.device, x.dtype, z is None)
            if case not in self.proven:
                self._prove(kernel.symmetric_product, x, z is not None)
                self.proven.add(case)
            return kernel.symmetric_product(x, y, z, alpha, beta)
        except Exception as error:  # Triton fails to build in many ways.
            self.is_usable = False
            warnings.warn(
                "The Triton kernel for symmetric products cannot be used, so "
                f"Muon falls back to torch's own products. Cause: {error!r}",
                stacklevel=2,
            )
            return plain()

    def gains(self, x: Tensor) -> bool:
        is_half = x.dtype in (torch.float16, torch.bfloat16)
        return is_half and x.shape[1] >= MIN_SIZE

    def _prove(self, kernel: Any, like: Tensor, adds: bool) -> None:
        """Compares on data of its own: a real stack may be all zeros."""
        generator = torch.Generator().manual_seed(0)
        x = (torch.randn(2, 300, 300, generator=generator) / 24).to(like)
        if adds:
            x = x + x.mT
        y = z = x if adds else None
        expected = self.plain(x, y, z, alpha=0.5, beta=-2.0).float()
        actual = kernel(x, y, z, 0.5, -2.0).float()
        error = float((actual - expected).abs().max() / expected.abs().max())
        if not error <= 2 * torch.finfo(x.dtype).eps:
            raise ArithmeticError(f"it is off by {error:.1e} of the result")
