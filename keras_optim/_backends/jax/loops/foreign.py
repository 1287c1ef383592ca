"""A handler as an operation of JAX, which every transformation can take."""

import dataclasses
import functools
from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

import jax

from keras_optim._types import Tensor


@dataclasses.dataclass(frozen=True)
class Operation:
    """A call through XLA's foreign function interface.

    Attributes:
        target: XLA's name for the handler.
        plain: The same in JAX's own operations. It runs under `vmap` and
            `grad`, on other devices, and in exported programs.
        written: For each result, the argument that it replaces in place.
            Without any, the result is a float32 for each argument.
    """

    target: str
    plain: Callable[..., Sequence[Tensor]]
    written: tuple[int, ...] = ()

    def __call__(self, *arguments: Tensor) -> Sequence[Tensor]:
        return _primitive().bind(*arguments, operation=self)


@functools.cache
def _primitive() -> Any:
    """Made at first use, so a JAX that has changed costs only the loops."""
    from jax.extend import core
    from jax.interpreters import ad
    from jax.interpreters import batching
    from jax.interpreters import mlir

    anywhere = mlir.lower_fun(_plain, multiple_results=True)

    def on_cpu(context: Any, *arguments: Any, operation: Operation) -> Any:
        if context.module_context.lowering_parameters.for_export:
            return anywhere(context, *arguments, operation=operation)
        aliases = {i: place for place, i in enumerate(operation.written)}
        return jax.ffi.ffi_lowering(
            operation.target, operand_output_aliases=aliases
        )(context, *arguments)

    def derivative(primals: Any, tangents: Any, operation: Operation) -> Any:
        tangents = tuple(map(ad.instantiate_zeros, tangents))
        return jax.jvp(operation.plain, tuple(primals), tangents)

    primitive = core.Primitive("keras_optim_loops")
    primitive.multiple_results = True
    primitive.def_impl(_plain)
    primitive.def_abstract_eval(_types)
    mlir.register_lowering(primitive, anywhere)
    mlir.register_lowering(primitive, on_cpu, platform="cpu")
    batching.primitive_batchers[primitive] = _batched
    ad.primitive_jvps[primitive] = derivative
    return primitive


def _plain(*arguments: Tensor, operation: Operation) -> Sequence[Tensor]:
    return operation.plain(*arguments)


def _types(*avals: Any, operation: Operation) -> list[Any]:
    if not operation.written:
        return [jax.core.ShapedArray((len(avals),), jax.numpy.float32)]
    return [avals[i].update(weak_type=False) for i in operation.written]


def _batched(arguments: Any, axes: Any, operation: Operation) -> Any:
    results = jax.vmap(operation.plain, tuple(axes))(*arguments)
    return results, [0] * len(results)
