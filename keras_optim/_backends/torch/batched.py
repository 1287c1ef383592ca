"""torch's last path: eager operations, on pieces of a bounded size.

Eager torch pays for every operation, however little it has to do, so small
weights share a call. A large one goes in slices, to keep the temporaries small.
"""

import math
from collections.abc import Iterable
from collections.abc import Sequence

import torch

from keras_optim._backends.torch import norms
from keras_optim._backends.torch import sizes
from keras_optim._backends.torch.store import TorchStore
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.store import Store
from keras_optim._state.bucket import by_view
from keras_optim._state.bucket import chunked
from keras_optim._state.parameter import Parameter
from keras_optim._step.kernels import Kernel
from keras_optim._step.kernels import PassKernel
from keras_optim._step.passes import Pass
from keras_optim._step.paths import Kernels
from keras_optim._step.paths import Plain
from keras_optim._types import State
from keras_optim._types import Tensor

EAGER = "eager operations"
_MIN_STACK = 3


class Batched(Plain):
    @property
    def engine(self) -> str:
        return f"torch on {self.kernels.device}"

    def bind_dense(
        self, pass_: Pass, weights: Sequence[Parameter]
    ) -> list[Kernel]:
        size = _chunk_size(self.kernels)
        joined = [
            p
            for p in weights
            if _is_small(self.kernels, p) and Joined.serves(pass_.of(p))
        ]
        kernels: list[Kernel] = [
            Joined(pass_, x) for x in chunked(joined, size)
        ]
        taken = {p.index for p in joined}
        for part in parts(
            self.kernels, (p for p in weights if p.index not in taken)
        ):
            if len(part) > 1:
                kernels.append(Stacked(pass_, part))
            elif part[0].size > size and Sliced.serves(pass_.of(part[0])):
                kernels.append(Sliced(pass_, part, size))
            else:
                kernels.append(Single(pass_, part))
        return kernels

    def bind_sparse(
        self, pass_: Pass, weights: Sequence[Parameter]
    ) -> list[Kernel]:
        kernels = super().bind_sparse(pass_, weights)
        for kernel in kernels:
            kernel.label = EAGER
        return kernels

    def norms(self, store: Store, tensors: Sequence[Tensor]) -> Tensor:
        dtype, device = self.kernels.plan.dtype, self.kernels.device
        if store.is_sharded:
            return torch.cat(
                [
                    norms.of_each([store.whole(x)], dtype, device)
                    for x in tensors
                ]
            )
        return norms.of_each(tensors, dtype, device)


def parts(
    kernels: Kernels, weights: Iterable[Parameter]
) -> list[list[Parameter]]:
    """Groups the small weights of each view. The others stand alone."""
    found = []
    for alike in by_view(weights):
        stacks = _is_small(kernels, alike[0]) and alike[0].constraint is None
        for chunk in chunked(alike, _chunk_size(kernels) if stacks else 0):
            is_enough = stacks and len(chunk) >= _MIN_STACK
            found += [chunk] if is_enough else [[p] for p in chunk]
    return found


def _chunk_size(kernels: Kernels) -> int:
    return min(kernels.chunk_size, sizes.EAGER_CHUNK)


def _is_small(kernels: Kernels, parameter: Parameter) -> bool:
    if kernels.device == "cpu":
        return parameter.size < sizes.LARGE_WEIGHT
    return parameter.size < _chunk_size(kernels) // 2


class Single(PassKernel):
    label = EAGER


class Stacked(PassKernel):
    """Maps a pass over a stack of weights of one shape."""

    label = EAGER

    def __init__(self, pass_: Pass, parameters: Sequence[Parameter]) -> None:
        super().__init__(pass_, parameters)
        self.variables = {
            key: [parameter.variable(key) for parameter in parameters]
            for key in self.pass_.keys
        }
        self.can_batch = True

    def __call__(
        self,
        store: Store,
        gradients: Gradients,
        scalars: Scalars,
        given: State | None = None,
    ) -> State:
        assert isinstance(store, TorchStore)
        own = [self.gradient_of(store, gradients, p) for p in self.parameters]
        if not self.can_batch or any(g.touched is not None for g in own):
            return self.one_by_one(store, gradients, scalars, given or {})
        stored = {
            key: self.join(store.read_all(variables))
            for key, variables in self.variables.items()
        }
        fields = {
            name: self.join(column)
            for name, column in zip(Gradient._fields, zip(*own))
            if column[0] is not None
        }
        try:
            new = self.run(stored, fields, scalars, given or {})
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # A user's rule may do what `vmap` cannot.
            self.can_batch = False
            return self(store, gradients, scalars, given)
        for key, variables in self.variables.items():
            if key in new:
                values = store.gated(new.pop(key), stored[key])
                store.write_ungated(variables, self.split(values))
        return {key: x.flatten(0, 1) for key, x in new.items()}

    def one_by_one(
        self, store: Store, gradients: Gradients, scalars: Scalars, given: State
    ) -> State:
        shares = {k: x.chunk(len(self.parameters)) for k, x in given.items()}
        results = [
            Single(self.pass_, [parameter])(
                store, gradients, scalars, {k: x[i] for k, x in shares.items()}
            )
            for i, parameter in enumerate(self.parameters)
        ]
        return {k: torch.cat([r[k] for r in results]) for k in results[0]}

    def run(
        self, stored: State, fields: State, scalars: Scalars, given: State
    ) -> State:
        count = len(self.parameters)
        given = {k: x.unflatten(0, (count, -1)) for k, x in given.items()}
        mapped = torch.vmap(lambda s, g: self.pass_(s, Gradient(**g), scalars))
        return mapped(stored | given, fields)

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack(tensors)

    def split(self, joined: Tensor) -> Sequence[Tensor]:
        return joined.unbind()


class Joined(Stacked):
    """Runs a pass on weights of any shapes, laid end to end."""

    @staticmethod
    def serves(pass_: Pass) -> bool:
        """Whether the pass treats all entries of all weights alike."""
        parameter = pass_.parameter
        return (
            pass_.scope == "entry"
            and pass_.plan.clip != "clipnorm"
            and not parameter.is_dithered
            and bool(parameter.shape)
            and all(parameter.variable(key).shape for key in pass_.keys)
        )

    def run(
        self, stored: State, fields: State, scalars: Scalars, given: State
    ) -> State:
        return self.pass_(stored, Gradient(**fields), scalars)

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch._utils._flatten_dense_tensors(tensors)

    def split(self, joined: Tensor) -> Sequence[Tensor]:
        pieces = joined.split([p.size for p in self.parameters])
        return [x.view(p.shape) for x, p in zip(pieces, self.parameters)]


class Sliced(Single):
    """Runs a pass on one weight, about `size` values at a time."""

    def __init__(
        self, pass_: Pass, parameters: Sequence[Parameter], size: int
    ) -> None:
        super().__init__(pass_, parameters)
        (weight,) = parameters
        rows, *row = weight.shape
        step = max(size // math.prod(row), 1)
        self.slices = [
            (
                slice(start, start + step),
                pass_.of(weight.part((min(step, rows - start), *row), start)),
            )
            for start in range(0, rows, step)
        ]

    @staticmethod
    def serves(pass_: Pass) -> bool:
        return pass_.scope in ("entry", "row") and pass_.parameter.goes_by_rows

    def __call__(
        self,
        store: Store,
        gradients: Gradients,
        scalars: Scalars,
        given: State | None = None,
    ) -> State:
        assert isinstance(store, TorchStore)
        if store.is_sharded:
            return super().__call__(store, gradients, scalars, given)
        (weight,) = self.parameters
        whole = weight.read(store, self.pass_.keys)
        gradient = self.gradient_of(store, gradients, weight)
        for rows, pass_ in self.slices:
            stored = {k: x[rows] if x.dim() else x for k, x in whole.items()}
            values, touched = (
                None if x is None else x[rows] for x in gradient[:2]
            )
            part = gradient._replace(values=values, touched=touched)
            new = store.unshared(pass_(stored, part, scalars), stored)
            for key in [key for key in new if stored[key].dim()]:
                stored[key].copy_(store.gated(new.pop(key), stored[key]))
        # Scalar state is written last, because every slice has to see its old
        # value.
        weight.write(store, new)
        return {}
