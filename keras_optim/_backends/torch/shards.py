"""Kernels that work on this rank's part of sharded state, where that lies."""

import dataclasses
import functools
from collections.abc import Callable
from collections.abc import Sequence

import keras
import torch
from torch import distributed

from keras_optim._backends.torch import placement
from keras_optim._backends.torch import replicas
from keras_optim._backends.torch.kernels import TorchKernels
from keras_optim._backends.torch.placement import TorchPlacement
from keras_optim._backends.torch.store import TorchStore
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Kernel
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.store import Store
from keras_optim._state.bucket import Bucket
from keras_optim._state.bucket import Rates
from keras_optim._state.parameter import Parameter
from keras_optim._step import sparse
from keras_optim._step.average import Overwrite
from keras_optim._step.kernels import PassKernel
from keras_optim._step.measure import MEASURED
from keras_optim._step.measure import Measure
from keras_optim._step.measure import Meter
from keras_optim._step.passes import Pass
from keras_optim._step.update import Update
from keras_optim._types import State
from keras_optim._types import Tensor


class ShardKernels(TorchKernels):
    """Each weight is updated by its owner, or in shards, or else gathered."""

    def bind(self, pass_: Pass, bucket: Bucket) -> list[Kernel]:
        owners, kernels = self.placement.owners, list[Kernel]()
        owned = [p for p in bucket.parameters if p.index in owners]
        if mine := [p for p in owned if owners[p.index].is_here]:
            own = self._alone.bind(
                pass_.of(mine[0]), Bucket(mine, bucket.rates)
            )
            kernels += map(_OnOwner, own)
        others = [p for p in bucket.parameters if p.index not in owners]
        local = [p for p in others if self._like(p) is not None]
        kernels += [_OnShard(pass_.of(p), self._like(p)) for p in local]
        if rest := [p for p in others if self._like(p) is None]:
            kernels += super().bind(
                pass_.of(rest[0]), Bucket(rest, bucket.rates)
            )
        moved = owned + [p for p in local if p.index in self.placement.cut]
        if moved and isinstance(pass_, Update | Overwrite):
            kernels.append(_Note(self._moved, moved))
        return kernels

    def bind_rows(self, pass_: Pass) -> Kernel:
        return PassKernel(pass_, [pass_.parameter])

    def bind_meter(
        self,
        measure: type[Measure],
        parameters: Sequence[Parameter],
        updates: Sequence[Kernel] = (),
    ) -> Meter:
        if measure is Measure:
            return super().bind_meter(measure, parameters)
        owners, plan = self.placement.owners, self.plan
        kernels = [
            _OnOwner(PassKernel(measure(p, plan), [p]))
            if p.index in owners
            else PassKernel(measure(p, plan), [p])
            if self._like(p) is None
            else _OnShard(measure(p, plan), self._like(p))
            for p in parameters
        ]

        def meter(
            store: Store,
            gradients: Gradients,
            scalars_of: Callable[[Rates], Scalars],
        ) -> Tensor:
            norms = keras.ops.zeros(len(parameters), self.plan.dtype)
            of_owners = torch.zeros_like(norms)
            for i, (p, kernel) in enumerate(zip(parameters, kernels)):
                if p.index not in owners or owners[p.index].is_here:
                    x = kernel(store, gradients, scalars_of(Rates.of(p)))[
                        MEASURED
                    ]
                    (of_owners if p.index in owners else norms)[i] = self.norms(
                        store, [x]
                    )[0]
            if self.placement.ranks is not None:
                distributed.all_reduce(
                    of_owners, group=self.placement.ranks.group
                )
            return norms + of_owners

        return meter

    def norms(self, store: Store, tensors: Sequence[Tensor]) -> Tensor:
        """Of a sharded tensor, only a number travels."""
        dtype, plain = getattr(torch, self.plan.dtype), Store()
        if not any(map(replicas.is_sharded, tensors)):
            return super().norms(plain, tensors)
        each = [
            torch.linalg.vector_norm(x, dtype=torch.float64) for x in tensors
        ]
        return torch.stack(list(map(replicas.whole, each))).to(dtype)

    def finish(self, store: Store) -> None:
        """Sends the weights that have moved to the ranks that lack them."""
        assert isinstance(store, TorchStore)
        moved, pending = sorted(self._moved), []
        self._moved.clear()
        for index in moved:
            parameter = self.plan.parameters[index]
            weight = store.tensor_of(parameter.weight).detach()
            if owner := self.placement.owners.get(index):
                pending.append(owner.send(weight, waits=False))
            else:
                like = self._like(parameter)
                weight.copy_(
                    _as_sharded(_shard_of(weight, like), like).full_tensor()
                )
        for work in pending:
            work.wait()

    def describe(self, labels: Sequence[str]) -> str:
        return super().describe([label for label in labels if label])

    @property
    def placement(self) -> TorchPlacement:
        assert isinstance(self.plan.placement, TorchPlacement)
        return self.plan.placement

    def _like(self, parameter: Parameter) -> Tensor | None:
        """A tensor that is sharded as the weight's update can be, if it can."""
        if parameter.constraint is not None:
            return None
        if parameter.index in self.placement.cut:
            return next(v.value for v in parameter.state.values() if v.shape)
        weight = parameter.weight.value
        if not replicas.is_sharded(weight):
            return None
        if all(p.is_shard(0) or p.is_replicate() for p in weight.placements):
            return weight if placement.goes_by_rows(parameter) else None
        is_dithered = any(f.is_dithered for f in parameter.formats.values())
        is_by_entry = (
            parameter.rule.scope == "entry" and not parameter.rule.lazy
        )
        return weight if is_by_entry and not is_dithered else None

    @functools.cached_property
    def _alone(self) -> TorchKernels:
        fields = {
            f.name: getattr(self, f.name)
            for f in dataclasses.fields(self)
            if f.init
        }
        fields["replicas"] = None
        return TorchKernels(**fields)

    @functools.cached_property
    def _moved(self) -> set[int]:
        return set()


class _Note:
    """Remembers that some weights have moved on only some of the ranks."""

    label = ""

    def __init__(
        self, moved: set[int], parameters: Sequence[Parameter]
    ) -> None:
        self.moved, self.indices = moved, [p.index for p in parameters]

    def __call__(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        self.moved.update(self.indices)
        return {}


class _OnOwner:
    """A kernel for weights whose state is all on this rank."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.label = kernel, kernel.label

    def __call__(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        assert isinstance(store, TorchStore)
        own = TorchStore(store.tensor_of)
        own.gate = store.gate
        return self.kernel(own, gradients, scalars)


class _OnShard:
    """A pass on this rank's shard of one weight, which is cut as `like` is."""

    label = "eager operations on shards"

    def __init__(self, pass_: Pass, like: Tensor) -> None:
        self.pass_, self.like = pass_, like
        rows = torch.arange(len(like), dtype=torch.int32, device=like.device)
        self.rows = _shard_of(rows, like)

    def __call__(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        assert isinstance(store, TorchStore)
        parameter, gradient = self.pass_.parameter, Gradient()
        stored = {
            key: _shard_of(
                store.tensor_of(parameter.variable(key)).detach(), self.like
            )
            for key in self.pass_.keys
        }
        if self.pass_.takes_gradient:
            gradient = gradients[parameter.index]
        if gradient.values is not None:
            values, touched = (
                None if x is None else _shard_of(x, self.like)
                for x in gradient[:2]
            )
            gradient = gradient._replace(values=values, touched=touched)
            if parameter.rule.lazy:
                gradient = sparse.with_touched(gradient)
        new = self.pass_(stored, gradient._replace(rows=self.rows), scalars)
        new = dict(store.unshared(new, stored))
        for key in [key for key in stored if key in new]:
            stored[key].copy_(store.gated(new.pop(key), stored[key]))
        return {key: _as_sharded(x, self.like) for key, x in new.items()}


def _shard_of(x: Tensor, like: Tensor) -> Tensor:
    """This rank's part of `x`. It shares the memory of a weight or of state."""
    cuts = replicas.on_leading_axes(like.placements, x.dim())
    if replicas.is_sharded(x):
        return (
            x.redistribute(x.device_mesh, cuts).to_local()
            if x.dim()
            else x.to_local()
        )
    mesh = like.device_mesh
    for axis, (cut, place) in enumerate(zip(cuts, mesh.get_coordinate())):
        if cut.is_shard():
            size = x.shape[cut.dim]
            each = -(-size // mesh.size(axis))
            start = min(place * each, size)
            x = x.narrow(cut.dim, start, min(each, size - start))
    return x


def _as_sharded(shard: Tensor, like: Tensor) -> Tensor:
    """The inverse of `_shard_of`, for a tensor with the rows of `like`."""
    is_alike = shard.dim() == like.dim()
    shape = (
        like.shape if is_alike else torch.Size((len(like), *shard.shape[1:]))
    )
    return type(like).from_local(
        shard.contiguous(),
        like.device_mesh,
        like.placements,
        shape=shape,
        stride=torch.empty(shape, device="meta").stride(),
    )
