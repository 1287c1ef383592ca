"""On torch, a store writes into the variables' own tensors."""

from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

import torch

from keras_optim._backends.torch import replicas
from keras_optim._backends.torch.placement import Owner
from keras_optim._contracts.store import Store
from keras_optim._types import Scalar
from keras_optim._types import State
from keras_optim._types import Tensor
from keras_optim._types import Variable


class TorchStore(Store):
    """Writes in place. Where a flag cannot be read, it gates every write.

    Attributes:
        gate: If set, writes take effect only if this flag is true.
        has_waited: Whether it has read flags from a device.
    """

    def __init__(self, tensor_of: Callable[[Variable], Tensor]) -> None:
        self.tensor_of = tensor_of
        self.gate: Tensor | None = None
        self.has_waited = False

    def read(self, variable: Variable) -> Tensor:
        return self.tensor_of(variable)

    def read_all(self, variables: Sequence[Variable]) -> list[Tensor]:
        return list(map(self.tensor_of, variables))

    def write(self, variable: Variable, value: Tensor) -> None:
        target = self.tensor_of(variable)
        target.copy_(self.gated(value, target))

    def write_ungated(
        self, variables: Sequence[Variable], values: Sequence[Tensor]
    ) -> None:
        torch._foreach_copy_(self.read_all(variables), values)

    def gated(self, new: Tensor, old: Tensor) -> Tensor:
        return new if self.gate is None else torch.where(self.gate, new, old)

    def unshared(self, results: State, read: State) -> State:
        live = {x.untyped_storage().data_ptr() for x in read.values()}
        return {
            key: x.clone() if x.untyped_storage().data_ptr() in live else x
            for key, x in results.items()
        }

    def add(self, variable: Variable, value: Tensor) -> None:
        if self.gate is None:
            self.tensor_of(variable).add_(value)
        else:
            super().add(variable, value)

    def read_rows(self, variable: Variable, rows: Tensor) -> Tensor:
        return self.read(variable).index_select(0, rows)

    def write_rows(
        self, variable: Variable, rows: Tensor, values: Tensor
    ) -> None:
        assert self.gate is None  # Sparse steps read their flags.
        self.tensor_of(variable).index_copy_(0, rows.long(), values)

    def scalar(self, value: Tensor) -> Scalar:
        return value.item() if value.is_cpu else value

    def is_known(self, flag: Tensor) -> bool:
        return flag.is_cpu

    def read_flags(
        self, flags: dict[Any, Scalar], may_wait: bool
    ) -> dict[Any, Scalar]:
        unknown = {
            key: flag
            for key, flag in flags.items()
            if not isinstance(flag, bool)
        }
        is_free = all(map(self.is_known, unknown.values()))
        if not (unknown and (may_wait or is_free)):
            return flags
        self.has_waited = True
        values = torch.stack(list(unknown.values())).tolist()
        return flags | dict(zip(unknown, values))

    def when_unknown(
        self,
        flag: Tensor,
        body: Callable[[], None],
        variables: Sequence[Variable],
        is_usual: bool,
    ) -> None:
        outer = self.gate
        self.gate = flag if outer is None else outer & flag
        try:
            body()
        finally:
            self.gate = outer

    def cond(
        self,
        flag: Tensor,
        if_true: Callable[[], Any],
        if_false: Callable[[], Any],
    ) -> Tensor:
        if self.is_known(flag):
            return super().cond(flag, if_true, if_false)
        return torch.where(flag, if_true(), if_false())


class ShardedStore(TorchStore):
    """Gathers a sharded tensor when it is read, and keeps only its shard."""

    is_sharded = True
    read_all = Store.read_all
    add = Store.add

    def read(self, variable: Variable) -> Tensor:
        tensor = self.tensor_of(variable).detach()
        if (owner := Owner.of(variable)) is None:
            return replicas.whole(tensor)
        tensor = tensor if owner.is_here else tensor.new_empty(variable.shape)
        owner.send(tensor)
        return tensor

    def read_shard(self, variable: Variable) -> Tensor:
        return self.tensor_of(variable).detach()

    def whole(self, gradient: Tensor) -> Tensor:
        return replicas.whole(gradient)

    def write(self, variable: Variable, value: Tensor) -> None:
        if (owner := Owner.of(variable)) and not owner.is_here:
            return
        own, new = replicas.shards(self.tensor_of(variable).detach(), value)
        own.copy_(self.gated(new, own))

    def write_ungated(
        self, variables: Sequence[Variable], values: Sequence[Tensor]
    ) -> None:
        for variable, value in zip(variables, values):
            self.write(variable, value)

    def write_rows(
        self, variable: Variable, rows: Tensor, values: Tensor
    ) -> None:
        table = self.read(variable).index_copy(0, rows.long(), values)
        self.write(variable, table)
