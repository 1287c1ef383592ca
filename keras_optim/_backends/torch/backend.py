"""torch: the step in place, without waiting for the device.

Python looks at a tensor's value only if it is on the CPU, where that is free.
"""

import functools
import importlib.util
import math
from collections.abc import Container
from typing import Any

import keras
import numpy as np
import torch

from keras_optim import _keras_internals as internals
from keras_optim._backends import hardware
from keras_optim._backends.torch import on_device
from keras_optim._backends.torch import replicas as ranks
from keras_optim._backends.torch import sizes
from keras_optim._backends.torch.batched import Batched
from keras_optim._backends.torch.eager import EagerStep
from keras_optim._backends.torch.fused import FusedAdam
from keras_optim._backends.torch.graphs import GraphedStep
from keras_optim._backends.torch.inductor import Inductor
from keras_optim._backends.torch.lookups import TorchLookups
from keras_optim._backends.torch.placement import TorchPlacement
from keras_optim._backends.torch.shards import Shards
from keras_optim._backends.torch.stacks import CudaStacks
from keras_optim._backends.torch.stacks import TorchStacks
from keras_optim._backends.torch.store import ShardedStore
from keras_optim._backends.torch.triton.path import Triton
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.store import Store
from keras_optim._state.placement import Placement
from keras_optim._state.plan import Plan
from keras_optim._step.backend import Backend
from keras_optim._step.backend import Function
from keras_optim._step.backend import Peek
from keras_optim._step.backend import Run
from keras_optim._step.paths import Kernels
from keras_optim._step.paths import Path
from keras_optim._step.step import Step
from keras_optim._tensors import to_numpy
from keras_optim._types import Scalar
from keras_optim._types import SparseRows
from keras_optim._types import Tensor
from keras_optim._types import Variable


def paths(kernels: Kernels) -> list[Path]:
    if isinstance(kernels.plan.placement, TorchPlacement):
        shards = Shards(kernels, _device_paths)
        stacks = CudaStacks if kernels.device == "gpu" else TorchStacks
        return [shards, stacks(kernels), Batched(kernels)]
    return _device_paths(kernels)


def _device_paths(kernels: Kernels) -> list[Path]:
    by_device: dict[str, list[type[Path]]] = {
        "cpu": [FusedAdam, TorchStacks, Inductor, Batched],
        "gpu": [Triton, CudaStacks, Batched],
    }
    return [
        x(kernels)
        for x in by_device.get(kernels.device, [TorchStacks, Batched])
    ]


class TorchBackend(Backend):
    lookups = TorchLookups
    fast_paths = staticmethod(paths)

    def chunk_size(self, device: str) -> int:
        if device == "cpu":  # Each call has a cost, so more than under XLA.
            return 2**20
        has_triton = device == "gpu" and importlib.util.find_spec("triton")
        return super().chunk_size(device) if has_triton else sizes.EAGER_CHUNK

    def device(self, weight: Variable) -> str:
        kind = weight.value.device.type
        return "gpu" if kind == "cuda" else kind

    def product_dtype(self, weight: Variable) -> str:
        device = weight.value.device
        if device.type == "cpu" and torch.backends.mkldnn.is_available():
            return hardware.cpu_product_dtype()
        if device.type == "cuda":
            major, _ = torch.cuda.get_device_capability(device)
            return hardware.gpu_product_dtype(major)
        return "float32"

    def replicas(self, wrapper: Any) -> ranks.Ranks | None:
        return ranks.known_replicas(wrapper)

    def placement(self, plan: Plan, replicas: Any) -> Placement:
        is_sharded = any(
            ranks.is_sharded(p.weight.value) for p in plan.parameters
        )
        spreads = (
            plan.shard_state
            and ranks.is_running()
            and torch.distributed.get_world_size() > 1
        )
        if spreads and not (replicas or is_sharded):
            raise ValueError(
                "`shard_state=True` has to know which ranks train this model. "
                "Set a Keras distribution, or pass the "
                "`DistributedDataParallel` wrapper as `model=`."
            )
        if spreads or is_sharded:
            return TorchPlacement(plan, replicas if spreads else None)
        return Placement()

    def to_host(self, variable: Variable) -> np.ndarray:
        return to_numpy(self.store().read(variable))

    def await_all(self) -> None:
        if ranks.is_running():
            torch.distributed.barrier()

    def is_first_process(self) -> bool:
        return not ranks.is_running() or torch.distributed.get_rank() == 0

    def unwrap(self, model: Any) -> Any:
        is_wrapped = isinstance(
            model, torch.nn.parallel.DistributedDataParallel
        )
        return model.module if is_wrapped else model

    def entry_point(self, function: Function) -> Function:
        # Under a user's `torch.compile` the step runs on its own kernels.
        @torch.compiler.disable
        @functools.wraps(function)
        def eager(*args: Any, **kwargs: Any) -> Any:
            with torch.no_grad(), torch._C._DisableAutocast():
                return function(*args, **kwargs)

        return eager

    def peeker(self) -> Peek:
        return on_device.Peeker()

    def store(self) -> Store:
        return ShardedStore(lambda variable: variable.value)

    def compile(self, step: Step) -> Run:
        is_graphed = step.kernels.is_fast and step.kernels.device == "gpu"
        return GraphedStep(step) if is_graphed else EagerStep(step)

    def scheduled(self, schedule: Any, step: Variable) -> Any:
        is_stock = type(schedule).__module__.startswith(
            ("keras.", "keras_optim.")
        )
        if step.value.is_cpu or not is_stock:
            return schedule(step)
        return on_device.without_waiting(lambda: schedule(step))

    def sum_over_replicas(
        self,
        gradients: dict[int, Any],
        skip: Tensor | None,
        devices: Any,
        maxima: Container[int],
    ) -> tuple[dict[int, Any], Tensor | None]:
        # The backward pass has reduced all gradients but the sharded ones.
        if ranks.is_running():
            gradients = {i: ranks.summed(g) for i, g in gradients.items()}
        if skip is not None and devices is not None:
            skip = devices.any(skip)
        return gradients, skip

    def finite_or(self, new: Tensor, old: Tensor) -> Tensor:
        new = new.detach()  # `isfinite` would launch twice as many kernels.
        return torch.where(new.abs() < math.inf, new, old)

    def assign_finite(self, variable: Variable, value: Tensor) -> Tensor:
        is_plain = (
            type(value) is torch.Tensor and not torch.compiler.is_compiling()
        )
        if is_plain and not internals.in_stateless_scope():
            old = internals.storage_of(variable).detach()
            if type(old) is torch.Tensor and old.device == value.device:
                # Keras's checks take as long as the guard, so go around them.
                new = value.detach()
                is_finite = new.is_cpu and math.isfinite(new.sum())
                return old.copy_(new if is_finite else self.finite_or(new, old))
        return super().assign_finite(variable, value)

    def guard_buffers(self, module: Any) -> None:
        for inner in module.modules():
            is_tracking = getattr(inner, "track_running_stats", False)
            if is_tracking and _keep not in inner._forward_pre_hooks.values():
                inner.register_forward_pre_hook(_keep)
                inner.register_forward_hook(_restore)

    def is_mutable(self, tensor: Tensor) -> bool:
        return True

    def constants(self, numbers: tuple[float, ...], like: Tensor) -> Tensor:
        return _constants(numbers, like.dtype, like.device)

    def scalar(self, value: Any, dtype: str) -> Scalar:
        if isinstance(value, float | int):
            return float(value)
        if isinstance(value, keras.Variable):
            value = value.value
        if not isinstance(value, torch.Tensor):
            return float(np.asarray(value).item())
        tensor = ranks.whole(value)
        tensor = tensor.reshape(()) if tensor.dim() else tensor
        return tensor.item() if tensor.is_cpu else tensor

    def is_dense(self, gradient: Any) -> bool:
        return (
            isinstance(gradient, torch.Tensor)
            and gradient.layout is torch.strided
            and not gradient._is_zerotensor()
        )

    def dense(self, gradient: Any, dtype: str) -> Tensor:
        if isinstance(gradient, torch.Tensor):
            # Autograd's ZeroTensor has no memory for a kernel to read.
            is_zero = gradient._is_zerotensor()
            gradient = (
                torch.zeros_like(gradient) if is_zero else gradient.to_dense()
            )
        return super().dense(gradient, dtype)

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

    def merge_rows(self, gradient: SparseRows, count: int) -> Gradient | None:
        indices, values = gradient
        if not indices.is_cpu:  # The count of distinct rows would mean a wait.
            return None
        rows, places = torch.unique(indices, return_inverse=True)
        if not 0 <= rows[0] <= rows[-1] < count:
            return None
        return Gradient(
            self.sum_rows(values, places, len(rows)), None, rows.long()
        )

    def sum_rows(self, values: Tensor, places: Tensor, count: int) -> Tensor:
        total = values.new_zeros((count, *values.shape[1:]))
        # On each device, the form that adds in a fixed order.
        if values.is_cpu:
            return total.index_add_(0, places, values)
        return total.index_put_((places.long(),), values, accumulate=True)


def _keep(norm: Any, inputs: Any) -> None:
    if norm.training:
        norm._kept = torch.stack([norm.running_mean, norm.running_var])


def _restore(norm: Any, inputs: Any, output: Any) -> None:
    if norm.training:  # Autograd has saved them, and does not see `data`.
        for new, old in zip((norm.running_mean, norm.running_var), norm._kept):
            new.data.copy_(BACKEND.finite_or(new, old))


@functools.lru_cache(maxsize=64)
def _constants(numbers: tuple[float, ...], dtype: Any, device: Any) -> Tensor:
    return torch.tensor(numbers, dtype=dtype, device=device)


BACKEND = TorchBackend()
