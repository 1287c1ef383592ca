"""JAX's operations on tensors."""

from typing import Any

import jax

from keras_optim._backends.xla import pacing
from keras_optim._contracts.primitives import Primitives
from keras_optim._types import Tensor


class JaxPrimitives(Primitives):
    def once(self, x: Tensor) -> Tensor:
        return pacing.once(x)

    def is_dense(self, gradient: Any) -> bool:
        return isinstance(gradient, jax.Array)
