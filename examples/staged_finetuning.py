"""Fine-tuning in stages with one `compile`: the new head, and then all of it.

The tasks are synthetic. A backbone learns the first, and is reused for a second
that depends on the same hidden features.
"""

import argparse

import keras
import numpy as np
from keras import layers

from keras_optim import Group
from keras_optim import Muon


def task(seed: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    mixing = np.random.default_rng(0).normal(size=(16, 6)) / 4
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 16)).astype("float32")
    return x, np.sin(x @ mixing) @ random.normal(size=(6, 1))


def with_head(backbone: keras.Model) -> keras.Model:
    return keras.Sequential([keras.Input((16,)), backbone, layers.Dense(1)])


def main(epochs: int) -> dict[str, float]:
    keras.utils.set_random_seed(0)
    backbone = keras.Sequential([layers.Dense(64, "gelu") for _ in range(2)])
    pretrained = with_head(backbone)
    pretrained.compile(Muon(1e-2), "mse")
    pretrained.fit(*task(1, 2048), batch_size=64, epochs=epochs, verbose=0)

    model, (x, y) = with_head(backbone), task(2, 1536)
    group = Group(backbone, name="backbone", learning_rate_scale=0.0)
    model.compile(Muon(1e-2, groups=[group]), "mse")
    losses = {}
    for stage, scale in (("the head", 0.0), ("all layers", 0.3)):
        model.optimizer.set_group("backbone", learning_rate_scale=scale)
        before = backbone.get_weights()[0]
        model.fit(x[512:], y[512:], batch_size=64, epochs=epochs, verbose=0)
        losses[stage] = model.evaluate(x[:512], y[:512], verbose=0)
        moved = np.abs(backbone.get_weights()[0] - before).max()
        print(
            f"After {stage}: loss {losses[stage]:.3f}, backbone moved by "
            f"{moved:.3f}"
        )
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    main(parser.parse_args().epochs)
