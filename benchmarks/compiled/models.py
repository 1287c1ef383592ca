"""The models and optimizers whose steps are compiled, counted and timed."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

import keras_optim

Batch = tuple[np.ndarray, np.ndarray]
Task = tuple[keras.Model, Batch]


def transformer(
    width: int = 512,
    depth: int = 4,
    words: int = 8192,
    batch: tuple[int, int] = (4, 64),
) -> Task:
    """By default 21M weights in 69 variables, on 4 texts of 64 tokens."""
    tokens = keras.Input(batch[1:], dtype="int32")
    x = layers.Embedding(words, width)(tokens)
    for _ in range(depth):
        normed = layers.LayerNormalization()(x)
        # Flash attention would need cuDNN, and so a card.
        attend = layers.MultiHeadAttention(8, width // 8, flash_attention=False)
        x += attend(normed, normed)
        wide = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
        x += layers.Dense(width)(wide)
    logits = layers.Dense(words, name="head")(layers.LayerNormalization()(x))
    return keras.Model(tokens, logits), (_ids(words, *batch),) * 2


def large_batch() -> Task:
    """The transformer on 32 texts of 256 tokens, as a GPU would train it."""
    return transformer(batch=(32, 256))


def cnn() -> Task:
    """Eight 3×3 convolutions, 4.7M weights, on 8 images of 32×32."""
    stack = [keras.Input((32, 32, 3))]
    for filters in (64, 128, 256, 512):
        for stride in (1, 2):
            stack += [
                layers.Conv2D(filters, 3, stride, "same", use_bias=False),
                layers.BatchNormalization(),
                layers.ReLU(),
            ]
    stack += [layers.GlobalAveragePooling2D(), layers.Dense(10, name="head")]
    images = np.random.default_rng(0).random((8, 32, 32, 3), "float32")
    return keras.Sequential(stack), (images, _ids(10, 8))


def table() -> Task:
    """A table of 250,000 × 128 under two layers, on 256 bags of 16 ids."""
    stack = [
        keras.Input((16,), dtype="int32"),
        layers.Embedding(250_000, 128),
        layers.GlobalAveragePooling1D(),
        layers.Dense(512, "relu"),
        layers.Dense(512, "relu"),
        layers.Dense(10, name="head"),
    ]
    return keras.Sequential(stack), (_ids(250_000, 256, 16), _ids(10, 256))


def _ids(count: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(count, size=shape, dtype="int32")


MODELS = {x.__name__: x for x in (transformer, large_batch, cnn, table)}
MIXED, HALF = "mixed_bfloat16", "bfloat16"
LEANEST = {"weight_rounding": "stochastic", "state_dtype": "sfp8"}

# Each has a dtype policy and a constructor. optax's run on JAX alone.
OPTIMIZERS: dict[str, tuple[str, Callable[[], Any] | None]] = {
    "Keras's SGD": (MIXED, keras.optimizers.SGD),
    "Keras's AdamW": (MIXED, keras.optimizers.AdamW),
    "optax's AdamW": (MIXED, None),
    "AdamW": (MIXED, keras_optim.AdamW),
    "Keras's Muon": (
        MIXED,
        # Keras's Muon would take the head for a hidden matrix.
        lambda: keras.optimizers.Muon(exclude_layers=["head"]),
    ),
    "optax's Muon": (MIXED, None),
    "Muon": (MIXED, keras_optim.Muon),
    "AutoMuon": (MIXED, keras_optim.AutoMuon),
    "AutoMuon, total_steps": (
        MIXED,
        lambda: keras_optim.AutoMuon(total_steps=10_000),
    ),
    "AutoMuon, strips of 64": (
        MIXED,
        lambda: keras_optim.AutoMuon(strip_width=64),
    ),
    "Keras's AdamW, 16-bit weights": (HALF, keras.optimizers.AdamW),
    "AdamW, leanest": (HALF, lambda: keras_optim.AdamW(**LEANEST)),
}


def loss() -> keras.losses.Loss:
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)
