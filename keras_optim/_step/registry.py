"""The primitives that users have registered."""

import dataclasses
from collections.abc import Callable
from typing import Any
from typing import NamedTuple

import keras

from keras_optim import _checks as checks
from keras_optim._step.paths import Registered
from keras_optim._types import Function


class _Registration(NamedTuple):
    operation: str
    backend: str
    device: str | None
    function: Callable[..., Any]


_REGISTRATIONS: list[_Registration] = []


def register_fast_path(
    operation: str, *, backend: str, device: str | None = None
) -> Callable[[Function], Function]:
    """Registers the decorated function as a fast path.

    An optimizer picks its fast paths when it is built. The latest
    registration that fits wins. On JAX and TensorFlow the function runs
    under XLA.

    Args:
        operation: `"orthogonalize"`, a function `(stack, coefficients, dtype)
            -> stack`. The stack has shape `(batch, n, m)` with `n <= m`, and
            each matrix has a Frobenius norm of at most 1. `coefficients` has
            one `(a, b, c)` per iteration, and `dtype` names the type to
            iterate in. The result may have any floating type. Or
            `"symmetric_product"`, a function `(x, y, z, alpha, beta) ->
            alpha * x @ y + beta * z` on stacks, in the type of `x`, for
            results that are known to be symmetric. If `z` is None, so is
            `y`, and the result is `x` times its transpose.
        backend: `"jax"`, `"tensorflow"` or `"torch"`.
        device: `"cpu"`, `"gpu"`, or `None` for any.

    Example:

    >>> @register_fast_path("orthogonalize", backend="torch", device="gpu")
    ... def orthogonalize(stack, coefficients, dtype):
    ...     for a, b, c in coefficients:
    ...         gram = stack @ stack.mT
    ...         stack = a * stack + (b * gram + c * gram @ gram) @ stack
    ...     return stack
    """
    operations = [field.name for field in dataclasses.fields(Registered)]
    checks.one_of(*operations)("operation", operation)
    checks.one_of("jax", "tensorflow", "torch")("backend", backend)
    checks.one_of("cpu", "gpu", None)("device", device)

    def register(function: Function) -> Function:
        _REGISTRATIONS.append(
            _Registration(operation, backend, device, function)
        )
        return function

    return register


def registered_for(device: str) -> Registered:
    """For each operation, the latest registration that fits."""
    return Registered(
        **{
            r.operation: r.function
            for r in _REGISTRATIONS
            if r.backend == keras.backend.backend()
            if r.device in (None, device)
        }
    )
