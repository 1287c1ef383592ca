"""A GAN on a ring of eight Gaussians, scored by the modes that it finds.

It is used for tuning.
"""

import pathlib
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import keras
import numpy as np
from jax import numpy as jnp

import keras_optim
from benchmarks import harness
from benchmarks.quality import tasks
from benchmarks.quality.runs import kept

STEPS = 6000
_BATCH_SIZE, _NOISE_SIZE, _SPREAD, _SAMPLES = 128, 8, 0.05, 4096
_ANGLES = np.arange(8) * np.pi / 4
_CENTRES = 2 * np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1).astype("float32")

# The count varies widely, so it gets more seeds than the other tasks.
_SEEDS = range(1, 9)
_ADAM = partial(keras.optimizers.Adam, beta_1=0.5)
_PLANNED = partial(keras_optim.AutoMuon, total_steps=STEPS, decay_scale=0)

# Each has a constructor, the generator's learning rate and the critic's.
OPTIMIZERS: dict[str, tuple[Callable[[float], Any], float, float]] = {
    "`Adam(2e-4, beta_1=0.5)`": (_ADAM, 2e-4, 2e-4),
    "The same, at the recipe's rates": (_ADAM, 3e-4, 6e-4),
    "`AutoMuon()`": (keras_optim.AutoMuon, 1e-3, 1e-3),
    "AutoMuon's recipe": (_PLANNED, 3e-4, 6e-4),
}


def modes(name: str, seed: int) -> int:
    """The modes that get a quarter of their share, within three deviations."""
    keras.utils.set_random_seed(seed)
    generator, critic = players = [
        keras.Sequential([keras.Input((n,)), *tasks.mlp(64, 64, m)])
        for n, m in ((_NOISE_SIZE, 2), (2, 1))
    ]
    make, *rates = OPTIMIZERS[name]
    optimizers = [make(rate) for rate in rates]
    for model, optimizer in zip(players, optimizers):
        model.compile(optimizer)
        optimizer.build(model.trainable_variables)

    def losses(weights: Any, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The generator's non-saturating loss, and the critic's."""
        keys = jax.random.split(key, 3)
        noise = jax.random.normal(keys[0], (_BATCH_SIZE, _NOISE_SIZE))
        real = jax.random.choice(keys[1], _CENTRES, (_BATCH_SIZE,))
        real += _SPREAD * jax.random.normal(keys[2], real.shape)
        fake = generator.stateless_call(weights[0], [], noise)[0]
        on_real, on_fake = (
            critic.stateless_call(weights[1], [], x)[0] for x in (real, fake)
        )
        critic_loss = jax.nn.softplus(-on_real) + jax.nn.softplus(on_fake)
        return jnp.mean(jax.nn.softplus(-on_fake)), jnp.mean(critic_loss)

    def step(state: Any, key: jax.Array) -> tuple[Any, None]:
        weights, slots = map(list, state)
        for i, own in zip((1, 0), jax.random.split(key)):
            gradients = jax.jacrev(losses)(weights, own)[i][i]
            weights[i], slots[i] = optimizers[i].stateless_apply(
                slots[i], gradients, weights[i]
            )
        return (weights, slots), None

    state = (
        [[x.value for x in model.trainable_variables] for model in players],
        [[x.value for x in optimizer.variables] for optimizer in optimizers],
    )
    keys = jax.random.split(jax.random.key(seed), STEPS + 1)
    (weights, _), _ = jax.lax.scan(step, state, keys[1:])
    noise = jax.random.normal(keys[0], (_SAMPLES, _NOISE_SIZE))
    return count_modes(generator.stateless_call(weights[0], [], noise)[0])


def count_modes(points: Any) -> int:
    distances = np.linalg.norm(np.asarray(points)[:, None] - _CENTRES, axis=-1)
    shares = np.mean(distances < 3 * _SPREAD, axis=0)
    return int(np.sum(shares >= 1 / (4 * len(_CENTRES))))


def table(folder: pathlib.Path) -> str:
    def row(name: str) -> list[object]:
        path = folder / "modes.json"
        found = [kept(path, [name, x], partial(modes, name, x)) for x in _SEEDS]
        return [name, ", ".join(map(str, found)), f"{np.mean(found):.1f}"]

    header = ["Optimizers", "Modes of 8, by seed", "Mean"]
    return harness.table(header, map(row, OPTIMIZERS))
