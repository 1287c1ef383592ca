"""TensorFlow's paths, and where they run under XLA."""

import functools
import sys
from collections.abc import Sequence

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.framework import config

from keras_optim._backends.tensorflow import replicas
from keras_optim._backends.xla.pacing import Pacing
from keras_optim._backends.xla.stacks import XlaStacks
from keras_optim._backends.xla.traced import Traced
from keras_optim._linalg import newton_schulz
from keras_optim._step.paths import Kernels
from keras_optim._step.paths import Path
from keras_optim._types import Coefficients
from keras_optim._types import Function
from keras_optim._types import Orthogonalize
from keras_optim._types import Tensor


def paths(kernels: Kernels) -> list[Path]:
    return [
        Pacing(kernels),
        TensorFlowStacks(kernels),
        TensorFlowTraced(kernels),
    ]


class TensorFlowProducts(newton_schulz.Products):
    def matmul(self, x: Tensor, y: Tensor | None) -> Tensor:
        if tf.executing_eagerly() or x.dtype.size > 2:
            return super().matmul(x, y)
        # XLA's CPU kernel for this product fails at run time if a transpose is
        # folded into its left operand.
        return tf.raw_ops.BatchMatMulV3(
            x=xla.optimization_barrier(x)[0],
            y=x if y is None else y,
            Tout=tf.float32,
            adj_y=y is None,
        )


class TensorFlowStacks(XlaStacks):
    def iterate(
        self, stack: Tensor, coefficients: Coefficients, dtype: str
    ) -> Tensor:
        return self._iteration(stack, coefficients, dtype)

    @functools.cached_property
    def _iteration(self) -> Orthogonalize:
        products = (
            TensorFlowProducts if _may_use_xla() else newton_schulz.Products
        )(
            self.kernels.registered.symmetric_product,
            self.kernels.primitives.matmul,
        )
        fast = functools.partial(newton_schulz.fast, products)
        return _with_xla(fast) if _may_use_xla() else fast


class TensorFlowTraced(Traced):
    @property
    def engine(self) -> str:
        if self.uses_xla:
            return super().engine
        return f"TensorFlow's own operations on {self.device}"

    def compile(self, function: Function) -> Function:
        return _with_xla(function) if self.uses_xla else function

    def trace(self, function: Function) -> Function:
        return tf.function(function, autograph=False)

    def barrier(self, tensors: list[Tensor]) -> list[Tensor]:
        if not self._has_xla_operations:
            return tensors
        return list(xla.optimization_barrier(*tensors))

    def sum_each(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self._has_xla_operations:
            return [tf.reduce_sum(x) for x in tensors]
        count, dtype = len(tensors), tensors[0].dtype

        @tf.function(autograph=False)
        def add(*pairs: Tensor) -> list[Tensor]:
            return [a + b for a, b in zip(pairs[:count], pairs[count:])]

        return xla.variadic_reduce(
            tensors,
            [tf.zeros((), dtype)] * count,
            list(range(len(tensors[0].shape))),
            add.get_concrete_function(*[tf.TensorSpec((), dtype)] * 2 * count),
        )

    @property
    def _has_xla_operations(self) -> bool:
        return self.uses_xla and not tf.config.functions_run_eagerly()

    @functools.cached_property
    def uses_xla(self) -> bool:
        plan = self.kernels.plan
        variables = [*(p.weight for p in plan.parameters), *plan.counters]
        # A function that XLA compiles can use the variables of only one device.
        devices = {replicas.copies(v)[0].device for v in variables}
        return (
            _may_use_xla()
            and len(devices) == 1
            and not any(
                # XLA's eigensolver stops at float32's precision.
                (p.dtype == "float64" and p.rule.scope in ("matrix", "tensor"))
                # A constraint of the user's may use operations that XLA lacks.
                or p.has_custom_constraint
                for p in plan.parameters
            )
        )


def _may_use_xla() -> bool:
    """Keras avoids XLA on Apple's GPUs, and where results must repeat."""
    is_apple = sys.platform == "darwin" and tf.config.list_physical_devices(
        "GPU"
    )
    return not (is_apple or config.is_op_determinism_enabled())


def _with_xla(function: Function) -> Function:
    return tf.function(function, jit_compile=True, autograph=False)
