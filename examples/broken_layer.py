"""A model whose loss is finite and whose gradients are not, diagnosed."""

import argparse
import pathlib

import keras
import numpy as np
from keras import layers
from keras import ops

from keras_optim import AdamW
from keras_optim import callbacks


class Root(layers.Layer):
    """`where` hides the root of a negative value, but not from the gradient."""

    def call(self, x: keras.KerasTensor) -> keras.KerasTensor:
        return ops.where(x > 0, x**0.5, 0)


def build_model(width: int = 1) -> keras.Model:
    keras.utils.set_random_seed(0)
    stack = [
        layers.Dense(16, "tanh", name="first"),
        layers.Dense(16, name="second"),
    ]
    stack += [Root(), layers.Dense(16, "tanh", name="third")]
    return keras.Sequential(
        [keras.Input((4,)), *stack, layers.Dense(width, name="head")],
        name="mlp",
    )


def data() -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).normal(size=(256, 4)).astype("float32")
    return x, x[:, :1] * x[:, 1:2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--plot", type=pathlib.Path, default="output/diagnosis.png"
    )
    path, model = parser.parse_args().plot, build_model()
    monitor = callbacks.OptimizerMonitor(per_layer=True)
    model.compile(AdamW(), "mse")
    model.fit(*data(), epochs=3, callbacks=[monitor], verbose=0)
    print(model.optimizer.diagnose())
    path.parent.mkdir(parents=True, exist_ok=True)
    monitor.plot(path)


if __name__ == "__main__":
    main()
