"""`tf.train.Checkpoint` reads only the type that it would write.

It does read any shape. So a variable keeps the type that older checkpoints hold
for it, and the shape tells today's values from theirs.
"""

import math
from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_optim._backends.checkpoints import Checkpoints
from keras_optim._backends.tensorflow.store import EveryCopyStore
from keras_optim._types import Tensor
from keras_optim._types import Variable

_STORE = EveryCopyStore()


class TensorFlowCheckpoints(Checkpoints):
    def save_as_int32(self, counter: Variable) -> None:
        # The variable is int64, as TensorFlow keeps int32 ones on the host,
        # where XLA on a GPU cannot reach them.
        self._save_as(counter, lambda x: tf.cast(x, tf.int32), lambda x: x)

    def save_as_bits(self, variable: Variable, dtype: str) -> None:
        def decode(x: Tensor) -> Tensor:
            # Today's checkpoints hold float32's bits, which take one axis more.
            # Older ones hold the low-bit values themselves.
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
                # The checkpoint was saved under the other `weight_rounding`.
                return tf.zeros(variable.shape)
            x = tf.reshape(tf.bitcast(x, variable.dtype), [-1])
            return tf.reshape(x[:size], variable.shape)

        self._save_as(variable, encode, decode)

    def save_as_vector(
        self, scalar: Variable, convert: Callable[[Tensor], Tensor]
    ) -> None:
        def decode(x: Tensor) -> Tensor:
            return x[0] if x.shape.rank else convert(x)

        self._save_as(scalar, lambda x: x[None], decode)

    def save_with(
        self,
        scalar: Variable,
        riders: Callable[[], Sequence[Variable]],
        restore: Callable[[Any], None],
    ) -> None:
        def encode(x: Tensor) -> Tensor:
            bits = (tf.bitcast(_STORE.read(v), tf.float32) for v in riders())
            return tf.concat([tf.reshape(y, [-1]) for y in (x, *bits)], 0)

        def decode(x: Tensor) -> Tensor:
            restore(x[1:] if x.shape.rank else None)
            return x[0] if x.shape.rank else x

        self._save_as(scalar, encode, decode)

    def unpack(self, bits: Any, riders: Sequence[Variable]) -> bool:
        widths = [tf.as_dtype(v.dtype).size // 4 for v in riders]
        sizes = [math.prod(v.shape) * n for v, n in zip(riders, widths)]
        if sum(sizes) != len(bits):
            return False
        for variable, n, part in zip(riders, widths, tf.split(bits, sizes)):
            part = tf.reshape(part, [*variable.shape, *[n] * (n > 1)])
            _STORE.write(variable, tf.bitcast(part, variable.dtype))
        return True

    def _save_as(self, variable: Variable, encode: Any, decode: Any) -> None:
        # A SavedModel records the variable's own type and shape, so an export
        # must get the value as it is.
        is_exported, tracked = [False], variable._trackable_children

        def children(save_type: Any = "checkpoint", **options: Any) -> Any:
            is_exported[0] = save_type == "savedmodel"
            return tracked(save_type, **options)

        def serialize() -> dict[str, Tensor]:
            value = _STORE.read(variable)
            return {
                "VARIABLE_VALUE": value if is_exported[0] else encode(value)
            }

        def restore(tensors: dict[str, Tensor]) -> Any:
            value = tensors["VARIABLE_VALUE"]
            is_own = is_exported[0] and not tf.executing_eagerly()
            return _STORE.write(variable, value if is_own else decode(value))

        variable._trackable_children = children
        variable._serialize_to_tensors = serialize
        variable._restore_from_tensors = restore

    def export_with(
        self, optimizer: Any, variables: Callable[[], Sequence[Variable]]
    ) -> None:
        tracked = optimizer._trackable_children

        def children(save_type: Any = "checkpoint", **options: Any) -> Any:
            is_export = save_type == "savedmodel"
            extra = {v.name: v for v in variables() if is_export}
            return {**tracked(save_type, **options), **extra}

        vars(optimizer)["_trackable_children"] = children
