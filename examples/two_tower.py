"""A two-tower recommender: row-wise Adagrad on the tables, Muon on the towers.

The ratings are synthetic: users and items have hidden tastes. The model trains
once through plain `fit`, and once with a `train_step` that keeps the tables'
gradients sparse. (TensorFlow's `fit` does that by itself.)
"""

import argparse
from typing import Any

import keras
import numpy as np
from keras import layers
from keras import ops

from keras_optim import Group
from keras_optim import Muon
from keras_optim import SparseRows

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
        return self.score(
            [table(ids[:, i]) for i, table in enumerate(self.tables)]
        )

    def score(self, rows: list[Any]) -> Any:
        users, items = (tower(x) for tower, x in zip(self.towers, rows))
        return ops.sum(users * items, axis=1)

    def error(self, rows: list[Any], ratings: Any) -> Any:
        return ops.mean(ops.square(self.score(rows) - ratings))


class SparseOnJax(TwoTower):
    """Differentiates with respect to the looked-up rows, not the tables."""

    def train_step(self, state: Any, data: Any) -> Any:
        import jax

        (weights, others, slots, metrics), (ids, ratings) = state, data
        tables, towers = weights[:2], weights[2:]

        def error(rows: list[Any], towers: list[Any]) -> Any:
            with keras.StatelessScope(
                list(zip(self.trainable_variables[2:], towers))
            ):
                return self.error(rows, ratings)

        rows = [table[ids[:, i]] for i, table in enumerate(tables)]
        loss, (by_row, dense) = jax.value_and_grad(error, (0, 1))(rows, towers)
        sparse = [SparseRows(ids[:, i], g) for i, g in enumerate(by_row)]
        weights, slots = self.optimizer.stateless_apply(
            slots, sparse + dense, weights
        )
        return {"batch_loss": loss}, (weights, others, slots, metrics)


class SparseOnTorch(TwoTower):
    """The same, with autograd."""

    def train_step(self, data: Any) -> Any:
        import torch

        (ids, ratings), weights = data, self.trainable_variables
        rows = [
            w.value[ids[:, i]].detach().requires_grad_()
            for i, w in enumerate(weights[:2])
        ]
        loss = self.error(rows, ratings)
        grads = torch.autograd.grad(loss, rows + [w.value for w in weights[2:]])
        sparse = [SparseRows(ids[:, i], g) for i, g in enumerate(grads[:2])]
        self.optimizer.apply([*sparse, *grads[2:]], weights)
        return {"batch_loss": loss.detach()}


def ratings(count: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    users, items = (random.normal(size=(n, 4)) for n in (USERS, ITEMS))
    ids = random.integers([USERS, ITEMS], size=(count, 2), dtype="int32")
    return ids, np.sum(users[ids[:, 0]] * items[ids[:, 1]], 1, "float32") / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    ids, scores = ratings(256 * parser.parse_args().steps + 4096)
    sparse = {"jax": SparseOnJax, "torch": SparseOnTorch}.get(
        keras.backend.backend()
    )
    for cls in filter(None, (TwoTower, sparse)):
        keras.utils.set_random_seed(0)
        model = cls()
        model(ids[:1])
        optimizer = Muon(
            3e-3,
            model=model,  # Or the last Dense would be taken for a head.
            groups=[
                Group("*_table", rule="rowwise_adagrad", learning_rate_scale=30)
            ],
            use_ema=True,
        )
        model.compile(optimizer, "mse")
        model.fit(ids[4096:], scores[4096:], batch_size=256, shuffle=False)
        # `fit` has ended with the averages in the model.
        error = model.evaluate(ids[:4096], scores[:4096], verbose=0)
        print(
            f"{cls.__name__}: error {error:.4f} (variance {scores.var():.2f})"
        )
    optimizer.summary()


if __name__ == "__main__":
    main()
