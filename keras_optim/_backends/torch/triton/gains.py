"""Runs an `OrthogonalRule`'s `after` on the stacks, without widening them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from keras_optim._backends.torch import tracing
from keras_optim._backends.torch.batched import Stacked
from keras_optim._backends.torch.triton.operations import name_of
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.store import Store
from keras_optim._state.parameter import Parameter
from keras_optim._step.orthogonal.passes import Gains
from keras_optim._step.orthogonal.passes import block_key
from keras_optim._step.orthogonal.strips import strips_of
from keras_optim._step.passes import Pass
from keras_optim._step.paths import Unsuited
from keras_optim._types import State
from keras_optim._types import Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class _Gains(Gains):
    """Advances the state of `after`, and returns the gains with three axes."""

    def __call__(
        self, stored: State, gradient: Gradient, scalars: Scalars
    ) -> State:
        gains, state = self.gains(stored, self.blocks(stored), scalars)
        new = self.encoded(stored, state, gradient, scalars)
        for i, gain in enumerate(gains):
            gain = tracing.as_tensor(gain, torch.float32, scalars.step.device)
            new[_gain_key(i)] = gain[(None,) * (3 - gain.dim())]
        return new


class GainsKernel(Stacked):
    """The gains of all weights of one view."""

    def __init__(
        self,
        pass_: Pass,
        parameters: Sequence[Parameter],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        gains = _Gains(pass_.parameter, pass_.plan)
        if any(f.slot.initial == "weight" for f in gains.slots.values()):
            raise Unsuited("The gains would need the weight.")
        super().__init__(gains, parameters)
        blocks = pass_.parameter.view.blocks
        specs = tracing.specs_of(self.pass_) | {
            block_key(i): tracing.Spec(x, dtype) for i, x in enumerate(blocks)
        }
        self.traced = tracing.trace(self.pass_, self.pass_, specs, device)
        self.keys = [_gain_key(i) for i in range(len(blocks))]
        self.axes = [
            0 if name in specs else None for name in self.traced.inputs
        ]
        self.is_shared = 0 not in self.axes and not self.variables
        self.shapes = [
            self.traced.results()[k].meta["val"].shape for k in self.keys
        ]
        _norms_for_squares(self.traced.module)

    def of(
        self, store: Store, scalars: Scalars, stacks: Sequence[Tensor]
    ) -> list[Tensor]:
        """The gains of each piece, with the shapes and strides of `layout`.

        Args:
            store: Holds the state of `after`.
            scalars: Those of the weights' bucket.
            stacks: For each piece, its orthogonalised strips.
        """
        count = len(self.parameters)
        if self.is_shared:
            results = self.traced.module(*self.traced.arguments({}, scalars))
            return self._expanded([x.contiguous() for x in results])
        cuts = strips_of(self.parameters[0], count)
        given = {
            block_key(i): strips.join(x.flatten(0, 1))
            for i, (strips, x) in enumerate(zip(cuts, stacks))
        }
        new = self(store, {}, scalars, given)
        return self._expanded(
            [new[k].contiguous().unflatten(0, (count, -1)) for k in self.keys]
        )

    def layout(self) -> list[Tensor]:
        """Empty tensors that are laid out as the gains will be."""
        first = () if self.is_shared else (len(self.parameters),)
        return self._expanded(
            [torch.empty((*first, *x), device="meta") for x in self.shapes]
        )

    def _expanded(self, gains: Sequence[Tensor]) -> list[Tensor]:
        count, blocks = len(self.parameters), self.parameters[0].view.blocks
        return [x.expand(count, *block) for x, block in zip(gains, blocks)]

    def run(
        self, stored: State, fields: State, scalars: Scalars, given: State
    ) -> State:
        count = len(self.parameters)
        given = {k: x.unflatten(0, (count, -1)) for k, x in given.items()}
        arguments = self.traced.arguments(stored | given, scalars)
        # The last argument gives the mapped axis its size in any case.
        mapped = torch.vmap(
            lambda *x: self.traced.module(*x[:-1]), (*self.axes, 0)
        )
        results = mapped(*arguments, given[block_key(0)])
        return dict(zip(self.traced.outputs, results))


def _gain_key(place: int) -> str:
    return f"result.gain.{place}"


def _norms_for_squares(module: Any) -> None:
    """Makes each `sum(x * x)` a norm, which reads 16-bit values just once."""
    graph = module.graph
    for node in list(graph.nodes):
        if node.target is not torch.ops.aten.sum.dim_IntList:
            continue
        square, *how = node.args
        if name_of(square) == "mul" and square.args[0] is square.args[1]:
            x, dtype = square.args[0], node.meta["val"].dtype
            if (
                name_of(x) == "_to_copy"
                and x.args[0].meta["val"].is_floating_point()
            ):
                x = x.args[0]
            with graph.inserting_before(node):
                norm = graph.call_function(
                    torch.linalg.vector_norm, (x, 2, *how), {"dtype": dtype}
                )
                node.replace_all_uses_with(
                    graph.call_function(torch.square, (norm,))
                )
    graph.eliminate_dead_code()
    module.recompile()
