"""TensorFlow's operations on tensors."""

from typing import Any

import tensorflow as tf

from keras_optim._backends.xla import pacing
from keras_optim._contracts.primitives import Primitives
from keras_optim._types import SparseRows
from keras_optim._types import Tensor


class TensorFlowPrimitives(Primitives):
    rows_stand_for_dense = True

    def once(self, x: Tensor) -> Tensor:
        return pacing.once(x)

    def after(self, x: Tensor, earlier: Tensor) -> Tensor:
        return pacing.after_all_of(x, earlier)

    def matmul(self, x: Tensor, y: Tensor) -> Tensor:
        if x.dtype != tf.float32 or not _uses_tf32():
            return x @ y
        # TF32 is switched for the whole process, and XLA looks at the switch
        # when it compiles. Three such products give float32's precision.
        (x, x_rest), (y, y_rest) = _split_for_tf32(x), _split_for_tf32(y)
        return x @ y + (x @ y_rest + x_rest @ y)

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


def capabilities() -> list[int]:
    """The major compute capability of each visible GPU."""
    gpus = tf.config.get_visible_devices("GPU")
    details = map(tf.config.experimental.get_device_details, gpus)
    return [x.get("compute_capability", (0, 0))[0] for x in details]


def _uses_tf32() -> bool:
    is_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    return is_enabled and max(capabilities(), default=0) >= 8


def _split_for_tf32(x: Tensor) -> tuple[Tensor, Tensor]:
    """The leading 11 bits of each value, which TF32 keeps, and the rest."""
    leading = tf.bitcast(tf.bitcast(x, tf.int32) & -(2**13), tf.float32)
    return leading, x - leading
