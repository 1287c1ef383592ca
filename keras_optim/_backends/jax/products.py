"""JAX's products: summed in float32, and on a GPU with a symmetric kernel."""

from collections.abc import Callable

from jax import lax
from jax import numpy as jnp

from keras_optim._linalg import newton_schulz
from keras_optim._types import Tensor


class JaxProducts(newton_schulz.Products):
    def matmul(self, x: Tensor, y: Tensor | None) -> Tensor:
        # XLA's CPU kernel for this product fails at run time if a transpose is
        # folded into its left operand.
        return _wide_product(lax.optimization_barrier(x), y)


class GpuProducts(newton_schulz.Products):
    """Products for a GPU. `kernel`, if given, replaces `symmetric`."""

    on_tensor_cores = True

    def __init__(
        self,
        symmetric: newton_schulz.SymmetricProduct | None,
        kernel: Callable[..., Tensor] | None,
    ) -> None:
        super().__init__(symmetric)
        self.kernel = kernel

    def general(
        self,
        x: Tensor,
        y: Tensor | None,
        z: Tensor | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
    ) -> Tensor:
        if z is not None:
            return super().general(x, y, z, alpha, beta)
        # A GPU sums a 16-bit product in float32 without being asked.
        return x @ (x.mT if y is None else y)

    def symmetric(
        self,
        x: Tensor,
        y: Tensor | None = None,
        z: Tensor | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
        shift: float = 0.0,
    ) -> Tensor:
        return (self.kernel or super().symmetric)(x, y, z, alpha, beta, shift)

    def matmul(self, x: Tensor, y: Tensor | None) -> Tensor:
        return _wide_product(x, y)


def _wide_product(x: Tensor, y: Tensor | None) -> Tensor:
    contracted = ((2,), (2 if y is None else 1,))
    return lax.dot_general(
        x,
        x if y is None else y,
        (contracted, ((0,), (0,))),
        preferred_element_type=jnp.promote_types(x.dtype, jnp.float32),
    )
