"""How a step reads, writes and branches, with defaults for eager code."""

from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_optim._tensors import branch
from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._types import Scalar
from keras_optim._types import State
from keras_optim._types import Tensor
from keras_optim._types import Variable


class Store:
    """The values of variables during a step. This base class is eager."""

    is_sharded = False
    """Whether `read` or `whole` may gather a tensor from other devices."""

    def read(self, variable: Variable) -> Tensor:
        return ops.convert_to_tensor(variable, dtype_of(variable))

    def read_shard(self, variable: Variable) -> Tensor:
        """As `read`, but a sharded tensor is not gathered."""
        return self.read(variable)

    def write(self, variable: Variable, value: Tensor) -> None:
        variable.assign(value)

    def add(self, variable: Variable, value: Tensor) -> None:
        old = self.read(variable)
        self.write(variable, old + cast(value, dtype_of(old)))

    def read_all(self, variables: Sequence[Variable]) -> list[Tensor]:
        return [self.read(variable) for variable in variables]

    def unshared(self, results: State, read: State) -> State:
        """`results`, safe from writes to the variables that were `read`."""
        return results

    def whole(self, gradient: Tensor) -> Tensor:
        """The whole gradient, gathered if it is sharded."""
        return gradient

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

    def read_flags(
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
        is_usual: bool = False,
    ) -> None:
        """Runs `body`, which may write to `variables`, if `flag` is set.

        `is_usual` says that the flag is nearly always set. A store may then do
        the work in any case, and discard the results if the flag is not set.
        """
        if isinstance(flag, bool) or self.is_known(flag):
            if flag:
                body()
        else:
            self.when_unknown(flag, body, variables, is_usual)

    def when_unknown(
        self,
        flag: Tensor,
        body: Callable[[], Any],
        variables: Sequence[Variable],
        is_usual: bool,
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
