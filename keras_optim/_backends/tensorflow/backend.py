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
from keras_optim._backends.tensorflow.checkpoints import TensorFlowCheckpoints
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
    checkpoints = TensorFlowCheckpoints()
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
                # Under XLA this assertion is dropped. The step is then skipped
                # and counted instead.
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

    def is_initialized(self, variable: Variable) -> bool:
        return bool(replicas.copies(variable)[0].is_initialized())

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
