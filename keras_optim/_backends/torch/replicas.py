"""torch under `torch.distributed`: replicas and sharded tensors."""

import math
from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

import keras
import torch
from torch import distributed

from keras_optim._types import Tensor


class Ranks:
    """A process group whose ranks hold one model."""

    def __init__(self, group: Any) -> None:
        self.group = group

    def __len__(self) -> int:
        return distributed.get_world_size(self.group)

    def any(self, flag: Tensor) -> Tensor:
        votes = flag.to(torch.int32)
        distributed.all_reduce(votes, group=self.group)
        return votes > 0

    def share(
        self, function: Callable[[Tensor], Tensor], stack: Tensor, dtype: Any
    ) -> Tensor:
        """Gives each rank an equal share of the stack, and gathers results."""
        if stack.mT.is_contiguous() and not stack.is_contiguous():
            # A tall stack keeps its order in memory.
            return self.share(lambda x: function(x.mT).mT, stack.mT, dtype).mT
        count = math.ceil(len(stack) / len(self))
        start = distributed.get_rank(self.group) * count
        own = stack[start : start + count]
        # With fewer matrices than ranks, a gather would move mostly padding.
        # Each rank fills in its own matrix instead, and all are summed.
        if len(stack) < len(self):
            total = stack.new_zeros(stack.shape, dtype=dtype)
            if len(own):
                total[start : start + 1] = function(own)
            distributed.all_reduce(total, group=self.group)
            return total
        padded = stack.new_zeros((count, *stack.shape[1:]), dtype=dtype)
        if len(own):
            padded[: len(own)] = function(own)
        results = [torch.empty_like(padded) for _ in range(len(self))]
        distributed.all_gather(results, padded, group=self.group)
        return torch.cat(results)[: len(stack)]


def is_running() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def known_replicas(wrapper: Any) -> Ranks | None:
    """The ranks that are known to train this model together.

    A process group alone proves nothing: its ranks may train unrelated models.
    """
    if not is_running():
        return None
    ranks = None
    distribution = keras.distribution.distribution()
    if isinstance(wrapper, torch.nn.parallel.DistributedDataParallel):
        ranks = Ranks(wrapper.process_group)
    elif distribution is not None:
        if (
            distribution.device_mesh.devices.size
            == distributed.get_world_size()
        ):
            ranks = Ranks(distributed.group.WORLD)
    return ranks if ranks is not None and len(ranks) > 1 else None


def is_sharded(tensor: Tensor) -> bool:
    return type(tensor) is not torch.Tensor and hasattr(tensor, "placements")


def summed(gradient: Any) -> Any:
    """Sums a `DTensor` gradient over the ranks, if it is still partial."""
    if not is_sharded(gradient):
        return gradient
    replicate = distributed.tensor.Replicate()
    return gradient.redistribute(
        placements=[
            replicate if p.is_partial() else p for p in gradient.placements
        ]
    )


def whole(tensor: Tensor) -> Tensor:
    if is_sharded(tensor) and tensor.dtype is torch.int16:
        return whole(tensor.int()).short()  # No collective takes int16.
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shards(target: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """This rank's part of `target`, and the same part of a whole `value`."""
    if not is_sharded(target):
        return target, value
    new = spread(value, target.device_mesh, target.placements)
    return target.to_local(), new.to_local()


def spread(value: Tensor, mesh: Any, placements: Sequence[Any]) -> Tensor:
    """A `DTensor` from a value that every rank has. Nothing is sent."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(
        value.detach(), mesh, placements, src_data_rank=None
    )


def on_leading_axes(placements: Sequence[Any], count: int) -> list[Any]:
    """The placements that cut one of the first `count` axes, and no others."""
    from torch.distributed.tensor import Replicate

    return [
        p if p.is_shard() and p.dim < count else Replicate() for p in placements
    ]
