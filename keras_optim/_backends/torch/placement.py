"""On torch, one rank owns a weight's state, or it is a sharded `DTensor`."""

import functools
import itertools
import math
from typing import Any
from typing import NamedTuple

import keras
import numpy as np
import torch
from torch import distributed

from keras_optim._backends.torch import replicas
from keras_optim._backends.torch.replicas import Ranks
from keras_optim._compat import internals
from keras_optim._state.parameter import Parameter
from keras_optim._state.placement import Placement
from keras_optim._state.plan import Plan
from keras_optim._types import Shape
from keras_optim._types import Tensor
from keras_optim._types import Variable

# A weight's state is sharded, where that is possible, if it is more than this
# fraction of all that one rank is to hold.
_LARGE_PART = 1 / 8


class Owner(NamedTuple):
    """The rank that holds a variable. The others hold an empty tensor."""

    ranks: Ranks
    rank: int

    @staticmethod
    def of(variable: Variable) -> "Owner | None":
        return getattr(variable, "_keras_optim_owner", None)

    @property
    def is_here(self) -> bool:
        return self.rank == distributed.get_rank(self.ranks.group)

    def send(self, tensor: Tensor, waits: bool = True) -> Any:
        """Fills `tensor` from the owner's, on every rank."""
        return distributed.broadcast(
            tensor.view(torch.half) if tensor.dtype is torch.int16 else tensor,
            group=self.ranks.group,
            group_src=self.rank,
            async_op=not waits,
        )


class TorchPlacement(Placement):
    """Shards state as its weight is sharded, or else spreads it over `ranks`.

    Attributes:
        owners: The rank that updates a weight, by the weight's index.
        cut: The indices of the weights of which each rank updates some rows.
    """

    def __init__(self, plan: Plan, ranks: Ranks | None) -> None:
        self.ranks = ranks
        self.owners: dict[int, Owner] = {}
        self.cut: set[int] = set()
        if ranks is None:
            return
        whole = [
            p
            for p in plan.parameters
            if not replicas.is_sharded(p.weight.value)
        ]
        sizes = {p.index: _bytes_of_state(p, plan) for p in whole}
        largest = _LARGE_PART * sum(sizes.values()) / len(ranks)
        self.cut = {
            p.index
            for p in whole
            if sizes[p.index] > largest
            and p.goes_by_rows
            and p.shape[0] >= len(ranks)
            and any(shape for _, shape, _, _ in plan.needed_state(p))
        }
        rest = [p for p in whole if p.size and p.index not in self.cut]
        costs = np.array(
            [(sizes[p.index], _work(p)) for p in rest], "float64"
        ).reshape(-1, 2)
        costs /= np.maximum(costs.sum(0), 1)
        loads = np.zeros((len(ranks), 2))
        for i in np.argsort(-costs.max(1), kind="stable"):
            rank = int(np.square(loads + costs[i]).sum(1).argmin())
            loads[rank] += costs[i]
            self.owners[rest[i].index] = Owner(ranks, rank)

    def layout(self, parameter: Parameter, shape: Shape, dtype: str) -> Any:
        # No collective takes int16, so such a variable starts empty and `place`
        # shards it.
        if dtype == "int16":
            shape = (0,) * len(shape)
        return super().layout(parameter, shape, dtype)

    def place(self, parameter: Parameter, variable: Variable) -> None:
        tensor, weight = variable.value.detach(), parameter.weight.value
        if owner := self.owners.get(parameter.index):
            tensor = (
                tensor.to_local() if replicas.is_sharded(tensor) else tensor
            )
            internals.shadow(variable, "_keras_optim_owner", owner)
            internals.set_storage(
                variable, tensor if owner.is_here else tensor.new_empty(0)
            )
        elif parameter.index in self.cut and tensor.dim():
            from torch.distributed.tensor import Shard

            cuts = [Shard(0)]
            internals.set_storage(
                variable,
                replicas.spread(replicas.whole(tensor), self.mesh, cuts),
            )
        elif replicas.is_sharded(weight) and not replicas.is_sharded(tensor):
            shared = itertools.takewhile(
                lambda x: x[0] == x[1], zip(tensor.shape, weight.shape)
            )
            cuts = replicas.on_leading_axes(
                weight.placements, len(list(shared))
            )
            internals.set_storage(
                variable, replicas.spread(tensor, weight.device_mesh, cuts)
            )

    @functools.cached_property
    def mesh(self) -> Any:
        assert self.ranks is not None
        kind = keras.ops.zeros(()).device.type
        return distributed.device_mesh.DeviceMesh.from_group(
            self.ranks.group, kind
        )


def _bytes_of_state(parameter: Parameter, plan: Plan) -> int:
    return sum(
        math.prod(shape) * np.dtype(dtype).itemsize
        for _, shape, dtype, _ in plan.needed_state(parameter)
    )


def _work(parameter: Parameter) -> int:
    """The cost of a weight's update. Matrix products outweigh all else."""
    return parameter.size + sum(
        n * m * min(n, m) for n, m in parameter.view.matrices
    )
