"""The only place that imports JAX, TensorFlow or torch: the active one."""

import importlib

import keras

from keras_optim._backends.base import Backend


def _load(name: str) -> Backend:
    if name not in ("jax", "tensorflow", "torch"):
        return Backend()
    return importlib.import_module(f"{__name__}.{name}.backend").BACKEND


BACKEND = _load(keras.backend.backend())
