"""Row gradients on torch: its own sparse lookup, and their sum under DDP."""

import functools
from collections.abc import Callable
from collections.abc import Iterator
from typing import Any

import keras
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from keras_optim._backends.torch import replicas
from keras_optim._contracts.lookups import Lookups
from keras_optim._types import Tensor
from keras_optim._types import Variable

_IGNORED = "_ddp_params_and_buffers_to_ignore"


class TorchLookups(Lookups):
    """DDP takes only dense gradients, so this class reduces the tables'."""

    def __init__(
        self, model: Any, tables: Callable[[], list[Variable]]
    ) -> None:
        super().__init__(model, tables)
        self._shared: set[int] = set()
        self._names: dict[str, Tensor] = {}
        self._others = list(getattr(model, _IGNORED, ()))
        vars(model)[_IGNORED] = self
        model.register_forward_pre_hook(self._before_forward)

    def __iter__(self) -> Iterator[str]:
        """The names to ignore, which DDP reads when it wraps the model."""
        tensors = {id(table.value) for table in self.tables()}
        parameters = self.model.named_parameters(remove_duplicate=False)
        self._names = {name: x for name, x in parameters if id(x) in tensors}
        return iter([*self._others, *self._names])

    def take(self, table: Variable, ids: Tensor) -> Tensor | None:
        if not torch.is_grad_enabled():
            return None
        return torch.compiler.disable(self._take)(table, ids)

    def _take(self, table: Variable, ids: Tensor) -> Tensor | None:
        tensor = table.value
        is_reduced_by_ddp = (
            replicas.is_running()
            and id(tensor) not in self._shared
            and (
                DistributedDataParallel._get_active_ddp_module() is not None
                or getattr(self.model, "ddp_model", None) is not None
            )
        )
        if is_reduced_by_ddp or replicas.is_sharded(tensor):
            return None
        if not any(table is x for x in self.tables()):
            return None
        ids = keras.ops.convert_to_tensor(ids).long()
        ids = torch.where(ids < 0, ids + len(tensor), ids)
        return torch.nn.functional.embedding(ids, tensor, sparse=True)

    def _before_forward(self, model: Any, arguments: Any) -> None:
        if self._names and not self._shared:
            torch.compiler.disable(self._share)()

    def _share(self) -> None:
        if (ddp := DistributedDataParallel._get_active_ddp_module()) is None:
            return
        group = ddp.process_group
        for name, tensor in self._names.items():
            if (
                name in ddp.parameters_to_ignore
                and id(tensor) not in self._shared
            ):
                self._shared.add(id(tensor))
                distributed.broadcast(tensor.detach(), group=group, group_src=0)
                tensor.register_hook(functools.partial(_mean, group))


def _mean(group: Any, gradient: Tensor) -> Tensor:
    """The mean over the ranks. Of a sparse gradient, only the rows travel."""
    count = distributed.get_world_size(group)
    if not gradient.is_sparse:
        total = gradient / count
        distributed.all_reduce(total, group=group)
        return total

    def gathered(x: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(x) for _ in range(count)]
        distributed.all_gather(parts, x, group=group)
        return parts

    ids, values = gradient._indices()[0], gradient._values() / count
    lengths = torch.cat(gathered(ids.new_tensor([len(ids)]))).tolist()
    joined = []
    for x in (ids, values):
        padding = x.new_zeros((max(lengths) - len(x), *x.shape[1:]))
        parts = gathered(torch.cat([x, padding]))
        joined.append(torch.cat([part[:n] for part, n in zip(parts, lengths)]))
    return torch.sparse_coo_tensor(
        joined[0][None], joined[1], gradient.shape, check_invariants=False
    )
