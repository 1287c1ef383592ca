"""The training tasks of the quality benchmarks, and one run of one."""

import dataclasses
import gzip
import os
import pathlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

from examples import byte_model
from examples.byte_model import Data

WEIGHT_DECAY = 0.1
_DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"


@dataclasses.dataclass
class Task:
    """A model by seed, and `count` training examples by seed."""

    model: Callable[[int], keras.Model]
    examples: Callable[[int, int], Data]
    validation: Data
    batch_size: int


def transformer() -> Task:
    training, held_out = byte_model.load_text()
    return Task(
        byte_model.build_model,
        lambda count, seed: byte_model.sample(training, count, seed),
        byte_model.sample(held_out, 512, seed=0),
        byte_model.BATCH_SIZE,
    )


def cnn() -> Task:
    (x, y), (x_test, y_test) = _fashion_mnist()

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

    return Task(model, examples, (pixels(x_test[:2048]), y_test[:2048]), 64)


def train(
    task: Task,
    make: Callable[..., Any],
    rate: float,
    steps: int,
    seed: int,
    checks: int,
) -> list[float]:
    """The validation loss at `checks` evenly spaced points of one run."""
    model = compiled_model(task, make, rate, steps, seed)
    x, y = task.examples(steps * task.batch_size, seed)
    losses = []
    for part in zip(np.array_split(x, checks), np.array_split(y, checks)):
        model.fit(*part, batch_size=task.batch_size, shuffle=False, verbose=0)
        losses.append(
            model.evaluate(*task.validation, batch_size=32, verbose=0)
        )
    return losses


def compiled_model(
    task: Task, make: Callable[..., Any], rate: float, steps: int, seed: int
) -> keras.Model:
    """Every optimizer gets this schedule, decay and clipping."""
    keras.backend.clear_session()
    optimizer = make(
        learning_rate=byte_model.schedule(rate, steps),
        weight_decay=WEIGHT_DECAY,
        global_clipnorm=1.0,
    )
    model = task.model(seed)
    vectors = [w for w in model.weights if w.name in ("bias", "gamma", "beta")]
    optimizer.exclude_from_weight_decay(vectors)
    model.compile(optimizer, byte_model.loss())
    return model


def _fashion_mnist() -> tuple[Data, Data]:
    """From the IDX files in `FASHION_MNIST` or Debian's folder, else Keras."""
    folder = pathlib.Path(os.environ.get("FASHION_MNIST", _DEBIAN_FOLDER))
    if not folder.is_dir() and "FASHION_MNIST" not in os.environ:
        return keras.datasets.fashion_mnist.load_data()

    def read(name: str, header: int) -> np.ndarray:
        data = gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, "uint8", offset=header)

    def split(name: str) -> Data:
        images = read(f"{name}-images-idx3", 16).reshape(-1, 28, 28)
        return images, read(f"{name}-labels-idx1", 8)

    return split("train"), split("t10k")
