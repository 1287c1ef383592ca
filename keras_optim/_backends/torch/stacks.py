"""torch's paths for an `OrthogonalRule`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from keras_optim._backends.torch import batched
from keras_optim._backends.torch import on_device
from keras_optim._backends.torch import products
from keras_optim._backends.torch import replicas
from keras_optim._backends.torch.triton import proofs
from keras_optim._linalg import newton_schulz
from keras_optim._state.parameter import Parameter
from keras_optim._step.orthogonal.path import OrthogonalKernel
from keras_optim._step.orthogonal.path import Stacks
from keras_optim._step.paths import Kernels
from keras_optim._step.paths import Registered
from keras_optim._types import Coefficients
from keras_optim._types import Tensor


class TorchStacks(Stacks):
    """Iterates with fused products, and shares the work between replicas."""

    @functools.cached_property
    def products(self) -> newton_schulz.Products:
        return products.TorchProducts(self.kernels.registered.symmetric_product)

    def prepare(self, kernel: OrthogonalKernel) -> None:
        if self.kernels.registered == Registered():
            return
        weight = kernel.parameters[0]
        dtype, device = (
            getattr(torch, weight.compute_dtype),
            weight.weight.value.device,
        )
        for stack in kernel.stacks:
            zeros = torch.zeros(
                (1, *stack.shape[1:]), dtype=dtype, device=device
            )
            self.orthogonalize_here(zeros, kernel.coefficients, kernel.dtype)

    def parts(self, chunk: Sequence[Parameter]) -> list[list[Parameter]]:
        return batched.parts(self.kernels, chunk)

    def normalize(self, stack: Tensor) -> Tensor:
        return products.normalize(stack)

    def orthogonalize(
        self, stack: Tensor, coefficients: Coefficients, dtype: str
    ) -> Tensor:
        def here(own: Tensor) -> Tensor:
            return self.orthogonalize_here(own, coefficients, dtype)

        if not isinstance(ranks := self.kernels.replicas, replicas.Ranks):
            return here(stack)
        is_own = self.kernels.registered.orthogonalize is None
        return ranks.share(
            here, stack, getattr(torch, dtype) if is_own else stack.dtype
        )

    def iterate(
        self, stack: Tensor, coefficients: Coefficients, dtype: str
    ) -> Tensor:
        return newton_schulz.fast(self.products, stack, coefficients, dtype)


class CudaStacks(TorchStacks):
    """Adds Triton's kernel for symmetric products."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__(kernels)
        self._symmetric: dict[torch.dtype, Any] = {}

    @functools.cached_property
    def products(self) -> newton_schulz.Products:
        registered = self.kernels.registered.symmetric_product
        return products.GpuProducts(registered, self._symmetric.get)

    def prepare(self, kernel: OrthogonalKernel) -> None:
        super().prepare(kernel)
        # Triton's stacks are padded to a multiple of 8.
        side = max(stack.shape[1] for stack in kernel.stacks) + 7
        dtype = getattr(torch, kernel.dtype)
        if dtype not in self._symmetric and newton_schulz.gains_from_symmetry(
            side, kernel.dtype
        ):
            device = kernel.parameters[0].weight.value.device
            make = functools.partial(_symmetric_kernel, dtype, device)
            self._symmetric[dtype] = self.kernels.attempt(
                "The symmetric product", make
            )


def _symmetric_kernel(dtype: torch.dtype, device: torch.device) -> Any:
    """Triton's symmetric product, or None on a GPU before Ampere."""
    major, _ = torch.cuda.get_device_capability(device)
    if major < 8:
        return None
    from keras_optim._backends.torch.triton import symmetric

    kernel = symmetric.SymmetricKernel(by_descriptor=major >= 9)
    with on_device.current(device):
        return proofs.prove_symmetric(kernel, dtype, device)
