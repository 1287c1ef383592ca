"""Kernels that serve all weights of a shape with one launch."""

from collections.abc import Sequence

import torch

from keras_optim._backends.torch import tracing
from keras_optim._backends.torch.store import TorchStore
from keras_optim._backends.torch.triton import source
from keras_optim._backends.torch.triton.addresses import Addresses
from keras_optim._backends.torch.triton.programs import Operands
from keras_optim._backends.torch.triton.programs import Program
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.store import Store
from keras_optim._state.parameter import Parameter
from keras_optim._step.kernels import Kernel
from keras_optim._step.measure import MEASURED
from keras_optim._step.measure import NORMS
from keras_optim._step.passes import Pass
from keras_optim._types import State
from keras_optim._types import Tensor

TRITON = "compiled by Triton"


class Table:
    """Some weights of one shape and kind, as a program finds them."""

    def __init__(
        self, parameters: Sequence[Parameter], addresses: Addresses
    ) -> None:
        self.parameters, self.addresses = parameters, addresses
        addresses.add(parameters)
        self.indices = [parameter.index for parameter in parameters]
        self._on_device = torch.tensor(
            self.indices, dtype=torch.int32, device=addresses.device
        )

    @property
    def is_reachable(self) -> bool:
        return self.addresses.unreachable.keys().isdisjoint(self.indices)

    def run(
        self,
        program: Program,
        store: Store,
        gradients: Gradients,
        scalars: Scalars,
        operands: Operands | None = None,
    ) -> list[State]:
        assert isinstance(store, TorchStore)
        tensors = self.addresses.tables | {
            source.INDICES: self._on_device,
            source.GATE: True if store.gate is None else store.gate,
        }
        if tracing.CLIP_FACTOR in program.traced.inputs:
            factors = [gradients[i].clip_factor for i in self.indices]
            tensors[tracing.CLIP_FACTOR] = torch.stack(factors).float()
        return program(tensors, scalars, operands)


class TableKernel(Kernel):
    """Runs a pass through tables, or as `eager` where those cannot reach."""

    label = TRITON

    def __init__(
        self, pass_: Pass, tables: Sequence[Table], eager: Sequence[Kernel]
    ) -> None:
        super().__init__(
            pass_, [p for table in tables for p in table.parameters]
        )
        self.tables, self.eager = tables, eager
        # A user's rule has been traced, so a replay skips none of their Python.
        self.reads_gradients, self.is_replayable = False, True

    def __call__(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        if all(table.is_reachable for table in self.tables):
            return self.launch(store, gradients, scalars)
        results: State = {}
        for kernel in self.eager:
            results |= kernel(store, gradients, scalars)
        return results

    def launch(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        raise NotImplementedError

    def norms(self, squares: Tensor) -> State:
        """The result of a `Measure`, from each weight's sum of squares."""
        return {NORMS: squares.sqrt().to(getattr(torch, self.pass_.plan.dtype))}


class ProgramKernel(TableKernel):
    """One program on one table. If it measures, the result is the norms."""

    def __init__(
        self, program: Program, table: Table, eager: Sequence[Kernel]
    ) -> None:
        super().__init__(program.pass_, [table], eager)
        self.program = program

    def launch(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        sums = self.tables[0].run(self.program, store, gradients, scalars)
        return self.norms(sums[0][MEASURED][:, 0]) if sums else {}
