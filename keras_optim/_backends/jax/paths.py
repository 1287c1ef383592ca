"""JAX's list of paths, and its products for Newton-Schulz."""

import functools
import importlib.util
from collections.abc import Sequence

import jax
from jax import lax
from jax import numpy as jnp

from keras_optim._backends.jax import devices
from keras_optim._backends.jax.products import GpuProducts
from keras_optim._backends.jax.products import JaxProducts
from keras_optim._backends.jax.replicas import Mesh
from keras_optim._backends.xla.pacing import Pacing
from keras_optim._backends.xla.stacks import XlaStacks
from keras_optim._backends.xla.traced import Traced
from keras_optim._linalg import newton_schulz
from keras_optim._step.orthogonal.path import OrthogonalKernel
from keras_optim._step.paths import Kernels
from keras_optim._step.paths import Path
from keras_optim._step.paths import Registered
from keras_optim._types import Coefficients
from keras_optim._types import Function
from keras_optim._types import Tensor


def paths(kernels: Kernels) -> list[Path]:
    return [Pacing(kernels), JaxStacks(kernels), JaxTraced(kernels)]


class JaxTraced(Traced):
    def trace(self, function: Function) -> Function:
        return jax.jit(function)

    def barrier(self, tensors: list[Tensor]) -> list[Tensor]:
        return lax.optimization_barrier(tensors)

    def sum_each(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        # One kernel would first reshard all its operands alike, which takes
        # communication.
        if jax.device_count() > 1:
            return [jnp.sum(x) for x in tensors]
        return lax.reduce(
            list(tensors),
            [jnp.zeros((), x.dtype) for x in tensors],
            lambda left, right: [a + b for a, b in zip(left, right)],
            range(tensors[0].ndim),
        )


class JaxStacks(XlaStacks):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__(kernels)
        registered = kernels.registered.symmetric_product
        self.products: newton_schulz.Products = JaxProducts(registered)
        if kernels.device == "gpu":
            self.products = GpuProducts(registered, None)
        self._pallas: dict[str, GpuProducts | None] = {}

    def prepare(self, kernel: OrthogonalKernel) -> None:
        side = max(stack.shape[1] for stack in kernel.stacks)
        if self._with_pallas(side, kernel.dtype):
            kernel.label = "with Pallas"

    def orthogonalize(
        self, stack: Tensor, coefficients: Coefficients, dtype: str
    ) -> Tensor:
        def here(own: Tensor) -> Tensor:
            return self.orthogonalize_here(own, coefficients, dtype)

        if isinstance(self.kernels.replicas, Mesh):
            return self.kernels.replicas.share(
                here, stack, self.kernels.plan.shard_state
            )
        return here(stack)

    def iterate(
        self, stack: Tensor, coefficients: Coefficients, dtype: str
    ) -> Tensor:
        _, n, m = stack.shape
        if (products := self._with_pallas(n, dtype)) is None:
            return _fast(self.products, stack, coefficients, dtype)
        from keras_optim._backends.jax.symmetric import TILE

        padding = ((0, 0), (0, -n % TILE), (0, -m % TILE))
        stack = jnp.pad(stack.astype(dtype), padding)
        return _fast(products, stack, coefficients, dtype)[:, :n, :m]

    def _with_pallas(self, side: int, dtype: str) -> GpuProducts | None:
        """The products with the Pallas kernel, if it can run and is faster."""
        kernels = self.kernels
        if not (
            kernels.device == "gpu"
            and kernels.registered == Registered()
            and newton_schulz.gains_from_symmetry(side, dtype)
        ):
            return None
        if dtype not in self._pallas:
            make = functools.partial(_pallas_products, dtype)
            self._pallas[dtype] = kernels.attempt("The symmetric product", make)
        return self._pallas[dtype]


def _pallas_products(dtype: str) -> GpuProducts | None:
    """The kernel needs Pallas's Triton backend, and Ampere or a later GPU."""
    device = devices.device_for()
    interpret = device.platform == "cpu"  # The tests run the GPU's path there.
    if not (
        importlib.util.find_spec("jax.experimental.pallas.triton")
        and (interpret or devices.compute_capability(device) >= 8)
    ):
        return None
    from keras_optim._backends.jax import symmetric

    kernel = functools.partial(symmetric.product, interpret=interpret)
    if device in jax.local_devices():  # An absent device cannot run the check.
        symmetric.prove(kernel, dtype)
    return GpuProducts(None, kernel)


_fast = jax.jit(newton_schulz.fast, static_argnums=(0, 2, 3))
