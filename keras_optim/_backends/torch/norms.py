"""The norms of many tensors, in few calls and without overflow."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from keras_optim._backends.torch import sizes
from keras_optim._linalg.norms import of_each as plain_norms
from keras_optim._linalg.norms import total
from keras_optim._types import Tensor

_SMALL = 2**16
# Norms are taken this many at a time, because each is a tensor of its own,
# which takes half a kilobyte.
_POOL = 128


def of_each(tensors: Sequence[Tensor], dtype: str, device: str) -> Tensor:
    """The norm of each tensor, as a vector of `dtype`."""
    if device not in ("cpu", "gpu"):
        return torch.stack([_without_float64(x, dtype) for x in tensors])
    norms = _on_cpu if tensors[0].is_cpu else _in_float64
    return norms(tensors, getattr(torch, dtype))


def _without_float64(x: Tensor, dtype: str) -> Tensor:
    """Takes the norm in pieces, to bound the size of its temporaries."""
    pieces = x.reshape(-1).split(sizes.EAGER_CHUNK)

    def select(flag: Tensor, if_true: Any, if_false: Any) -> Tensor:
        return torch.where(flag, if_true(), if_false())

    return total(plain_norms(pieces, dtype, select))


def _in_float64(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Sums in float64, where no square overflows. Memory bounds the speed."""
    norms = torch._foreach_norm(tensors, 2, dtype=torch.float64)
    return torch.stack(norms).to(dtype)


def _on_cpu(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """torch's own norm loses digits on a large tensor. BLAS's dot does not."""
    if {x.dtype for x in tensors} != {dtype}:
        return torch.cat([_on_cpu([x.to(dtype)], dtype) for x in tensors])
    sizes = list(map(torch.Tensor.numel, tensors))
    small = [x for x, size in zip(tensors, sizes) if size <= _SMALL]
    pools = (small[i : i + _POOL] for i in range(0, len(small), _POOL))
    done = itertools.chain.from_iterable(
        torch.stack(torch._foreach_norm(pool)).tolist() for pool in pools
    )
    norms = [
        next(done) if size <= _SMALL else x.ravel().dot(x.ravel()).item() ** 0.5
        for x, size in zip(tensors, sizes)
    ]
    if math.inf in norms:
        return _in_float64(tensors, dtype)
    return tensors[0].new_tensor(norms)
