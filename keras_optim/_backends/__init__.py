"""The only place that imports JAX, TensorFlow or torch: the active one."""

import importlib

import keras

from keras_optim._backends.base import Framework


def _load(name: str) -> Framework:
    if name not in ("jax", "tensorflow", "torch"):
        return Framework()
    return importlib.import_module(f"{__name__}.{name}.backend").BACKEND


BACKEND = _load(keras.backend.backend())
