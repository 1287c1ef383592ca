"""TensorFlow: the step on each replica's own variables, under XLA."""

import functools
from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from keras_optim._backends.registry import register_fast_path
from keras_optim._backends.tensorflow import replicas
from keras_optim._contracts import backend as base
from keras_optim._contracts.store import Store
from keras_optim._linalg import newton_schulz
from keras_optim._types import Coefficients
from keras_optim._types import Scalar
from keras_optim._types import SparseRows
from keras_optim._types import Tensor
from keras_optim._types import Variable


class TensorFlowStore(Store):
    """Assigns in place, inside `tf.cond` where a flag is not known."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        self.copies = {id(v): replicas.own_copy(v) for v in variables}

    def read(self, variable: Variable) -> Tensor:
        return self.copies[id(variable)].read_value()

    def write(self, variable: Variable, value: Tensor) -> None:
        copy = self.copies[id(variable)]
        copy.assign(tf.cast(value, copy.dtype), read_value=False)

    def read_rows(self, variable: Variable, rows: Tensor) -> Tensor:
        return self.copies[id(variable)].sparse_read(rows)

    def write_rows(
        self, variable: Variable, rows: Tensor, values: Tensor
    ) -> None:
        handle = self.copies[id(variable)].handle
        tf.raw_ops.ResourceScatterUpdate(
            resource=handle, indices=rows, updates=values
        )

    def is_known(self, flag: Tensor) -> bool:
        return tf.executing_eagerly()

    def when_unknown(
        self,
        flag: Tensor,
        body: Callable[[], None],
        variables: Sequence[Variable],
    ) -> None:
        def run() -> None:
            body()  # Both branches must return nothing.

        tf.cond(flag, run, lambda: None)


class EveryCopyStore(Store):
    """Writes to all replicas of this process, in any context."""

    def read(self, variable: Variable) -> Tensor:
        return replicas.copies(variable)[0].read_value()

    def write(self, variable: Variable, value: Tensor) -> None:
        for copy in replicas.copies(variable):
            copy.assign(tf.cast(value, copy.dtype))


class TensorFlowBackend(base.Backend):
    is_stateless = False

    def device(self, weight: Variable) -> str:
        name = replicas.copies(weight)[0].device
        return (tf.DeviceSpec.from_string(name).device_type or "cpu").lower()

    def product_dtype(self, weight: Variable) -> str:
        device = self.device(weight)
        if device == "cpu":
            return base.cpu_product_dtype()
        if device == "tpu":
            return "bfloat16"
        capabilities = [
            tf.config.experimental.get_device_details(gpu).get(
                "compute_capability", (0, 0)
            )[0]
            for gpu in tf.config.get_visible_devices("GPU")
        ]
        return base.gpu_product_dtype(min(capabilities, default=0))

    def sharers(self, wrapper: Any) -> range | None:
        count = tf.distribute.get_strategy().num_replicas_in_sync
        return range(count) if count > 1 else None

    def entry_point(self, function: base.Function) -> base.Function:
        return tf.autograph.experimental.do_not_convert(function)

    def eagerly(self) -> Any:
        return tf.init_scope()

    def creating_constants(self) -> Any:
        return replicas.without_broadcast()

    def store(self) -> Store:
        return EveryCopyStore()

    def run(self, step: Any, inputs: Any) -> None:
        store = TensorFlowStore(step.variables)
        if (bad_index := inputs.vetoes.get("bad_index")) is not None:
            # XLA drops the assertion. The step is then skipped and counted.
            if tf.executing_eagerly():
                store.refuse(bool(bad_index), step.bad_index_message)
            else:
                tf.debugging.Assert(~bad_index, [step.bad_index_message])
        key = id(store.copies[id(step.calls)])
        if key not in step.compiled:
            compile_ = step.paths.compile if _suits_xla(step) else lambda f: f
            if replicas.shares_work(step):
                step.compiled[key] = replicas.SharedStep(step, store, compile_)
            else:
                step.compiled[key] = compile_(functools.partial(step, store))
        step.compiled[key](inputs)

    def sum_over_replicas(
        self, gradients: dict[int, Any], skip: Tensor | None, sharers: Any
    ) -> tuple[dict[int, Any], Tensor | None]:
        return replicas.sum_gradients(gradients, skip)

    def is_mutable(self, tensor: Tensor) -> bool:
        return isinstance(tensor, tf.Variable)

    def is_readable(self, variable: Variable) -> bool:
        return tf.executing_eagerly()

    def scalar(self, value: Any, dtype: str) -> Scalar:
        if isinstance(value, int):
            value = float(value)
        return tf.reshape(
            tf.cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype), ()
        )

    def is_dense(self, gradient: Any) -> bool:
        return isinstance(gradient, tf.Tensor)

    def dense(self, gradient: Any, dtype: str) -> Tensor:
        if not tf.is_tensor(gradient):
            gradient = tf.convert_to_tensor(gradient, dtype_hint=dtype)
        return super().dense(gradient, dtype)

    def rows(self, gradient: Any) -> SparseRows | None:
        if isinstance(gradient, tf.IndexedSlices):
            return SparseRows(gradient.indices, gradient.values)
        return None

    def pad(self, gradient: SparseRows, filler: int) -> SparseRows:
        # XLA compiles anew for each length, so allow only powers of two.
        indices, values = gradient
        size = (
            tf.size(indices) if indices.shape[0] is None else indices.shape[0]
        )
        powers = tf.constant([2**k for k in range(31)])
        missing = tf.reduce_min(tf.where(powers >= size, powers, 2**30)) - size
        if isinstance(size, int):
            missing = (1 << max(size - 1, 0).bit_length()) - size
        padding = [[0, missing]] + [[0, 0]] * (len(values.shape) - 1)
        return SparseRows(
            tf.pad(indices, padding[:1], constant_values=filler),
            tf.pad(values, padding),
        )

    def sum_rows(self, values: Tensor, places: Tensor, count: int) -> Tensor:
        return tf.math.unsorted_segment_sum(values, places, count)


def _suits_xla(step: Any) -> bool:
    # XLA's eigensolver stops at float32's precision.
    rules = step.plan.rules.values()
    if step.plan.dtype == "float64" and any(r.decomposes for r in rules):
        return False
    # A constraint of the user's may use operations that XLA lacks.
    stock = tuple(vars(keras.constraints).values())
    constraints = [entry.constraint for entry in step.plan.entries]
    return all(c is None or type(c) in stock for c in constraints)


BACKEND = TensorFlowBackend()


@register_fast_path("_compile", backend="tensorflow")
def compile_with_xla(function: base.Function) -> base.Function:
    return tf.function(function, jit_compile=True, autograph=False)


@register_fast_path("_inline", backend="tensorflow")
def trace(function: base.Function) -> base.Function:
    return tf.function(function, autograph=False)


def _matmul(x: Tensor, y: Tensor | None) -> Tensor:
    if tf.executing_eagerly() or x.dtype.size > 2:
        return newton_schulz.widened_matmul(x, y)
    # As on JAX, a transpose must not be folded into the left operand.
    return tf.raw_ops.BatchMatMulV3(
        x=xla.optimization_barrier(x)[0],
        y=x if y is None else y,
        Tout=tf.float32,
        adj_y=y is None,
    )


@register_fast_path("orthogonalize", backend="tensorflow")
@compile_with_xla
def orthogonalize(
    stack: Tensor, coefficients: Coefficients, dtype: str
) -> Tensor:
    return newton_schulz.fast(
        stack, coefficients, dtype, newton_schulz.fuse(_matmul)
    )
