"""Whole `fit` steps, with our optimizer and with Keras's of the same name."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

import keras_optim
from benchmarks import harness
from examples import byte_model

Task = tuple[keras.Model, np.ndarray, np.ndarray]


def mlp(steps: int) -> Task:
    """Three hidden layers of 1024, at batch 64."""
    hidden = [layers.Dense(1024, "relu") for _ in range(3)]
    head = layers.Dense(10, name="head")
    random = np.random.default_rng(0)
    x = random.standard_normal((64 * steps, 784), "float32")
    model = keras.Sequential([keras.Input((784,)), *hidden, head])
    return model, x, random.integers(10, size=len(x))


def embedding(steps: int) -> Task:
    """A table of 20,000 × 128 under a convolution, on 32 texts of 100 ids."""
    stack = [
        keras.Input((100,), dtype="int32"),
        layers.Embedding(20_000, 128),
        layers.Conv1D(128, 5, activation="relu"),
        layers.GlobalMaxPooling1D(),
        layers.Dense(10, name="head"),
    ]
    random = np.random.default_rng(0)
    x = random.integers(20_000, size=(32 * steps, 100), dtype="int32")
    return keras.Sequential(stack), x, random.integers(10, size=len(x))


def transformer(steps: int, width: int = 64) -> Task:
    """The demo's."""
    count = byte_model.BATCH_SIZE * steps
    x, y = byte_model.sample(byte_model.load_text()[0], count, seed=0)
    return byte_model.build_model(width=width), x, y


TASKS = {task.__name__: task for task in (mlp, embedding, transformer)}
TASKS["wide transformer"] = functools.partial(transformer, width=192)


def fit(task: str, optimizer: Any, steps: int) -> Callable[[], Any]:
    keras.utils.set_random_seed(0)
    model, x, y = TASKS[task](steps)
    model.compile(optimizer, byte_model.loss())
    return functools.partial(model.fit, x, y, len(x) // steps, verbose=0)


def race(task: str, name: str, options: dict[str, Any]) -> dict[str, float]:
    """Milliseconds a step. Only ours takes `options`."""
    steps = 4 if (task, name) == ("mlp", "Muon") else 40
    # Keras's Muon would take the head for a hidden matrix.
    shared = {"exclude_layers": ["head"]} if name == "Muon" else {}
    optimizers = {
        "ours": getattr(keras_optim, name)(**shared, **options),
        "Keras": getattr(keras.optimizers, name)(**shared),
    }
    fits = {label: fit(task, x, steps) for label, x in optimizers.items()}
    times = harness.interleave(fits, rounds=3 if steps == 4 else 5, calls=1)
    return {label: ms / steps for label, ms in times.items()}


def races(
    cases: list[tuple[str, str, dict[str, Any]]],
) -> list[dict[str, float]]:
    return [race(*case) for case in cases]


def over_adam(
    task: str, cases: list[tuple[str, dict[str, Any]]]
) -> list[float]:
    """The step of each class of ours with its options, over Keras's Adam's."""
    optimizers = [keras.optimizers.Adam()]
    optimizers += [getattr(keras_optim, name)(**x) for name, x in cases]
    fits = {str(i): fit(task, x, 15) for i, x in enumerate(optimizers)}
    adam, *ours = harness.interleave(fits, rounds=5, calls=1).values()
    return [ms / adam for ms in ours]
