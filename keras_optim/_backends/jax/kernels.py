"""JAX's kernels."""

import functools
import importlib.util
from collections.abc import Sequence

import jax
from jax import lax
from jax import numpy as jnp

from keras_optim._backends.jax.products import GpuProducts
from keras_optim._backends.jax.products import JaxProducts
from keras_optim._backends.jax.replicas import Mesh
from keras_optim._backends.xla.kernels import XlaKernels
from keras_optim._contracts.backend import Function
from keras_optim._linalg import newton_schulz
from keras_optim._step.kernels import Unsuited
from keras_optim._types import Coefficients
from keras_optim._types import Tensor


class JaxKernels(XlaKernels):
    def trace(self, function: Function) -> Function:
        return jax.jit(function)

    def sum_each(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        # One kernel would first give all its operands the same sharding.
        if jax.device_count() > 1:
            return [jnp.sum(x) for x in tensors]
        return lax.reduce(
            list(tensors),
            [jnp.zeros((), x.dtype) for x in tensors],
            lambda left, right: [a + b for a, b in zip(left, right)],
            range(tensors[0].ndim),
        )

    def orthogonalize(
        self, stack: Tensor, coefficients: Coefficients, dtype: str
    ) -> Tensor:
        def here(own: Tensor) -> Tensor:
            return self.orthogonalize_here(own, coefficients, dtype)

        if isinstance(self.replicas, Mesh):
            return self.replicas.share(here, stack)
        return here(stack)

    def iterate(
        self, stack: Tensor, coefficients: Coefficients, dtype: str
    ) -> Tensor:
        _, n, m = stack.shape
        if not (
            self.device == "gpu"
            and self.registered.symmetric_product is None
            and newton_schulz.gains_from_symmetry(n, dtype)
            and (kernel := self._symmetric_kernel(dtype))
        ):
            return _fast(self._products, stack, coefficients, dtype)
        products, tile = kernel
        padding = ((0, 0), (0, -n % tile), (0, -m % tile))
        stack = jnp.pad(stack.astype(dtype), padding)
        return _fast(products, stack, coefficients, dtype)[:, :n, :m]

    def describe(self, labels: Sequence[str]) -> str:
        has_kernel = any(self._kernels.values())
        return super().describe(labels) + " (with Pallas)" * has_kernel

    def _symmetric_kernel(self, dtype: str) -> tuple[GpuProducts, int] | None:
        """Products that use the Pallas kernel, and the side of its tiles."""

        def make() -> tuple[GpuProducts, int]:
            if not importlib.util.find_spec("jax.experimental.pallas.triton"):
                raise Unsuited("This JAX has no Triton backend for Pallas.")
            from keras_optim._backends.jax import symmetric

            device = jax.local_devices()[0]
            capability = str(getattr(device, "compute_capability", "8.0"))
            if not (capability[0].isdigit() and float(capability) >= 8):
                raise Unsuited("It needs an NVIDIA GPU from Ampere on.")
            kernel = functools.partial(
                symmetric.product, interpret=device.platform == "cpu"
            )
            return GpuProducts(
                None, symmetric.prove(kernel, dtype)
            ), symmetric.TILE

        if dtype not in self._kernels:
            self._kernels[dtype] = self.attempt("The symmetric product", make)
        return self._kernels[dtype]

    @functools.cached_property
    def _kernels(self) -> dict[str, tuple[GpuProducts, int] | None]:
        return {}

    @functools.cached_property
    def _products(self) -> newton_schulz.Products:
        registered = self.registered.symmetric_product
        if self.device == "gpu":
            return GpuProducts(registered, None)
        return JaxProducts(registered)


_fast = jax.jit(newton_schulz.fast, static_argnums=(0, 2, 3))
