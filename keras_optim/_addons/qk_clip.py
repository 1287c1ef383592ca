"""Kimi K2's clip of attention logits (Kimi Team, arXiv:2507.20534)."""

import contextlib
import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_optim import _checks as checks
from keras_optim._backends import BACKEND
from keras_optim._compat import hooks
from keras_optim._compat import internals
from keras_optim._tensors import cast
from keras_optim._tensors import compute_dtype_of
from keras_optim._tensors import dtype_of
from keras_optim._tensors import to_numpy
from keras_optim._types import Tensor
from keras_optim._types import Variable

_ATTENTION = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)


class QKClip(keras.callbacks.Callback):
    """Keeps each attention head's largest logit at or below a threshold.

    It runs the model on `x`, eagerly, and measures each head's largest logit
    that no mask hides. Where that is above the threshold, it scales the head's
    query and key by `sqrt(threshold / logit)`. Where heads share a key, it
    scales the query alone, by the whole ratio. Layers are clipped in the order
    in which they run, so each is measured behind the clipped ones.

    It serves Keras's `MultiHeadAttention` and `GroupQueryAttention`. Frozen
    projections stay as they are.

    Args:
        x: A batch of the model's inputs. A few sequences are enough.
        threshold: The largest logit.
        every: The training steps from one clip to the next.

    Attributes:
        largest: By each layer's path, its heads' logits before the latest clip.

    Example:

    >>> clip = callbacks.QKClip(np.ones((2, 8, 4)), threshold=50.0, every=10)
    """

    def __init__(
        self, x: Any, threshold: float = 100.0, every: int = 1
    ) -> None:
        super().__init__()
        self.x = x
        self.threshold = checks.POSITIVE("threshold", threshold)
        self.every = checks.integer(1)("every", every)
        self.largest: dict[str, np.ndarray] = {}
        self._batch, self._waited = -1, 0

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        self._layers()

    def on_epoch_begin(
        self, epoch: int, logs: dict[str, Any] | None = None
    ) -> None:
        self._batch = -1

    def on_train_batch_end(
        self, batch: int, logs: dict[str, Any] | None = None
    ) -> None:
        self._waited += max(batch - self._batch, 1)
        self._batch = batch
        if self._waited >= self.every:
            self._waited %= self.every
            BACKEND.entry_point(self._clip)()

    def _clip(self) -> None:
        x = keras.tree.map_structure(ops.convert_to_tensor, self.x)
        with contextlib.ExitStack() as stack:
            for layer in self._layers():
                adjust = functools.partial(self._adjust, layer)
                stack.enter_context(hooks.watching_attention(layer, adjust))
            self.model(x, training=False)

    def _adjust(
        self, layer: keras.Layer, logits: Tensor, head_axis: int
    ) -> tuple[Tensor, Tensor]:
        """Scales the weights, and returns the factors for this call's heads."""
        rank = len(logits.shape)
        others = [axis for axis in range(rank) if axis != head_axis % rank]
        largest = self.largest[layer.path] = to_numpy(ops.max(logits, others))
        is_over = np.isfinite(largest) & (largest > self.threshold)
        ratio = self.threshold / np.where(is_over, largest, self.threshold)
        query, key = map(_head_weights, internals.query_and_key(layer))
        key = key if key and key[0].shape[-2] == len(ratio) else []
        share = 1 / max(bool(query) + bool(key), 1)
        factors = []
        for weights in (query, key):
            factor = ops.convert_to_tensor(
                ratio ** (share * bool(weights)), "float32"
            )
            for weight in weights if is_over.any() else ():
                value = BACKEND.store().read(weight)
                wide = cast(value, compute_dtype_of(dtype_of(weight)))
                scaled = wide * cast(factor[:, None], dtype_of(wide))
                BACKEND.assign(weight, cast(scaled, dtype_of(weight)))
            factors.append(factor)
        return factors[0], factors[1]

    def _layers(self) -> list[keras.Layer]:
        layers = internals.layers_of(self.model)
        if found := [
            layer for layer in layers if isinstance(layer, _ATTENTION)
        ]:
            return found
        raise ValueError(
            "`QKClip` needs a model with Keras's `MultiHeadAttention` or "
            f"`GroupQueryAttention`. Received: model={self.model.name!r}"
        )


def _head_weights(projection: keras.Layer) -> list[Variable]:
    """The weights to scale. Their last axis but one runs over the heads."""
    if not projection.trainable:
        return []
    if projection.lora_enabled or projection.quantization_mode:
        raise ValueError(
            f"`QKClip` cannot scale '{projection.path}', whose kernel is "
            "quantized, or frozen under LoRA."
        )
    return projection.trainable_weights
