"""A checkpoint that several processes make, and that is whole or absent."""

import os
import pathlib
import tempfile

import keras

from keras_optim import _checks as checks
from keras_optim._addons.weight_files import atomic
from keras_optim._backends import BACKEND


def save_checkpoint(model: keras.Model, path: str | os.PathLike[str]) -> None:
    """`model.save` or `model.save_weights`, safe from a process that fails.

    Every process has to call it, as sharded state is gathered tensor by tensor.
    The first process's file takes the place of `path` once all have finished.
    Each of the others writes a copy to its temporary folder, and removes it.
    The next save removes the draft that a killed process has left.

    Args:
        model: A built model.
        path: It ends in `.keras` or `.weights.h5`. Load it as Keras's own.

    Example:

    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> save_checkpoint(model, "model.keras")
    """
    if not isinstance(model, keras.Model):
        raise checks.invalid("model", "a Keras model", model)
    name = pathlib.Path(path).name
    if not name.endswith((".keras", ".weights.h5")):
        raise checks.invalid(
            "path", "a name in `.keras` or `.weights.h5`", path
        )
    target, is_first = pathlib.Path(path).resolve(), BACKEND.is_first_process()
    parent = target.parent if is_first else pathlib.Path(tempfile.gettempdir())
    with atomic.drafting(parent, name) as draft:
        (model.save if name.endswith(".keras") else model.save_weights)(draft)
        BACKEND.await_all()
        if is_first:
            os.replace(draft, target)
    BACKEND.await_all()
