"""The default kernel of a large weight on a CPU: its pass, compiled."""

from collections.abc import Callable
from collections.abc import Sequence
from typing import Any
from typing import Protocol

import torch

from keras_optim._backends.torch import tracing
from keras_optim._backends.torch.store import TorchStore
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.store import Store
from keras_optim._state.parameter import Parameter
from keras_optim._step.kernels import PassKernel
from keras_optim._step.passes import Pass
from keras_optim._types import State
from keras_optim._types import Variable


class Program(Protocol):
    """A pass for one shape. `function` takes the inputs of `traced`.

    It writes the stored tensors in place, and returns the other outputs.
    """

    label: str
    traced: tracing.Traced
    function: Callable[..., Any]


class Compiled(PassKernel):
    """Runs a `Program` on each of some weights, or else the pass itself."""

    def __init__(
        self, pass_: Pass, parameters: Sequence[Parameter], program: Program
    ) -> None:
        super().__init__(pass_, parameters)
        self.program, self.label = program, program.label
        specs = tracing.specs_of(self.pass_)
        self.specs = [specs[key] for key in self.pass_.keys]
        self.variables = [
            [p.variable(key) for key in self.pass_.keys] for p in parameters
        ]

    def __call__(
        self,
        store: Store,
        gradients: Gradients,
        scalars: Scalars,
        given: State | None = None,
    ) -> State:
        """Only a kernel of one weight may be `given` tensors."""
        assert isinstance(store, TorchStore)
        traced, results = self.program.traced, {}
        named = tracing.named_scalars(scalars)
        shared = {
            name: tracing.as_tensor(
                named[name], spec.dtype, scalars.number.device
            )
            for name, spec in traced.inputs.items()
            if name in named
        }
        shared |= {key: x.contiguous() for key, x in (given or {}).items()}
        for parameter, variables in zip(self.parameters, self.variables):
            own = self._tensors(store, gradients, parameter, variables)
            if own is None:
                plain = PassKernel(self.pass_, [parameter])
                results = plain(store, gradients, scalars, given)
            else:
                arguments = map((shared | own).get, traced.inputs)
                results = dict(
                    zip(traced.outputs, self.program.function(*arguments))
                )
        return results

    def _tensors(
        self,
        store: TorchStore,
        gradients: Gradients,
        parameter: Parameter,
        variables: Sequence[Variable],
    ) -> State | None:
        """A weight's own, if they are as the program was compiled for."""
        if store.is_sharded or store.gate is not None:
            return None
        stored = store.read_all(variables)
        if not all(
            x.is_cpu and x.is_contiguous() and (x.shape, x.dtype) == spec
            for x, spec in zip(stored, self.specs)
        ):
            return None
        tensors = dict(zip(self.pass_.keys, map(torch.Tensor.detach, stored)))
        if spec := self.program.traced.inputs.get(tracing.GRADIENT):
            gradient = gradients[parameter.index]
            if (
                gradient.touched is not None
                or not gradient.values.is_cpu
                or (gradient.values.shape, gradient.values.dtype) != spec
            ):
                return None
            tensors[tracing.GRADIENT] = gradient.values.contiguous()
        if spec := self.program.traced.inputs.get(tracing.CLIP_FACTOR):
            tensors[tracing.CLIP_FACTOR] = gradients[
                parameter.index
            ].clip_factor.to(spec.dtype)
        return tensors
