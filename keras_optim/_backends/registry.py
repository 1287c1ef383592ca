"""The registry of fast paths, and the ones that an optimizer ends up with."""

import dataclasses
from collections.abc import Callable
from typing import Any
from typing import NamedTuple

import keras

from keras_optim import _checks as checks
from keras_optim._contracts.backend import Backend
from keras_optim._contracts.backend import Function
from keras_optim._linalg import newton_schulz
from keras_optim._tensors import shape_of
from keras_optim._types import Coefficients
from keras_optim._types import Orthogonalize
from keras_optim._types import Tensor
from keras_optim._types import Variable

_PUBLIC = ("orthogonalize",)
_PRIVATE = (
    "_compile",  # (function of tensors) -> the same function, compiled
    "_inline",  # the same, for a function that a compiled one calls
    "_share",  # (orthogonalize, sharers) -> orthogonalize, shared out
    "_norms",  # as `norms.measure`
    "_to_bfloat16",  # as `dithering.to_bfloat16`
    "_to_sfp",  # as `dithering.to_sfp`
    "_from_sfp",  # as `dithering.from_sfp`
    "_adam",  # this and the next two: as `update.descend`, or None
    "_muon",
    "_elementwise",
    "_adam_in_place",  # (Descent) -> whether it could update without a copy
)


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
            iterate in. The result may have any floating type.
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
    if operation not in _PRIVATE:
        checks.one_of(*_PUBLIC)("operation", operation)
    checks.one_of("jax", "tensorflow", "torch")("backend", backend)
    checks.one_of("cpu", "gpu", None)("device", device)

    def register(function: Function) -> Function:
        _REGISTRATIONS.append(
            _Registration(operation, backend, device, function)
        )
        return function

    return register


@dataclasses.dataclass(frozen=True)
class FastPaths:
    """The fast paths of one optimizer. The defaults are the plain rule."""

    device: str = "cpu"
    functions: dict[str, Callable[..., Any]] = dataclasses.field(
        default_factory=dict
    )
    product_dtype: str = "float32"
    chunk_size: int = 1
    sharers: Any = None
    shared: Orthogonalize | None = None

    @classmethod
    def resolve(
        cls,
        wanted: bool | str,
        backend: Backend,
        weight: Variable,
        sharers: Any,
    ) -> "FastPaths":
        device, name = backend.device(weight), keras.backend.backend()
        functions = {
            r.operation: r.function
            for r in _REGISTRATIONS
            if wanted and r.backend == name and r.device in (None, device)
        }
        if not functions:
            if wanted is True:
                raise ValueError(
                    f"No fast path can run on the {name} backend with a "
                    f"{device} device. Use `fast_path='auto'`. Received: "
                    "fast_path=True"
                )
            return cls(device)
        paths = cls(
            device,
            functions,
            backend.product_dtype(weight),
            backend.chunk_size["cpu" if device == "cpu" else "gpu"],
            sharers,
        )
        if sharers is not None and "_share" in functions:
            shared = functions["_share"](paths.orthogonalize, sharers)
            paths = dataclasses.replace(paths, shared=shared)
        return paths

    @property
    def devices(self) -> int:
        return 1 if self.sharers is None else len(self.sharers)

    def pick(self, operation: str, plain: Function) -> Function:
        """The fast path for `operation`, or else `plain`."""
        return self.functions.get(operation, plain)  # type: ignore[return-value]

    @property
    def compiles(self) -> bool:
        return "_compile" in self.functions

    def inline(self, function: Function) -> Function:
        """Traces `function` once per shape, however often a step calls it."""
        return self.pick("_inline", lambda same: same)(function)

    def compile(self, function: Function) -> Function:
        return self.pick("_compile", lambda same: same)(function)

    def kernel(self, rule: Any) -> Callable[..., Any] | None:
        """The fast path that replaces `rule` and its decay, if there is one."""
        if rule.lazy:
            return None
        fallback = (
            self.functions.get("_elementwise") if rule.elementwise else None
        )
        return self.functions.get(f"_{rule.family}", fallback)

    def in_place_kernel(self, rule: Any) -> Callable[..., bool] | None:
        """As `kernel`, but one that needs no scratch memory."""
        if rule.lazy or not rule.shared_clock:
            return None
        return self.functions.get(f"_{rule.family}_in_place")

    def alone(self) -> "FastPaths":
        """These paths without any sharing between devices."""
        return dataclasses.replace(self, sharers=None, shared=None)

    def orthogonalize(
        self, stack: Tensor, coefficients: Coefficients, dtype: str
    ) -> Tensor:
        function = self.shared or self.pick(
            "orthogonalize", newton_schulz.plain
        )
        result = function(stack, coefficients, dtype)
        if not hasattr(result, "shape") or shape_of(result) != shape_of(stack):
            raise ValueError(
                f"The fast path {function!r} must return a stack of the shape "
                f"that it got, {shape_of(stack)}. Received: "
                f"{getattr(result, 'shape', result)}"
            )
        return result

    def describe(self) -> str:
        if not self.functions:
            return "none (plain keras.ops)"
        engine = "XLA" if self.compiles else "fused kernels"
        return f"{engine} on {self.device}"
