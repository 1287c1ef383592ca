"""The default kernel of a large weight on a CPU: its pass, compiled."""

import functools
import operator
from collections.abc import Sequence
from typing import Protocol

import torch

from keras_optim._backends.torch import loops
from keras_optim._backends.torch import tracing
from keras_optim._backends.torch.store import TorchStore
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.store import Store
from keras_optim._state.parameter import Parameter
from keras_optim._step.kernels import PassKernel
from keras_optim._step.passes import Pass
from keras_optim._types import State
from keras_optim._types import Tensor

_FORM = operator.attrgetter("is_cpu", "shape", "dtype")


class Program(Protocol):
    """A pass for one shape, which writes the stored tensors in place."""

    label: str
    traced: tracing.Traced

    def run(self, inputs: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
        """Takes each input of `traced` for each of some weights.

        Returns the last weight's outputs that are not stored.
        """


class Compiled(PassKernel):
    """Runs a `Program` on each of some weights, or else the pass itself."""

    def __init__(
        self, pass_: Pass, parameters: Sequence[Parameter], program: Program
    ) -> None:
        super().__init__(pass_, parameters)
        self.program, self.label = program, program.label
        self.specs = tracing.specs_of(self.pass_)
        self.variables = {
            key: [p.variable(key) for p in parameters]
            for key in self.pass_.keys
        }

    def __call__(
        self,
        store: Store,
        gradients: Gradients,
        scalars: Scalars,
        given: State | None = None,
    ) -> State:
        """Only a kernel of one weight may be `given` tensors."""
        assert isinstance(store, TorchStore)
        traced, own = self.program.traced, self._tensors(store, gradients)
        if own is None and len(self.parameters) > 1:
            for kernel in self._one_by_one:
                kernel(store, gradients, scalars)
            return {}
        if own is None:
            return super().__call__(store, gradients, scalars, given)
        named = tracing.named_scalars(scalars)
        shared = {
            name: tracing.as_tensor(
                named[name], spec.dtype, scalars.step.device
            )
            for name, spec in traced.inputs.items()
            if name in named
        }
        shared |= {key: x.contiguous() for key, x in (given or {}).items()}
        own |= {key: [x] * len(self.parameters) for key, x in shared.items()}
        results = self.program.run([own[name] for name in traced.inputs])
        return dict(zip(traced.outputs, results))

    def stored(self, store: TorchStore) -> dict[str, list[Tensor]] | None:
        """The weights' own, if all are as the program was compiled for."""
        if store.is_sharded or store.gate is not None:
            return None
        tensors = {k: store.read_all(v) for k, v in self.variables.items()}
        fit = all(
            _all_are(self.specs[key], stored)
            and all(map(torch.Tensor.is_contiguous, stored))
            for key, stored in tensors.items()
        )
        return tensors if fit else None

    @functools.cached_property
    def _one_by_one(self) -> list["Compiled"]:
        return [
            Compiled(self.pass_, [p], self.program) for p in self.parameters
        ]

    def _tensors(
        self, store: TorchStore, gradients: Gradients
    ) -> dict[str, list[Tensor]] | None:
        """`stored` and the gradients, if those fit the program too."""
        if (tensors := self.stored(store)) is None:
            return None
        inputs = self.program.traced.inputs
        if spec := inputs.get(tracing.GRADIENT):
            own = [gradients[p.index] for p in self.parameters]
            values = [gradient.values for gradient in own]
            is_dense = all(gradient.touched is None for gradient in own)
            if not (is_dense and _all_are(spec, values)):
                return None
            if len(values) == 1:
                values = [values[0].contiguous()]
            elif not all(map(torch.Tensor.is_contiguous, values)):
                return None  # Copies of all at once would grow with the model.
            tensors[tracing.GRADIENT] = values
        if spec := inputs.get(tracing.CLIP_FACTOR):
            tensors[tracing.CLIP_FACTOR] = [
                gradients[p.index].clip_factor.to(spec.dtype)
                for p in self.parameters
            ]
        return tensors


class CompiledRows(Compiled):
    """Runs a `RowProgram` on one table, or else the pass itself."""

    program: loops.RowProgram

    def __call__(
        self,
        store: Store,
        gradients: Gradients,
        scalars: Scalars,
        given: State | None = None,
    ) -> State:
        assert isinstance(store, TorchStore)
        gradient, own = gradients[self.parameters[0].index], self.stored(store)
        rows: Tensor = gradient.rows
        if own is None or not (rows.is_cpu and gradient.values.is_cpu):
            return PassKernel.__call__(self, store, gradients, scalars)
        stored = {key: x for key, (x,) in own.items()}
        self.program.run_rows(stored, gradient, scalars)
        return {}


def _all_are(spec: tracing.Spec, tensors: Sequence[Tensor]) -> bool:
    return set(map(_FORM, tensors)) == {(True, *spec)}
