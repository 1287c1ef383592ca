"""A two-tower recommender: row-wise Adagrad on the tables, Muon on the towers.

The ratings are synthetic: users and items have hidden tastes.
"""

import argparse
from typing import Any

import keras
import numpy as np
from keras import layers
from keras import ops

from keras_optim import Group
from keras_optim import Muon
from keras_optim import use_sparse_gradients

USERS, ITEMS, WIDTH = 2000, 1000, 16


class TwoTower(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.tables = [
            layers.Embedding(USERS, WIDTH, name="user_table"),
            layers.Embedding(ITEMS, WIDTH, name="item_table"),
        ]
        self.towers = [
            keras.Sequential([layers.Dense(64, "tanh"), layers.Dense(WIDTH)])
            for _ in self.tables
        ]

    def call(self, ids: Any) -> Any:
        users, items = (
            tower(table(ids[:, i]))
            for i, (table, tower) in enumerate(zip(self.tables, self.towers))
        )
        return ops.sum(users * items, axis=1)


def ratings(count: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    users, items = (random.normal(size=(n, 4)) for n in (USERS, ITEMS))
    ids = random.integers([USERS, ITEMS], size=(count, 2), dtype="int32")
    return ids, np.sum(users[ids[:, 0]] * items[ids[:, 1]], 1, "float32") / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    ids, scores = ratings(256 * parser.parse_args().steps + 4096)
    keras.utils.set_random_seed(0)
    model = TwoTower()
    model(ids[:1])
    use_sparse_gradients(model)
    tables = Group("*_table", rule="rowwise_adagrad", learning_rate_scale=30)
    optimizer = Muon(
        3e-3,
        groups=[tables],
        use_ema=True,
        ema_update_frequency=10,
        ema_momentum=0.9,
    )
    model.compile(optimizer, "mse")
    model.fit(ids[4096:], scores[4096:], batch_size=256, shuffle=False)
    # `fit` has ended with the averages in the model.
    error = model.evaluate(ids[:4096], scores[:4096], verbose=0)
    print(f"Error {error:.4f} (variance {scores.var():.2f})")
    optimizer.summary()


if __name__ == "__main__":
    main()
