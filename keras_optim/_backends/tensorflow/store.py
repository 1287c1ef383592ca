"""On TensorFlow, a store is a replica's own variables."""

from collections.abc import Callable
from collections.abc import Sequence

import tensorflow as tf

from keras_optim._backends.tensorflow import replicas
from keras_optim._backends.xla.pacing import PacedStore
from keras_optim._contracts.store import Store
from keras_optim._types import Tensor
from keras_optim._types import Variable


class TensorFlowStore(PacedStore):
    """Assigns in place, inside `tf.cond` where a flag is not known."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        super().__init__()
        self.copies = {id(v): replicas.own_copy(v) for v in variables}

    def read(self, variable: Variable) -> Tensor:
        return self.copies[id(variable)].read_value()

    def write(self, variable: Variable, value: Tensor) -> None:
        copy = self.copies[id(variable)]
        copy.assign(tf.cast(value, copy.dtype), read_value=False)

    def read_rows(self, variable: Variable, rows: Tensor) -> Tensor:
        return self.copies[id(variable)].sparse_read(rows)

    def write_rows(
        self, variable: Variable, rows: Tensor, values: Tensor
    ) -> None:
        handle = self.copies[id(variable)].handle
        tf.raw_ops.ResourceScatterUpdate(
            resource=handle, indices=rows, updates=values
        )

    def is_known(self, flag: Tensor) -> bool:
        return tf.executing_eagerly()

    def when_unknown(
        self,
        flag: Tensor,
        body: Callable[[], None],
        variables: Sequence[Variable],
        is_usual: bool,
    ) -> None:
        def run() -> None:
            with self.new_branch():
                body()

        tf.cond(flag, run, lambda: None)


class EveryCopyStore(Store):
    """Writes to all replicas of this process, in any context."""

    def read(self, variable: Variable) -> Tensor:
        return replicas.copies(variable)[0].read_value()

    def write(self, variable: Variable, value: Tensor) -> None:
        for copy in replicas.copies(variable):
            copy.assign(tf.cast(value, copy.dtype))
