"""Hands this rank's part of sharded state to the device's own paths."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from collections.abc import Iterator
from collections.abc import Sequence
from typing import Any
from typing import NamedTuple

import torch

from keras_optim._backends.torch import replicas
from keras_optim._backends.torch.placement import TorchPlacement
from keras_optim._backends.torch.store import TorchStore
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.store import Store
from keras_optim._state.bucket import grouped
from keras_optim._state.bucket import kind_of
from keras_optim._state.parameter import Parameter
from keras_optim._step.average import Overwrite
from keras_optim._step.binding import Gather
from keras_optim._step.kernels import Kernel
from keras_optim._step.measure import NORMS
from keras_optim._step.measure import Measure
from keras_optim._step.passes import Pass
from keras_optim._step.paths import Bind
from keras_optim._step.paths import Kernels
from keras_optim._step.paths import Path
from keras_optim._step.update import Update
from keras_optim._types import Shape
from keras_optim._types import State
from keras_optim._types import Tensor
from keras_optim._types import Variable


class Shard(NamedTuple):
    """This rank's part of a variable that is sharded as `like` is."""

    whole: Variable
    like: Tensor
    shape: Shape
    dtype: str

    @classmethod
    def of(cls, variable: Variable, like: Tensor) -> "Shard":
        shape = tuple(_shard_of(variable.value.detach(), like).shape)
        return cls(variable, like, shape, variable.dtype)

    @property
    def value(self) -> Tensor:
        return _shard_of(self.whole.value.detach(), self.like)

    @property
    def trainable(self) -> bool:
        return self.whole.trainable


class Shards(Path):
    """Serves weights that one rank updates whole, or each rank in part.

    The later paths serve all other weights, on gathered tensors.

    Args:
        kernels: The optimizer's.
        make_paths: Returns the device's own list.

    Attributes:
        likes: By index, a tensor that is sharded as the weight's update is.
        local: By index, what this rank updates: a weight, or its shard.
        inner: The device's own kernels, which run on `local`.
    """

    def __init__(
        self, kernels: Kernels, make_paths: Callable[[Kernels], list[Path]]
    ) -> None:
        super().__init__(kernels)
        plan = kernels.plan
        assert isinstance(plan.placement, TorchPlacement)
        self.placement, owners = plan.placement, plan.placement.owners
        self.likes: dict[int, Tensor] = {}
        self.local: dict[int, Parameter] = {}
        self.served = set(owners)
        for p in plan.parameters:
            if p.index in owners:
                self.local |= {p.index: p} if owners[p.index].is_here else {}
            elif (like := self._like(p)) is not None:
                self.likes[p.index], self.local[p.index] = like, _part(p, like)
            elif not any(
                replicas.is_sharded(v.value)
                for v in (p.weight, *p.state.values())
            ):
                self.local[p.index] = p
        self.served |= self.local.keys()
        self.inner = dataclasses.replace(
            kernels,
            plan=dataclasses.replace(
                plan, parameters=list(self.local.values())
            ),
            make_paths=make_paths if self.local else lambda kernels: [],
            replicas=None,
        )
        self.moved: set[int] = set()
        self._store: TorchStore
        self._gradients: dict[int, Gradient] = {}

    def bind(
        self, pass_: Pass, weights: Sequence[Parameter], fallback: Bind
    ) -> list[Kernel]:
        served = [p for p in weights if p.index in self.served]
        make = _SharedNorms if isinstance(pass_, Measure) else _Local
        return [
            make(pass_, alike, self) for alike in grouped(served, self.groups)
        ]

    @contextlib.contextmanager
    def running(self, store: Store, gradients: Gradients) -> Iterator[None]:
        assert isinstance(store, TorchStore)
        shards: dict[int, Tensor] = {}

        def tensor_of(variable: Variable) -> Tensor:
            if not isinstance(variable, Shard):
                return store.tensor_of(variable)
            if id(variable) not in shards:
                whole = store.tensor_of(variable.whole).detach()
                shards[id(variable)] = _shard_of(whole, variable.like)
            return shards[id(variable)]

        self._store = TorchStore(tensor_of)
        self._gradients = {
            index: self._local_gradient(index, gradient)
            for index, gradient in gradients.items()
            if index in self.served and isinstance(gradient, Gradient)
        }
        try:
            with self.inner.running(self._store, self._gradients):
                yield
            self._send(store)
        finally:
            self._gradients, self.moved = {}, set()

    def run(
        self,
        kernel: Kernel,
        store: Store,
        gradients: Gradients,
        scalars: Scalars,
    ) -> State:
        """Calls a kernel of `inner` on this rank's tensors."""
        assert isinstance(store, TorchStore)
        self._store.gate, own = store.gate, {}
        for p in kernel.parameters if kernel.pass_.takes_gradient else ():
            own[p.index] = given = gradients[p.index]
            if given.values is not None:
                local = self._gradients[p.index]
                own[p.index] = local._replace(clip_factor=given.clip_factor)
        return kernel(self._store, own, scalars)

    def groups(self, parameter: Parameter) -> tuple[Any, ...]:
        """The process groups over which the work on a weight is spread."""
        if owner := self.placement.owners.get(parameter.index):
            return (owner.ranks.group,)
        if (like := self.likes.get(parameter.index)) is None:
            return ()
        cuts = enumerate(like.placements)
        return tuple(
            like.device_mesh.get_group(i) for i, cut in cuts if cut.is_shard()
        )

    def _local_gradient(self, index: int, gradient: Gradient) -> Gradient:
        if (like := self.likes.get(index)) is None:
            return gradient._replace(values=replicas.whole(gradient.values))
        values, touched = (
            None if x is None else _shard_of(x, like) for x in gradient[:2]
        )
        return gradient._replace(values=values, touched=touched)

    def _send(self, store: TorchStore) -> None:
        """Sends the weights that have moved to the ranks that lack them."""
        pending = []
        for index in sorted(self.moved):
            parameter = self.kernels.plan.parameters[index]
            weight = store.tensor_of(parameter.weight).detach()
            if owner := self.placement.owners.get(index):
                pending.append(owner.send(weight, waits=False))
            elif index in self.placement.cut:
                like = self.likes[index]
                weight.copy_(
                    _gathered(_shard_of(weight, like), like, weight.shape)
                )
        for work in pending:
            work.wait()

    def _like(self, parameter: Parameter) -> Tensor | None:
        """A tensor with a sharding under which ranks can update in parts.

        It is None if the weight's rule allows no such sharding.
        """
        if parameter.constraint is not None:
            return None
        if parameter.index in self.placement.cut:
            return next(v.value for v in parameter.state.values() if v.shape)
        weight = parameter.weight.value
        if not replicas.is_sharded(weight):
            return None
        if all(p.is_shard(0) or p.is_replicate() for p in weight.placements):
            return weight if parameter.goes_by_rows else None
        is_by_entry = (
            parameter.rule.scope == "entry" and not parameter.rule.lazy
        )
        return weight if is_by_entry and not parameter.is_dithered else None


class _Local(Kernel):
    """Runs the device's own kernels on this rank's part of some weights."""

    def __init__(
        self, pass_: Pass, weights: Sequence[Parameter], path: Shards
    ) -> None:
        super().__init__(pass_, weights)
        local = [path.local[p.index] for p in weights if p.index in path.local]
        # The shards of one bucket may be rounded with different noise.
        self.kernels = [
            k
            for alike in grouped(local, kind_of)
            for k in path.inner.bind(pass_, alike)
        ]
        self.path, self.is_replayable = path, False
        self.label = "; ".join(kernel.label for kernel in self.kernels)

    def __call__(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        for kernel in self.kernels:
            self.path.run(kernel, store, gradients, scalars)
        if isinstance(self.pass_, Update | Overwrite):
            self.path.moved.update(p.index for p in self.parameters)
        return {}


class _SharedNorms(_Local):
    """Each rank measures its own part, and only the sums of squares travel."""

    def __init__(
        self, pass_: Pass, weights: Sequence[Parameter], path: Shards
    ) -> None:
        super().__init__(pass_, weights, path)
        measured = [p for kernel in self.kernels for p in kernel.parameters]
        self.in_order = Gather(path.kernels.primitives, measured, weights)
        self.groups = path.groups(weights[0])

    def __call__(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        each = [
            self.path.run(k, store, gradients, scalars)[NORMS]
            for k in self.kernels
        ]
        dtype = getattr(torch, self.pass_.plan.dtype)
        none = torch.zeros(
            len(self.parameters), dtype=dtype, device=scalars.step.device
        )
        squares = (
            (self.in_order(torch.cat(each)) if each else none).double().square()
        )
        for group in self.groups:
            torch.distributed.all_reduce(squares, group=group)
        return {NORMS: squares.sqrt().to(dtype)}


def _part(parameter: Parameter, like: Tensor) -> Parameter:
    """The parameter for this rank's shard of a weight."""
    weight = Shard.of(parameter.weight, like)
    rows = _shard_of(
        torch.arange(math.prod(parameter.shape[:1]), device="cpu"), like
    )
    part = parameter.part(weight.shape, int(rows[0]) if len(rows) else 0)
    part.weight = weight
    part.state = {key: Shard.of(v, like) for key, v in parameter.state.items()}
    return part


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


def _gathered(rows: Tensor, like: Tensor, shape: torch.Size) -> Tensor:
    """The whole tensor, from each rank's `rows`."""
    strides = torch.empty(shape, device="meta").stride()
    return (
        type(like)
        .from_local(
            rows.contiguous(),
            like.device_mesh,
            like.placements,
            shape=shape,
            stride=strides,
        )
        .full_tensor()
    )
