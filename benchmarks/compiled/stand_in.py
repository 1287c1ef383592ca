"""Counts the launches and bytes of torch's step for a CUDA device, on a CPU.

The step takes its GPU path under the tests' stand-in. Triton's kernels and the
matrix products are counted but not run, so the weights become meaningless. An
operation of torch's counts as one launch, although `_foreach` ones may be more.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import keras
import pytest
import torch
from torch.utils._pytree import tree_leaves

from benchmarks.compiled import models
from keras_optim._backends.torch.triton import orthogonal
from keras_optim._backends.torch.triton import programs
from keras_optim._backends.torch.triton import proofs
from tests.gpu import simulation

# In a generated kernel, each of these loads or stores every entry of a weight.
_TABLE_ACCESS = re.compile(r"pointer_type\(tl\.[a-z]+(\d+)\)\), 16\) \+ at\b")
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")


class Counter:
    """Takes the place of whatever would launch a kernel."""

    def __init__(self) -> None:
        self.launches = self.bytes = 0
        self.is_on = False

    def add(self, read: Any, written: Any, other_bytes: int = 0) -> None:
        if self.is_on:
            self.launches += 1
            self.bytes += _bytes(read) + _bytes(written) + other_bytes

    def operation(self, operation: Any, args: Any, kwargs: Any) -> Any:
        name = operation.overloadpacket.__name__
        if name in _PRODUCTS:
            x, y = args[-2:]
            result = x.new_zeros((*x.shape[:-1], y.shape[-1]))
        else:
            result = operation(*args, **kwargs)
        if simulation.launches(operation):
            # An operation that works in place also writes its first argument.
            written = args[0] if operation._schema.is_mutable else result
            read = args[1:] if name.endswith("copy_") else args
            self.add(read, written)
        return result

    def generated(
        self, stage: Any, grid: tuple[int, int], size: int, arguments: Sequence
    ) -> None:
        bits = sum(map(int, _TABLE_ACCESS.findall(stage.text)))
        self.add(arguments, [], bits // 8 * size * grid[1])

    def symmetric(self, x: Any, y: Any, z: Any, *scalars: float) -> Any:
        result = x.new_empty((*x.shape[:2], x.shape[1]))
        self.add((x, y, z), result)
        return result


def _bytes(nest: Any) -> int:
    """Counts neither a broadcast's repeats nor a tensor that comes twice."""
    sizes = {}
    for x in filter(torch.is_tensor, tree_leaves(nest)):
        sides = (n for n, stride in zip(x.shape, x.stride()) if stride)
        sizes[x.data_ptr()] = math.prod(sides) * x.element_size()
    return sum(sizes.values())


def count(optimizer: Any, weights: Sequence[Any]) -> Counter:
    """Counts an optimizer's second step. A CUDA graph has the same kernels."""
    gradients = [torch.ones_like(weight.value) for weight in weights]
    counter = Counter()
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        simulation.start(patch, at_any_size=False)
        patch.setattr(programs, "launch", counter.generated)
        patch.setattr(proofs, "prove_symmetric", lambda *_: counter.symmetric)
        for module in (proofs, orthogonal):
            patch.setattr(module, "prove", lambda program: program)
        with simulation.dispatching(counter.operation):
            optimizer.apply(gradients, weights)
            counter.is_on = True
            optimizer.apply(gradients, weights)
    return counter


def measure(model: str, name: str) -> dict[str, float]:
    """The optimizer's launches, and its bytes for each weight of the model."""
    policy, make = models.OPTIMIZERS[name]
    keras.config.set_dtype_policy(policy)
    network, _ = models.MODELS[model]()
    network.compile(make(), models.loss())
    counter = count(network.optimizer, network.trainable_variables)
    traffic = counter.bytes / network.count_params()
    return {"launches": counter.launches, "traffic": traffic}
