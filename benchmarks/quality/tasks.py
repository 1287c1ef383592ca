"""The training tasks."""

import dataclasses
import functools
from collections.abc import Callable
from collections.abc import Sequence

import keras
import numpy as np
from keras import layers

from benchmarks.quality import data
from examples import byte_model
from examples.byte_model import Data


@dataclasses.dataclass
class Task:
    """A model by seed, and `count` training examples by seed.

    Attributes:
        rate: About AdamW's best. The searches go around it.
    """

    model: Callable[[int], keras.Model]
    examples: Callable[[int, int], Data]
    validation: Data
    batch_size: int
    rate: float
    loss: Callable[[], keras.losses.Loss] = byte_model.loss
    _starts: dict[int, list[np.ndarray]] = dataclasses.field(
        default_factory=dict, init=False
    )

    def start(self, seed: int) -> list[np.ndarray]:
        """The first values of the trainable weights."""
        if seed not in self._starts:
            weights = self.model(seed).trainable_weights
            self._starts[seed] = list(map(keras.ops.convert_to_numpy, weights))
        return self._starts[seed]


def sequential(
    stack: Callable[[], Sequence[layers.Layer]],
    parts: tuple[Data, Data],
    batch_size: int,
    rate: float,
    loss: Callable[[], keras.losses.Loss] = byte_model.loss,
) -> Task:
    """A stack of layers, with `parts` for training and for validation."""
    training, validation = parts

    def model(seed: int) -> keras.Model:
        keras.utils.set_random_seed(seed)
        x = validation[0]
        dtype = "int32" if x.dtype == "int32" else "float32"
        return keras.Sequential(
            [keras.Input(x.shape[1:], dtype=dtype), *stack()]
        )

    return Task(
        model, data.epochs(training), validation, batch_size, rate, loss
    )


def mlp(*widths: int) -> list[layers.Layer]:
    hidden = [layers.Dense(width, "relu") for width in widths[:-1]]
    return [*hidden, layers.Dense(widths[-1])]


def transformer(rate: float = 0.01, **sizes: int) -> Task:
    training, held_out = byte_model.load_text()
    return Task(
        functools.partial(byte_model.build_model, **sizes),
        lambda count, seed: byte_model.sample(training, count, seed),
        byte_model.sample(held_out, 512, seed=0),
        byte_model.BATCH_SIZE,
        rate,
    )


def large_transformer() -> Task:
    task = transformer(0.002, width=256, blocks=3)
    x, y = task.validation
    return dataclasses.replace(task, validation=(x[:256], y[:256]))


def lora() -> Task:
    from benchmarks.quality import lora

    return lora.task()


def cnn() -> Task:
    (x, y), (x_test, y_test) = data.fashion_mnist()

    def pixels(images: np.ndarray) -> np.ndarray:
        return images[..., None].astype("float32") / 128 - 0.5

    def examples(count: int, seed: int) -> Data:
        order = np.resize(
            np.random.default_rng(seed).permutation(len(x)), count
        )
        return pixels(x[order]), y[order]

    def model(seed: int) -> keras.Model:
        keras.utils.set_random_seed(seed)
        return keras.Sequential(
            [
                keras.Input((28, 28, 1)),
                layers.Conv2D(16, 3, strides=2, activation="relu"),
                layers.Conv2D(32, 3, strides=2, activation="relu"),
                layers.Conv2D(32, 3, activation="relu"),
                layers.Flatten(),
                layers.Dense(64, "relu"),
                layers.Dense(10),
            ]
        )

    return Task(
        model, examples, (pixels(x_test[:2048]), y_test[:2048]), 64, 0.008
    )
