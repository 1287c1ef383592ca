"""`use_sparse_gradients`: embedding lookups that hand over rows."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_optim import _checks as checks
from keras_optim._addons.wrapper import is_part_of_the_step
from keras_optim._backends import BACKEND
from keras_optim._base.optimizer import Optimizer
from keras_optim._compat import hooks
from keras_optim._compat import internals
from keras_optim._contracts.lookups import TableMark
from keras_optim._types import Variable

_DENSE = (
    "the model uses it other than by a lookup, or looks it up inside a loop, "
    "or has a `train_step` of its own"
)
_NNX = (
    "Keras is in NNX mode, in which `fit` offers no way to take the gradient "
    "of a table's rows alone"
)


def use_sparse_gradients(model: keras.Model, layers: Any = None) -> None:
    """Makes `fit` hand the optimizer a table's rows, not a dense gradient.

    Under `RowwiseAdagrad` or `Adam(lazy=True)`, a step then costs the same for
    a table of any size. Weights, saved files and results stay as they were. The
    call is not saved, so make it again on a loaded model.

    A table that is also used in another way (a tied head, a regularizer, a
    constraint, LoRA) stays dense, with one warning, or an error if it was
    named.

    Args:
        model: The model, before `compile`.
        layers: An `Embedding` or a list. `None` means all of the model's.

    Example:

    >>> model = keras.Sequential([keras.layers.Embedding(10_000, 8)])
    >>> use_sparse_gradients(model)
    >>> model.compile(RowwiseAdagrad(0.1), "mse")
    """
    if not isinstance(model, keras.Model):
        raise checks.invalid("model", "a Keras model", model)
    own = [
        x
        for x in internals.layers_of(model)
        if isinstance(x, keras.layers.Embedding)
    ]
    chosen = own if layers is None else keras.tree.flatten(layers)
    if not all(any(x is layer for layer in own) for x in chosen):
        raise checks.invalid(
            "layers", "`Embedding` layers of the model", layers
        )
    if not chosen:
        raise checks.invalid(
            "model",
            "one that holds `Embedding` layers, so build it first",
            model,
        )
    uses = {layer: _other_use(layer) for layer in chosen if layer.trainable}
    for layer, use in uses.items():
        if use:
            _stays_dense(layer, use, is_named=layers is not None)
    hooks.patch_embedding_call(_lookup)
    tables = vars(model).get("_keras_optim_tables") or _Tables(model)
    tables.add(
        [layer for layer, use in uses.items() if not use], layers is not None
    )


class _Tables:
    """The layers of one model that hand over rows."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.is_named: dict[keras.Layer, bool] = {}
        self.warned: set[keras.Layer] = set()
        self.lookups = BACKEND.lookups(model, self.variables)
        self.keras_make_train_function = model.make_train_function
        internals.shadow(model, "_keras_optim_tables", self)
        hooks.patch_train_function(model, self.make_train_function)

    def add(self, layers: Sequence[keras.Layer], is_named: bool) -> None:
        for layer in layers:
            self.is_named[layer] = is_named
            internals.shadow(layer, "_keras_optim_lookups", self.lookups)
        self.model.train_function = None

    def variables(self) -> list[Variable]:
        """Marks all tables, and returns those that can give rows now."""
        found = []
        for layer in self.is_named:
            if (table := internals.table_of(layer)) is not None:
                on_dense = functools.partial(self._on_dense, layer, _DENSE)
                TableMark(on_dense).put_on(table)
                found += (
                    [table] if table.trainable and not _other_use(layer) else []
                )
        return found if self._takes_rows() else []

    def make_train_function(self, force: bool = False) -> Any:
        optimizer = self.model.optimizer
        if not (self.variables() or self._takes_rows()):
            for layer in self.is_named:
                self._on_dense(
                    layer,
                    f"the model's optimizer, {optimizer.name!r}, does not take "
                    "rows",
                )
        with self.lookups.making_train_function():
            return self.keras_make_train_function(force)

    def _takes_rows(self) -> bool:
        """Whether the optimizer takes rows. It does if none is compiled."""
        everything = internals.unwrapped(getattr(self.model, "optimizer", None))
        return all(
            isinstance(x, Optimizer)
            or hasattr(x, "optimizers")
            or is_part_of_the_step(x)
            for x in everything
        )

    def _on_dense(self, layer: keras.Layer, why: str) -> None:
        if layer not in self.warned:
            _stays_dense(layer, why, self.is_named[layer])
            self.warned.add(layer)


def _other_use(layer: keras.Layer) -> str | None:
    uses = {
        _NNX: keras.config.is_nnx_enabled(),
        "it has a regularizer": layer.embeddings_regularizer,
        "it has a constraint": layer.embeddings_constraint,
        "it has LoRA factors": layer.lora_enabled,
        "it is quantized": layer.quantization_mode,
        "a head is tied to it": getattr(layer, "tie_weights", False),
    }
    return next((use for use, applies in uses.items() if applies), None)


def _stays_dense(layer: keras.Layer, why: str, is_named: bool) -> None:
    message = f"The gradient of '{layer.name}' cannot be sparse: {why}."
    if is_named:
        raise ValueError(f"{message} Leave it out of `use_sparse_gradients`.")
    warnings.warn(f"{message} It stays dense.", stacklevel=3)


def _lookup(layer: keras.Layer, inputs: Any) -> Any:
    """The layer's output from rows, or None to leave the lookup to Keras."""
    lookups = vars(layer).get("_keras_optim_lookups")
    if lookups is None or not BACKEND.primitives.is_dense(inputs):
        return None
    table = internals.table_of(layer)
    rows = lookups.take(table, inputs) if layer.embeddings is table else None
    return None if rows is None else ops.cast(rows, layer.compute_dtype)
