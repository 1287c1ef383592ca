"""torch's operations on tensors."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import torch

from keras_optim._backends.torch import replicas
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.primitives import SAMPLE_SIZE
from keras_optim._contracts.primitives import Primitives
from keras_optim._contracts.primitives import sample_places
from keras_optim._contracts.primitives import sample_stride
from keras_optim._types import Shape
from keras_optim._types import SparseRows
from keras_optim._types import Tensor


class TorchPrimitives(Primitives):
    def constants(self, numbers: tuple[float, ...], like: Tensor) -> Tensor:
        return _constants(numbers, like.dtype, like.device)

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
        # This gradient lists single entries, so each becomes a row of its own.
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
        # On a GPU, the host would have to wait for the count of distinct rows.
        if not indices.is_cpu:
            return None
        rows, places = torch.unique(indices, return_inverse=True)
        if not 0 <= rows[0] <= rows[-1] < count:
            return None
        return Gradient(
            self.sum_rows(values, places, len(rows)), None, rows.long()
        )

    def sum_rows(self, values: Tensor, places: Tensor, count: int) -> Tensor:
        total = values.new_zeros((count, *values.shape[1:]))
        # Each device gets the operation that adds in a fixed order there.
        if values.is_cpu:
            return total.index_add_(0, places, values)
        return total.index_put_((places.long(),), values, accumulate=True)

    def sample(self, tensors: Sequence[Tensor], dtype: str) -> Tensor:
        # Strided views launch no kernel, so two launches serve all weights.
        views, places = _sample_layout(tuple(x.shape for x in tensors))
        device = tensors[0].device
        parts = [
            _sample_of_shards(x, view[0][0])
            if replicas.is_sharded(x)
            else x.detach().contiguous().as_strided(*view).to(device)
            for x, view in zip(tensors, views)
        ]
        flat = torch.cat(parts)[_constants(places, torch.int64, device)]
        return flat.view(-1, SAMPLE_SIZE).to(getattr(torch, dtype))


@functools.lru_cache(maxsize=64)
def _sample_layout(
    shapes: tuple[Shape, ...],
) -> tuple[list[tuple[Shape, Shape]], tuple[int, ...]]:
    """Each view's size and stride, and the samples' places in all views."""
    views: list[tuple[Shape, Shape]] = []
    places, start = [], 0
    for shape in shapes:
        count = min(math.prod(shape), SAMPLE_SIZE)
        views.append(((count,), (sample_stride(shape),)))
        places += [start + i % count for i in range(SAMPLE_SIZE)]
        start += count
    return views, tuple(places)


def _sample_of_shards(x: Tensor, count: int) -> Tensor:
    """Each rank fills in the entries that it holds, and all are summed."""
    from torch.distributed.tensor import _utils

    local, mesh = x.to_local(), x.device_mesh
    shape, offset = _utils.compute_local_shape_and_global_offset(
        x.shape, mesh, x.placements
    )
    places = np.unravel_index(sample_places(x.shape)[:count], x.shape or (1,))
    own = np.stack(places, axis=1) - (offset or 0)
    is_own = ((own >= 0) & (own < (shape or 1))).all(axis=1)
    sample = local.new_zeros(count)
    if is_own.any():
        sample[is_own] = torch.atleast_1d(local)[tuple(own[is_own].T)]
    for axis, placement in enumerate(x.placements):
        if placement.is_shard():
            torch.distributed.all_reduce(sample, group=mesh.get_group(axis))
    return sample


@functools.lru_cache(maxsize=64)
def _constants(numbers: tuple[float, ...], dtype: Any, device: Any) -> Tensor:
    return torch.tensor(numbers, dtype=dtype, device=device)
