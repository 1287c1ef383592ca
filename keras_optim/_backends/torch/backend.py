"""torch: the step in place, without waiting for the device.

Python looks at a tensor's value only if it is on the CPU, where that is free.
"""

import functools
import importlib.util
from collections.abc import Container
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import torch

from keras_optim._backends import hardware
from keras_optim._backends.base import Backend
from keras_optim._backends.base import Peek
from keras_optim._backends.base import Run
from keras_optim._backends.torch import on_device
from keras_optim._backends.torch import replicas as ranks
from keras_optim._backends.torch import sizes
from keras_optim._backends.torch.batched import Batched
from keras_optim._backends.torch.eager import EagerStep
from keras_optim._backends.torch.fused import FusedAdam
from keras_optim._backends.torch.graphs import GraphedStep
from keras_optim._backends.torch.guard import TorchGuard
from keras_optim._backends.torch.inductor import Inductor
from keras_optim._backends.torch.lookups import TorchLookups
from keras_optim._backends.torch.placement import TorchPlacement
from keras_optim._backends.torch.primitives import TorchPrimitives
from keras_optim._backends.torch.shards import Shards
from keras_optim._backends.torch.stacks import CudaStacks
from keras_optim._backends.torch.stacks import TorchStacks
from keras_optim._backends.torch.store import ShardedStore
from keras_optim._backends.torch.triton.path import Triton
from keras_optim._compat import internals
from keras_optim._contracts.store import Store
from keras_optim._state.placement import Placement
from keras_optim._state.plan import Plan
from keras_optim._step.assignments import Following
from keras_optim._step.paths import Kernels
from keras_optim._step.paths import Path
from keras_optim._step.step import Step
from keras_optim._tensors import to_numpy
from keras_optim._types import Function
from keras_optim._types import Scalar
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
    primitives = TorchPrimitives()
    guard = TorchGuard()
    lookups = TorchLookups
    follows = Following.NONE
    fast_paths = staticmethod(paths)

    def chunk_size(self, device: str) -> int:
        if device == "cpu":  # Eager calls are costly, so chunks are large.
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

    def versions(self, variables: Sequence[Variable]) -> object:
        if on_device.is_capturing():  # Nothing may be read during a capture.
            return None
        return tuple(internals.storage_of(v)._version for v in variables)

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

    def is_mutable(self, tensor: Tensor) -> bool:
        return True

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


BACKEND = TorchBackend()
