"""Kernels that serve all weights of a shape with one launch."""

from collections.abc import Sequence

import torch

from keras_optim._backends.torch import tracing
from keras_optim._backends.torch.gpu import source
from keras_optim._backends.torch.gpu.addresses import Addresses
from keras_optim._backends.torch.gpu.programs import Operands
from keras_optim._backends.torch.gpu.programs import Program
from keras_optim._backends.torch.store import TorchStore
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Kernel
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.store import Store
from keras_optim._state.parameter import Parameter
from keras_optim._types import State

TRITON = "compiled by Triton"


class Table:
    """Some weights of one shape and kind, as a program finds them."""

    def __init__(
        self, parameters: Sequence[Parameter], addresses: Addresses
    ) -> None:
        self.parameters, self.addresses = parameters, addresses
        self.indices = [parameter.index for parameter in parameters]
        self._on_device = torch.tensor(
            self.indices, dtype=torch.int32, device=addresses.device
        )

    @property
    def is_reachable(self) -> bool:
        return self.addresses.unreachable.isdisjoint(self.indices)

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


class TableKernel:
    """Runs a pass as a program, or as `eager` where that cannot reach."""

    label = TRITON

    def __init__(
        self, program: Program, table: Table, eager: Sequence[Kernel]
    ) -> None:
        self.program, self.table, self.eager = program, table, eager

    def __call__(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        if self.table.is_reachable:
            self.table.run(self.program, store, gradients, scalars)
        else:
            for kernel in self.eager:
                kernel(store, gradients, scalars)
        return {}
