"""The default kernel of a large weight on a CPU: its pass, under Inductor."""

from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

import torch

from keras_optim._backends.torch import tracing
from keras_optim._backends.torch.store import TorchStore
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.store import Store
from keras_optim._state.parameter import Parameter
from keras_optim._step.kernels import PassKernel
from keras_optim._step.orthogonalize import After
from keras_optim._step.orthogonalize import block_key
from keras_optim._step.passes import Pass
from keras_optim._types import State
from keras_optim._types import Variable

# Working a value out twice costs less than a temporary of the weight's size.
_OPTIONS = {
    "realize_reads_threshold": 99,
    "realize_acc_reads_threshold": 99,
    "realize_opcount_threshold": 999,
}


class Program:
    """A pass for one shape that writes in place, compiled when it is created.

    Args:
        pass_: The pass.
        block_dtype: The type of the blocks that an `After` is given.
    """

    def __init__(self, pass_: Pass, block_dtype: torch.dtype) -> None:
        specs = tracing.specs_of(pass_)
        if isinstance(pass_, After):
            for i, block in enumerate(pass_.parameter.view.blocks):
                specs[block_key(i)] = tracing.Spec(block, block_dtype)

        def in_place(stored: State, gradient: Gradient, s: Scalars) -> State:
            # A result may be one of the inputs. Inductor drops the copies.
            new = {k: x.clone() for k, x in pass_(stored, gradient, s).items()}
            for key in pass_.keys:
                if key in new:
                    stored[key].copy_(new.pop(key))
            return {key: x.contiguous() for key, x in new.items()}

        self.traced = tracing.trace(in_place, pass_, specs, torch.device("cpu"))
        self.function = compiled(self.traced)


class Compiled(PassKernel):
    """Runs a `Program` on each of some weights, or else the pass itself."""

    label = "compiled by Inductor"

    def __init__(
        self, pass_: Pass, parameters: Sequence[Parameter], program: Program
    ) -> None:
        super().__init__(pass_, parameters)
        self.program = program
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
        if not all(x.is_cpu and x.is_contiguous() for x in stored):
            return None
        tensors = dict(zip(self.pass_.keys, map(torch.Tensor.detach, stored)))
        if spec := self.program.traced.inputs.get(tracing.GRADIENT):
            gradient = gradients[parameter.index]
            if (
                gradient.touched is not None
                or gradient.values.dtype is not spec.dtype
            ):
                return None
            tensors[tracing.GRADIENT] = gradient.values.contiguous()
        if spec := self.program.traced.inputs.get(tracing.CLIP_FACTOR):
            tensors[tracing.CLIP_FACTOR] = gradients[
                parameter.index
            ].clip_factor.to(spec.dtype)
        return tensors


def compiled(traced: tracing.Traced) -> Callable[..., Any]:
    """Compiles for exactly the traced shapes, types and strides."""
    from torch import _inductor

    # Inductor tests for NaN entry by entry, and compares whole vectors.
    graph, aten = traced.module.graph, torch.ops.aten
    for node in graph.find_nodes(op="call_function", target=aten.isnan.default):
        node.target, node.args = aten.ne.Tensor, node.args * 2
    traced.module.recompile()
    examples = [node.meta["val"] for node in traced.placeholders().values()]
    return _inductor.compile(traced.module, examples, options=_OPTIONS)
