"""On a CPU, the pass of a large weight is compiled by Inductor."""

import functools
from collections.abc import Callable
from collections.abc import Hashable
from collections.abc import Sequence
from typing import Any

import torch

from keras_optim._backends.torch import tracing
from keras_optim._backends.torch.sizes import Sizes
from keras_optim._backends.torch.store import TorchStore
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.rule import OrthogonalRule
from keras_optim._contracts.store import Store
from keras_optim._state.bucket import rates_of
from keras_optim._state.keys import REMAINDER
from keras_optim._state.parameter import Parameter
from keras_optim._step.kernels import Kernel
from keras_optim._step.kernels import PassKernel
from keras_optim._step.measure import Measure
from keras_optim._step.orthogonal.passes import After
from keras_optim._step.orthogonal.passes import block_key
from keras_optim._step.passes import Pass
from keras_optim._step.paths import Bind
from keras_optim._step.paths import Kernels
from keras_optim._step.paths import Path
from keras_optim._step.paths import Unsuited
from keras_optim._types import State

# These stop Inductor from storing intermediate values. Computing a value twice
# costs less than a temporary of the weight's size.
_OPTIONS = {
    "realize_reads_threshold": 99,
    "realize_acc_reads_threshold": 99,
    "realize_opcount_threshold": 999,
}


class Inductor(Path):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__(kernels)
        self.sizes = Sizes(kernels.plan.parameters)
        self._compiled: dict[Hashable, CompiledPass | None] = {}

    def bind(
        self, pass_: Pass, weights: Sequence[Parameter], fallback: Bind
    ) -> list[Kernel]:
        if isinstance(pass_, Measure) or pass_.parameter.constraint is not None:
            return []
        return [
            InductorKernel(pass_, p, function)
            for p in weights
            if self.sizes.suit_inductor(p)
            if (function := self._compile(pass_.of(p)))
        ]

    def _compile(self, pass_: Pass) -> "CompiledPass | None":
        parameter = pass_.parameter
        key = (pass_.kind, parameter.view, rates_of(parameter))
        if key not in self._compiled:
            dtype = parameter.compute_dtype
            if isinstance(parameter.rule, OrthogonalRule):
                dtype = self.kernels.dtype_for(parameter.rule, dtype)
            make = functools.partial(CompiledPass, pass_, getattr(torch, dtype))
            try:
                self._compiled[key] = self.kernels.attempt(
                    "torch's compiler", make
                )
            except Unsuited:
                self._compiled[key] = None
        return self._compiled[key]


class CompiledPass:
    """A pass for one shape that writes in place, compiled when it is created.

    Args:
        pass_: The pass.
        block_dtype: The type of the blocks that an `After` is given.
    """

    def __init__(self, pass_: Pass, block_dtype: torch.dtype) -> None:
        specs = tracing.specs_of(pass_)
        # Inductor vectorises no loop that holds an int16.
        if REMAINDER in specs:
            specs[REMAINDER] = specs[REMAINDER]._replace(dtype=torch.int32)
        if isinstance(pass_, After):
            for i, block in enumerate(pass_.parameter.view.blocks):
                specs[block_key(i)] = tracing.Spec(block, block_dtype)

        def in_place(stored: State, gradient: Gradient, s: Scalars) -> State:
            # A result may be one of the inputs, which the writes below would
            # change. Inductor drops the clones that are not needed.
            new = {k: x.clone() for k, x in pass_(stored, gradient, s).items()}
            for key in pass_.keys:
                if key in new:
                    stored[key].copy_(new.pop(key))
            return {key: x.contiguous() for key, x in new.items()}

        self.traced = tracing.trace(in_place, pass_, specs, torch.device("cpu"))
        self.function = compiled(self.traced)


class InductorKernel(PassKernel):
    """Runs a `CompiledPass`, or the pass itself on tensors of another form."""

    label = "compiled by Inductor"

    def __init__(
        self, pass_: Pass, weight: Parameter, compiled: CompiledPass
    ) -> None:
        super().__init__(pass_, [weight])
        self.compiled, self.specs = compiled, tracing.specs_of(self.pass_)

    def __call__(
        self,
        store: Store,
        gradients: Gradients,
        scalars: Scalars,
        given: State | None = None,
    ) -> State:
        assert isinstance(store, TorchStore)
        if (tensors := self._tensors(store, gradients)) is None:
            return super().__call__(store, gradients, scalars, given)
        tensors |= {key: x.contiguous() for key, x in (given or {}).items()}
        if (remainder := tensors.get(REMAINDER)) is not None:
            tensors[REMAINDER] = remainder.int()
        traced = self.compiled.traced
        arguments = [x.detach() for x in traced.arguments(tensors, scalars)]
        results = self.compiled.function(*arguments)
        if remainder is not None:
            remainder.copy_(tensors[REMAINDER])
        return dict(zip(traced.outputs, results))

    def _tensors(self, store: TorchStore, gradients: Gradients) -> State | None:
        """The weight's tensors, or None if they do not fit the pass."""
        if store.is_sharded or store.gate is not None:
            return None
        (weight,) = self.parameters
        tensors = weight.read(store, self.pass_.keys)
        gradient = self.gradient_of(store, gradients, weight)
        if gradient.values is not None:
            tensors[tracing.GRADIENT] = gradient.values.contiguous()
        fit = gradient.touched is None and all(
            x.is_cpu
            and x.is_contiguous()
            and (x.shape, x.dtype) == self.specs[key]
            for key, x in tensors.items()
        )
        return (
            tensors | {tracing.CLIP_FACTOR: gradient.clip_factor}
            if fit
            else None
        )


def compiled(traced: tracing.Traced) -> Callable[..., Any]:
    """Compiles for exactly the traced shapes, types and strides."""
    from torch import _inductor

    # Inductor's `isnan` goes entry by entry, whereas `x != x` is vectorised.
    graph, aten = traced.module.graph, torch.ops.aten
    for node in graph.find_nodes(op="call_function", target=aten.isnan.default):
        node.target, node.args = aten.ne.Tensor, node.args * 2
    # `CompiledPass` takes the int16 remainder as int32.
    for node in graph.nodes:
        if node.kwargs.get("dtype") is torch.int16:
            node.update_kwarg("dtype", torch.int32)
    traced.module.recompile()
    examples = [node.meta["val"] for node in traced.placeholders().values()]
    with tracing.LOCK:
        return _inductor.compile(traced.module, examples, options=_OPTIONS)
