"""The norms of all gradients in one call, with no second pass for any."""

import functools
from collections.abc import Callable
from collections.abc import Sequence

import jax
import numpy as np

from keras_optim._backends.jax.loops import compiler
from keras_optim._backends.jax.loops import foreign
from keras_optim._backends.loops import trials
from keras_optim._types import Tensor


def operation(plain: Callable[[Sequence[Tensor]], Tensor]) -> foreign.Operation:
    """Of float32 tensors. `plain` gives the same in JAX's own operations."""
    target = compiler.target(compiler.find(), "norms.h")
    _prove(target)
    return foreign.Operation(target, lambda *tensors: [plain(tensors)])


@functools.cache
def _prove(target: str) -> None:
    random = np.random.default_rng(0)
    tensors = [random.random(size, "float32") for size in (7, 0, 150_001)]
    tensors[0] *= 1e30
    alone = foreign.Operation(target, lambda *tensors: [])
    (actual,) = jax.jit(alone)(*tensors)
    expected = [np.linalg.norm(x.astype("float64")) for x in tensors]
    trials.compare("norms", "float32", np.array(actual, float), expected)
