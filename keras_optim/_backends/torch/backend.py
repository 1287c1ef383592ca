"""torch: the step in place, eagerly, without waiting for the device.

Python looks at a tensor's value only if it is on the CPU, where that is free.
"""

import functools
from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

import keras
import torch

from keras_optim import _keras_internals as internals
from keras_optim._backends.torch import codec as torch_sfp  # noqa: F401 (likewise)
from keras_optim._backends.torch import kernels as torch_kernels  # noqa: F401 (registers them)
from keras_optim._backends.torch import replicas as ranks
from keras_optim._contracts import backend as base
from keras_optim._contracts.store import Store
from keras_optim._types import Scalar
from keras_optim._types import SparseRows
from keras_optim._types import Tensor
from keras_optim._types import Variable


class TorchStore(Store):
    """Writes in place. Where a flag cannot be read, it gates every write."""

    def __init__(self, tensor_of: Callable[[Variable], Tensor]) -> None:
        self.tensor_of = tensor_of

    def read(self, variable: Variable) -> Tensor:
        return self.tensor_of(variable)

    def read_all(self, variables: Sequence[Variable]) -> list[Tensor]:
        return list(map(self.tensor_of, variables))

    def write(self, variable: Variable, value: Tensor) -> None:
        self.write_all([variable], [value])

    def write_all(
        self, variables: Sequence[Variable], values: Sequence[Tensor]
    ) -> None:
        for target, value in zip(map(self.tensor_of, variables), values):
            if value is not target:  # Else a kernel has written it already.
                target.copy_(self._gated(value, target))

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
        assert self.gate is None  # Sparse steps settle their flags.
        self.tensor_of(variable).index_copy_(0, rows.long(), values)

    def scalar(self, value: Tensor) -> Scalar:
        return value.item() if value.is_cpu else value

    def is_known(self, flag: Tensor) -> bool:
        return flag.is_cpu

    def settle(
        self, flags: dict[Any, Scalar], may_wait: bool
    ) -> dict[Any, Scalar]:
        if self.is_known(flags["apply"]) or not may_wait:
            return super().settle(flags, may_wait)
        packed = int(sum(flag * 2**i for i, flag in enumerate(flags.values())))
        return {key: bool(packed >> i & 1) for i, key in enumerate(flags)}

    def when_unknown(
        self,
        flag: Tensor,
        body: Callable[[], None],
        variables: Sequence[Variable],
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

    def _gated(self, new: Tensor, old: Tensor) -> Tensor:
        return new if self.gate is None else torch.where(self.gate, new, old)


class ShardedStore(TorchStore):
    """Gathers a sharded tensor when it is read, and keeps only its shard."""

    is_sharded = True
    read_all = Store.read_all
    add = Store.add

    def read(self, variable: Variable) -> Tensor:
        return ranks.whole(self.tensor_of(variable).detach())

    def write_all(
        self, variables: Sequence[Variable], values: Sequence[Tensor]
    ) -> None:
        for target, value in zip(map(self.tensor_of, variables), values):
            own, new = ranks.shards(target.detach(), value)
            own.copy_(self._gated(new, own))

    def write_rows(
        self, variable: Variable, rows: Tensor, values: Tensor
    ) -> None:
        self.write(
            variable, self.read(variable).index_copy(0, rows.long(), values)
        )


class TorchBackend(base.Backend):
    # Each call has a cost here, so chunks are larger than under XLA.
    chunk_size = base.Backend.chunk_size | {"cpu": 2**20}

    def device(self, weight: Variable) -> str:
        kind = weight.value.device.type
        return "gpu" if kind == "cuda" else kind

    def product_dtype(self, weight: Variable) -> str:
        device = weight.value.device
        if device.type == "cpu" and torch.backends.mkldnn.is_available():
            return base.cpu_product_dtype()
        if device.type == "cuda":
            major, _ = torch.cuda.get_device_capability(device)
            return base.gpu_product_dtype(major)
        return "float32"

    def sharers(self, wrapper: Any) -> ranks.Ranks | None:
        return ranks.known_replicas(wrapper)

    def unwrap(self, model: Any) -> Any:
        is_wrapped = isinstance(
            model, torch.nn.parallel.DistributedDataParallel
        )
        return model.module if is_wrapped else model

    def entry_point(self, function: base.Function) -> base.Function:
        # Under `torch.compile` the step still runs on its fused kernels.
        @torch.compiler.disable
        @functools.wraps(function)
        def eager(*args: Any, **kwargs: Any) -> Any:
            with torch.no_grad(), torch._C._DisableAutocast():
                return function(*args, **kwargs)

        return eager

    def store(self) -> Store:
        return ShardedStore(lambda variable: variable.value)

    def run(self, step: Any, inputs: Any) -> None:
        if not step.compiled:
            tensors = map(internals.storage_of, step.variables)
            gradients = (g.values for g in inputs.gradients.values())
            is_sharded = any(map(ranks.is_sharded, [*tensors, *gradients]))
            step.compiled["store"] = ShardedStore if is_sharded else TorchStore
        store_class = step.compiled["store"]
        if not internals.in_stateless_scope():
            step(store_class(internals.storage_of), inputs)
            return
        copies = {id(v): v.value.detach().clone() for v in step.variables}
        step(store_class(lambda variable: copies[id(variable)]), inputs)
        for variable in step.variables:
            variable.assign(copies[id(variable)])

    def sum_over_replicas(
        self, gradients: dict[int, Any], skip: Tensor | None, sharers: Any
    ) -> tuple[dict[int, Any], Tensor | None]:
        # The backward pass has reduced all gradients but the sharded ones.
        if ranks.is_running():
            gradients = {i: ranks.summed(g) for i, g in gradients.items()}
        if skip is not None and sharers is not None:
            skip = sharers.any(skip)
        return gradients, skip

    def is_mutable(self, tensor: Tensor) -> bool:
        return True

    def scalar(self, value: Any, dtype: str) -> Scalar:
        if isinstance(value, float | int):
            return float(value)
        tensor = ranks.whole(super().scalar(value, dtype))
        return tensor.item() if tensor.is_cpu else tensor

    def setting(self, variable: Variable) -> Scalar:
        # Fused kernels take Python numbers. Read one once per assignment.
        tensor = variable.value
        if tensor.is_cpu:
            return tensor.item()
        version, number = getattr(tensor, "_known_value", (None, None))
        if version != tensor._version:
            number = tensor.item()
            tensor._known_value = (tensor._version, number)
        return number

    def is_dense(self, gradient: Any) -> bool:
        return (
            isinstance(gradient, torch.Tensor)
            and gradient.layout is torch.strided
        )

    def dense(self, gradient: Any, dtype: str) -> Tensor:
        if isinstance(gradient, torch.Tensor):
            gradient = gradient.to_dense()
        return super().dense(gradient, dtype)

    def whole(self, tensor: Tensor) -> Tensor:
        return ranks.whole(tensor)

    def rows(self, gradient: Any) -> SparseRows | None:
        if not isinstance(gradient, torch.Tensor) or not gradient.is_sparse:
            return None
        indices, values = gradient._indices(), gradient._values()
        if gradient.sparse_dim() == 1:
            return SparseRows(indices[0], values)
        # Single entries are listed. Make each a row of its own.
        rows = values.new_zeros((indices.shape[1], *gradient.shape[1:]))
        places = torch.arange(indices.shape[1], device=indices.device)
        rows[(places, *indices[1:])] = values
        return SparseRows(indices[0], rows)

    def indices(self, indices: Any) -> Tensor:
        indices = super().indices(indices)
        if indices.dtype == torch.int64:
            # Some versions of Keras narrow to int32, which would wrap.
            indices = indices.clamp(-1, 2**31 - 1).int()
        return keras.ops.convert_to_tensor(indices)

    def sum_rows(self, values: Tensor, places: Tensor, count: int) -> Tensor:
        total = values.new_zeros((count, *values.shape[1:]))
        # On each device, the form that adds in a fixed order.
        if values.is_cpu:
            return total.index_add_(0, places, values)
        return total.index_put_((places.long(),), values, accumulate=True)


BACKEND = TorchBackend()
