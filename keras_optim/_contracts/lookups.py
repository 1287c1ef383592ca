"""How a backend gets row gradients out of a model's embedding lookups."""

import contextlib
from collections.abc import Callable
from typing import Any
from typing import NamedTuple

from keras_optim._compat import internals
from keras_optim._types import Tensor
from keras_optim._types import Variable


class Lookups:
    """The default changes nothing, as TensorFlow's lookups give rows anyway.

    Args:
        model: The model that is trained.
        tables: Returns the variables whose gradients are to be rows now.
    """

    def __init__(
        self, model: Any, tables: Callable[[], list[Variable]]
    ) -> None:
        self.model, self.tables = model, tables

    def take(self, table: Variable, ids: Tensor) -> Tensor | None:
        """The rows of `ids`, or None to leave the lookup to the layer."""
        return None

    def making_train_function(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class TableMark(NamedTuple):
    """What the optimizer has to know of a table that should give rows."""

    on_dense_gradient: Callable[[], None]

    def put_on(self, table: Variable) -> None:
        internals.shadow(table, "_keras_optim_mark", self)

    @staticmethod
    def of(table: Variable) -> "TableMark | None":
        return getattr(table, "_keras_optim_mark", None)
