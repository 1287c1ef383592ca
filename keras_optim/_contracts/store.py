"""How a step reads, writes and branches, with defaults for eager code."""

from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_optim._tensors import branch
from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._types import Scalar
from keras_optim._types import Tensor
from keras_optim._types import Variable


class Store:
    """The values of variables during a step. This one is eager."""

    gate: Tensor | None = None
    """If set, writes take effect only where this flag is true."""

    is_sharded = False
    """Whether tensors may be sharded, so that they need `Backend.whole`."""

    def read(self, variable: Variable) -> Tensor:
        return ops.convert_to_tensor(variable, dtype_of(variable))

    def write(self, variable: Variable, value: Tensor) -> None:
        variable.assign(value)

    def add(self, variable: Variable, value: Tensor) -> None:
        old = self.read(variable)
        self.write(variable, old + cast(value, dtype_of(old)))

    def read_all(self, variables: Sequence[Variable]) -> list[Tensor]:
        return [self.read(variable) for variable in variables]

    def write_all(
        self, variables: Sequence[Variable], values: Sequence[Tensor]
    ) -> None:
        for variable, value in zip(variables, values):
            self.write(variable, value)

    def read_rows(self, variable: Variable, rows: Tensor) -> Tensor:
        return ops.take(self.read(variable), rows, axis=0)

    def write_rows(
        self, variable: Variable, rows: Tensor, values: Tensor
    ) -> None:
        table = ops.scatter_update(self.read(variable), rows[:, None], values)
        self.write(variable, table)

    def scalar(self, value: Tensor) -> Scalar:
        """`value`, as a Python number if that costs nothing."""
        return value

    def is_known(self, flag: Tensor) -> bool:
        """Whether Python may look at the value of `flag`."""
        return True

    def settle(
        self, flags: dict[Any, Scalar], may_wait: bool
    ) -> dict[Any, Scalar]:
        """Turns flags into booleans where that is possible.

        `may_wait` says that doing so is worth waiting for the device once.
        """
        return {k: bool(v) if self.is_known(v) else v for k, v in flags.items()}

    def when(
        self,
        flag: Scalar,
        body: Callable[[], Any],
        variables: Sequence[Variable],
    ) -> None:
        """Runs `body`, which may write to `variables`, if `flag` is set."""
        if isinstance(flag, bool) or self.is_known(flag):
            if flag:
                body()
        else:
            self.when_unknown(flag, body, variables)

    def when_unknown(
        self,
        flag: Tensor,
        body: Callable[[], Any],
        variables: Sequence[Variable],
    ) -> None:
        raise NotImplementedError

    def cond(
        self,
        flag: Tensor,
        if_true: Callable[[], Any],
        if_false: Callable[[], Any],
    ) -> Tensor:
        return branch(
            bool(flag) if self.is_known(flag) else flag, if_true, if_false
        )

    def refuse(self, flag: Scalar, message: str) -> None:
        """Raises if `flag` is set, where the backend can."""
        if flag is True:
            raise ValueError(message)
