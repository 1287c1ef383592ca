"""A small byte-level transformer, and real text that needs no download."""

import pathlib
import sysconfig

import keras
import numpy as np
from keras import layers

LENGTH, HEADS, BATCH_SIZE = 64, 4, 16
Data = tuple[np.ndarray, np.ndarray]


def load_text() -> tuple[np.ndarray, np.ndarray]:
    """Python's standard library as bytes. Every tenth file is held out."""
    files = sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py"))
    held_out = files[::10]
    training = [file for file in files if file not in held_out]

    def read(paths: list[pathlib.Path]) -> np.ndarray:
        return np.frombuffer(
            b"".join(path.read_bytes() for path in paths), "uint8"
        )

    return read(training), read(held_out)


def sample(text: np.ndarray, count: int, seed: int) -> Data:
    """Random windows of the text, and the byte that follows each position."""
    starts = np.random.default_rng(seed).integers(
        len(text) - LENGTH, size=count
    )
    windows = text[starts[:, None] + np.arange(LENGTH + 1)].astype("int32")
    return windows[:, :-1], windows[:, 1:]


@keras.saving.register_keras_serializable("examples")
class Positions(layers.Layer):
    """Adds a learned vector for each position."""

    def build(self, shape: tuple[int, ...]) -> None:
        self.table = self.add_weight(shape[1:], "uniform", name="embeddings")

    def call(self, x: keras.KerasTensor) -> keras.KerasTensor:
        return x + self.table


def build_model(
    seed: int = 0, width: int = 64, blocks: int = 2, activation: str = "relu"
) -> keras.Model:
    keras.utils.set_random_seed(seed)
    tokens = keras.Input((LENGTH,), dtype="int32")
    x = layers.Embedding(256, width, name="token_embedding")(tokens)
    x = Positions(name="position_embedding")(x)
    for i in range(blocks):
        h = layers.LayerNormalization(name=f"attention_norm_{i}")(x)
        attention = layers.MultiHeadAttention(
            HEADS, width // HEADS, name=f"attention_{i}"
        )
        x = x + attention(h, h, use_causal_mask=True)
        h = layers.LayerNormalization(name=f"mlp_norm_{i}")(x)
        h = layers.Dense(4 * width, activation, name=f"mlp_in_{i}")(h)
        x = x + layers.Dense(width, name=f"mlp_out_{i}")(h)
    x = layers.LayerNormalization(name="final_norm")(x)
    return keras.Model(tokens, layers.Dense(256, name="head")(x))


def loss() -> keras.losses.Loss:
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def schedule(peak: float, steps: int) -> keras.optimizers.schedules.CosineDecay:
    """A linear warm-up over 5% of the steps, then a cosine down to 0."""
    warmup = max(steps // 20, 1)
    return keras.optimizers.schedules.CosineDecay(
        0.0, steps - warmup, warmup_target=peak, warmup_steps=warmup
    )
