"""Muon on small weights on a CPU, with no copy but the stack.

Plain Muon is linear on both sides of the iteration. So the rule is asked for
its coefficients, and its arithmetic still stands once.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from collections.abc import Sequence

import torch

from keras_optim._backends.torch import products
from keras_optim._backends.torch.store import TorchStore
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.rule import RULES
from keras_optim._contracts.rule import Hypers
from keras_optim._contracts.rule import OrthogonalRule
from keras_optim._contracts.store import Store
from keras_optim._contracts.view import MatrixView
from keras_optim._state.parameter import Parameter
from keras_optim._step.kernels import Kernels
from keras_optim._step.kernels import OrthogonalKernel
from keras_optim._step.stacks import Stack
from keras_optim._step.update import Update
from keras_optim._types import Shape
from keras_optim._types import State
from keras_optim._types import Tensor


def serves(update: Update) -> bool:
    parameter, plan = update.parameter, update.plan
    return (
        type(parameter.rule) is RULES.get("muon")
        and list(parameter.state) == ["momentum"]
        and parameter.dtype == parameter.compute_dtype
        and parameter.constraint is None
        and not (parameter.is_encoded or parameter.view.splits)
        and plan.weight_decay_mode == "decoupled"
        and plan.clip in (None, "global_clipnorm")
    )


def stack_shape(chunk: Sequence[Parameter]) -> Shape:
    return Stack(blocks=[p.view.blocks[0] for p in chunk]).shape


class InPlaceMuon:
    """Writes each direction into its place in one stack, and steps from there.

    Calls that it cannot serve go to an `OrthogonalKernel` of the same weights.
    """

    label = "torch's foreach kernels"

    def __init__(
        self, kernels: Kernels, update: Update, chunk: Sequence[Parameter]
    ) -> None:
        self.kernels, self.update, self.parameters = kernels, update, chunk
        assert isinstance(chunk[0].rule, OrthogonalRule)
        self.rule = chunk[0].rule
        self.dtype = kernels.dtype_for(self.rule, chunk[0].compute_dtype)
        self.shape = stack_shape(chunk)
        self.is_tall = all(n > m for p in chunk for _, n, m in p.view.blocks)
        self.is_padded = math.prod(self.shape) > sum(p.size for p in chunk)
        views = itertools.groupby(p.view for p in chunk)
        self.runs = [(view, len(list(alike))) for view, alike in views]

    def __call__(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        assert isinstance(store, TorchStore)
        if store.is_sharded or store.gate is not None:
            return self._general(store, gradients, scalars)
        hyper = Hypers({k: float(x) for k, x in scalars.hyper.items()})
        values = [gradients[p.index].values for p in self.parameters]
        momenta = store.read_all([p.state["momentum"] for p in self.parameters])
        dtype = momenta[0].dtype
        if hyper.momentum < 1e-3 or any(x.dtype is not dtype for x in values):
            return self._general(store, gradients, scalars)
        clip = 1.0 if scalars.clip_factor is None else scalars.clip_factor
        stack = self._before(momenta, values, scalars.scale * clip, hyper)
        done = self.kernels.orthogonalize(
            stack, self.rule.coefficients, self.dtype
        )
        weights = store.read_all([p.weight for p in self.parameters])
        done = done if done.dtype is dtype else stack.copy_(done)
        self._after(weights, done, hyper)
        return {}

    def _before(
        self,
        momenta: list[Tensor],
        gradients: list[Tensor],
        factor: float,
        hyper: Hypers,
    ) -> Tensor:
        rule, view = self.rule, self.parameters[0].view
        of_gradient, new = rule.before(factor, {"momentum": 0.0}, hyper, view)
        of_momentum, kept = rule.before(0.0, {"momentum": 1.0}, hyper, view)
        count, n, m = self.shape
        stack = momenta[0].new_empty(
            (count, m, n) if self.is_tall else self.shape
        )
        if self.is_padded:
            stack.zero_()
        wide = stack.mT if self.is_tall else stack
        # The direction is normalised next, so only the ratio counts.
        for x, gradient, place in zip(momenta, gradients, self._places(wide)):
            torch.add(x, gradient, alpha=of_gradient / of_momentum, out=place)
        if new["momentum"] == 1:  # Unscaled gradients need only one pass.
            for x, gradient in zip(momenta, gradients):
                torch.add(gradient, x, alpha=kept["momentum"], out=x)
        else:
            torch._foreach_mul_(momenta, kept["momentum"])
            torch._foreach_add_(momenta, gradients, alpha=new["momentum"])
        stack = products.normalize(stack, out=stack)
        return stack.mT if self.is_tall else stack

    def _after(
        self, weights: list[Tensor], stack: Tensor, hyper: Hypers
    ) -> None:
        if hyper.decay:
            torch._foreach_add_(weights, weights, alpha=-hyper.decay)
        pairs = zip(weights, self._places(stack))
        for view, count in self.runs:
            (gain,), _ = self.rule.after([stack], {}, hyper, view)
            for weight, step in itertools.islice(pairs, count):
                weight.add_(step, alpha=-gain)

    def _places(self, stack: Tensor) -> Iterator[Tensor]:
        """Each weight's entries of a wide stack, in the weight's shape."""
        offset, outer = stack.storage_offset(), stack.stride()
        for view, count in self.runs:
            length = view.blocks[0][0] * outer[0]
            strides = length, *_strides(view, outer)
            yield from stack.as_strided((count, *view.shape), strides, offset)
            offset += count * length

    @functools.cached_property
    def _general(self) -> OrthogonalKernel:
        return OrthogonalKernel(self.kernels, self.update, self.parameters)


def _strides(view: MatrixView, of_stack: Sequence[int]) -> list[int]:
    """For each axis of a weight, whose block lies wide in that stack."""
    _, fan_in, fan_out = view.blocks[0]
    batch, row, column = of_stack
    steps = [batch, column, row] if fan_in > fan_out else [batch, row, column]
    strides = [0] * len(view.shape)
    for axis in reversed(view.order):
        group = 0 if axis in view.batch_axes else 2 - (axis in view.input_axes)
        strides[axis] = steps[group]
        steps[group] *= view.shape[axis]
    return strides
