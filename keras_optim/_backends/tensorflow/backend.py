"""TensorFlow: the step on each replica's own variables, under XLA."""

import contextlib
import functools
from collections.abc import Container
from typing import Any

import tensorflow as tf

from keras_optim._backends import hardware
from keras_optim._backends.base import Backend
from keras_optim._backends.base import Peek
from keras_optim._backends.base import Run
from keras_optim._backends.tensorflow import replicas
from keras_optim._backends.tensorflow import sharing
from keras_optim._backends.tensorflow.guard import TensorFlowGuard
from keras_optim._backends.tensorflow.paths import TensorFlowTraced
from keras_optim._backends.tensorflow.paths import paths
from keras_optim._backends.tensorflow.primitives import TensorFlowPrimitives
from keras_optim._backends.tensorflow.primitives import capabilities
from keras_optim._backends.tensorflow.store import EveryCopyStore
from keras_optim._backends.tensorflow.store import TensorFlowStore
from keras_optim._contracts.store import Store
from keras_optim._step import interrupts
from keras_optim._step.call import Call
from keras_optim._step.step import Step
from keras_optim._types import Function
from keras_optim._types import Scalar
from keras_optim._types import Tensor
from keras_optim._types import Variable


class TensorFlowBackend(Backend):
    is_stateless = False
    primitives = TensorFlowPrimitives()
    guard = TensorFlowGuard()
    loading_methods = ("assign", "_restore_from_tensors")
    fast_paths = staticmethod(paths)

    def device(self, weight: Variable) -> str:
        name = replicas.copies(weight)[0].device
        return (tf.DeviceSpec.from_string(name).device_type or "cpu").lower()

    def product_dtype(self, weight: Variable) -> str:
        device = self.device(weight)
        if device == "cpu":
            return hardware.cpu_product_dtype()
        if device == "tpu":
            return "bfloat16"
        return hardware.gpu_product_dtype(min(capabilities(), default=0))

    def replicas(self, wrapper: Any) -> range | None:
        strategy = tf.distribute.get_strategy()
        tpus = (
            tf.distribute.TPUStrategy,
            tf.distribute.experimental.TPUStrategy,
        )
        if isinstance(strategy, tpus):
            raise ValueError(
                "keras_optim does not support `TPUStrategy`. On a TPU, use the "
                "JAX backend with `keras.distribution`."
            )
        count = strategy.num_replicas_in_sync
        return range(count) if count > 1 else None

    def entry_point(self, function: Function) -> Function:
        return tf.autograph.experimental.do_not_convert(function)

    def eagerly(self) -> Any:
        return tf.init_scope()

    def creating_constants(self) -> Any:
        return replicas.without_broadcast()

    def beside(self, weight: Variable) -> Any:
        if tf.distribute.has_strategy():
            return super().beside(weight)
        first, *others = replicas.copies(weight)
        if others:
            return first.distribute_strategy.scope()
        return tf.device(first.device)

    def save_as_int32(self, counter: Variable) -> None:
        # The variable is int64, as TensorFlow keeps int32 ones on the host,
        # where XLA on a GPU cannot reach them.
        self._save_as(counter, lambda x: tf.cast(x, tf.int32), lambda x: x)

    def save_as_bits(self, variable: Variable, dtype: str) -> None:
        def decode(x: Tensor) -> Tensor:
            # The bits have an axis more. Older checkpoints hold the values.
            is_bits = x.shape.rank > len(variable.shape)
            return tf.bitcast(x, tf.float32) if is_bits else x

        self._save_as(variable, lambda x: tf.bitcast(x, dtype), decode)

    def save_in_pairs(
        self, variable: Variable, rank: int, convert: Any
    ) -> None:
        size = tf.TensorShape(variable.shape).num_elements()

        def encode(x: Tensor) -> Tensor:
            x = tf.pad(tf.reshape(x, [-1]), [[0, 1]]) if size % 2 else x
            return tf.bitcast(tf.reshape(x, [-1, *[1] * rank, 2]), tf.float32)

        def decode(x: Tensor) -> Tensor:
            if x.shape.rank == rank:
                return convert(x)
            if x.shape[0] != (size + 1) // 2 or len(variable.shape) != rank:
                return tf.zeros(variable.shape)  # It is of the other rounding.
            x = tf.reshape(tf.bitcast(x, variable.dtype), [-1])
            return tf.reshape(x[:size], variable.shape)

        self._save_as(variable, encode, decode)

    def _save_as(self, variable: Variable, encode: Any, decode: Any) -> None:
        """`tf.train.Checkpoint` reads only the type that it would write."""
        # A SavedModel records the variable's own type, so it must get that.
        is_exported, tracked = [False], variable._trackable_children

        def children(save_type: Any = "checkpoint", **options: Any) -> Any:
            is_exported[0] = save_type == "savedmodel"
            return tracked(save_type, **options)

        def serialize() -> dict[str, Tensor]:
            value = self.store().read(variable)
            return {
                "VARIABLE_VALUE": value if is_exported[0] else encode(value)
            }

        def restore(tensors: dict[str, Tensor]) -> Any:
            value = tensors["VARIABLE_VALUE"]
            is_own = value.dtype == variable.dtype
            return self.store().write(
                variable, value if is_own else decode(value)
            )

        variable._trackable_children = children
        variable._serialize_to_tensors = serialize
        variable._restore_from_tensors = restore

    def export_with(
        self, optimizer: Any, variables: dict[str, Variable]
    ) -> None:
        tracked = optimizer._trackable_children

        def children(save_type: Any = "checkpoint", **options: Any) -> Any:
            extra = variables if save_type == "savedmodel" else {}
            return {**tracked(save_type, **options), **extra}

        vars(optimizer)["_trackable_children"] = children

    def peeker(self) -> Peek:
        def peek(counter: Variable, tag: int) -> tuple[int, int] | None:
            if self.device(counter) != "cpu" or tf.distribute.has_strategy():
                return None
            return tag, int(self.store().read(counter))

        return peek

    def store(self) -> Store:
        return EveryCopyStore()

    def compile(self, step: Step) -> Run:
        programs: dict[int, Run] = {}  # One for each replica.

        def run(call: Call) -> None:
            store = TensorFlowStore(step.variables)
            if (flag := call.has_bad_index) is not None:
                # XLA drops the assertion. The step is then skipped and counted.
                if not tf.executing_eagerly():
                    tf.debugging.Assert(~flag, [step.bad_index_message])
                elif flag:
                    raise ValueError(step.bad_index_message)
            key = id(store.copies[id(step.variables[0])])
            if key not in programs:
                programs[key] = _program(step, store)
            is_eager = tf.executing_eagerly()
            with (
                interrupts.deferred() if is_eager else contextlib.nullcontext()
            ):
                if tf.distribute.has_strategy():
                    programs[key](call)
                    return
                with tf.device(replicas.copies(step.variables[0])[0].device):
                    programs[key](call)
                replicas.mirror(step.variables)

        return run

    def sum_over_replicas(
        self,
        gradients: dict[int, Any],
        skip: Tensor | None,
        devices: Any,
        maxima: Container[int],
    ) -> tuple[dict[int, Any], Tensor | None]:
        return replicas.sum_gradients(gradients, skip, maxima)

    def is_mutable(self, tensor: Tensor) -> bool:
        return isinstance(tensor, tf.Variable)

    def is_readable(self, variable: Variable) -> bool:
        return tf.executing_eagerly()

    def is_tracing(self, variable: Variable) -> bool:
        return not tf.executing_eagerly()

    def scalar(self, value: Any, dtype: str) -> Scalar:
        if isinstance(value, int):
            value = float(value)
        x = tf.convert_to_tensor(value, dtype_hint=dtype)
        x = x if x.dtype == dtype else tf.cast(x, dtype)
        return x if x.shape.rank == 0 else tf.reshape(x, ())


def _program(step: Step, store: TensorFlowStore) -> Run:
    path = step.kernels.last
    if not isinstance(path, TensorFlowTraced):
        return functools.partial(step, store)
    if sharing.shares_work(step):
        return sharing.SharedStep(step, store, path.compile)
    return path.compile(functools.partial(step, store))


BACKEND = TensorFlowBackend()
