"""Eager kernels that serve many small weights with one call of a pass.

Eager torch pays for every operation, however little it has to do.
"""

from collections.abc import Sequence

import torch

from keras_optim._backends.torch.store import TorchStore
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.store import Store
from keras_optim._state.parameter import Parameter
from keras_optim._step.kernels import PassKernel
from keras_optim._step.passes import Pass
from keras_optim._types import State
from keras_optim._types import Tensor

EAGER = "eager operations"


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
        """Nothing may depend on an entry's place, or on whose it is."""
        parameter = pass_.parameter
        return (
            pass_.scope == "entry"
            and pass_.plan.clip != "clipnorm"
            and not any(f.is_dithered for f in parameter.formats.values())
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
