"""Chooses the kernels for a CUDA device."""

import functools
from collections.abc import Callable
from collections.abc import Hashable
from collections.abc import Sequence
from typing import Any

import torch

from keras_optim._backends.torch import products
from keras_optim._backends.torch.gpu import lanes
from keras_optim._backends.torch.gpu import proofs
from keras_optim._backends.torch.gpu.addresses import Addresses
from keras_optim._backends.torch.gpu.orthogonal import TableOrthogonalKernel
from keras_optim._backends.torch.gpu.programs import Program
from keras_optim._backends.torch.gpu.tables import Table
from keras_optim._backends.torch.gpu.tables import TableKernel
from keras_optim._backends.torch.kernels import TorchKernels
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Kernel
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.store import Store
from keras_optim._contracts.view import MatrixView
from keras_optim._linalg import newton_schulz
from keras_optim._state.bucket import Bucket
from keras_optim._state.bucket import Rates
from keras_optim._state.bucket import by_view
from keras_optim._state.bucket import into_buckets
from keras_optim._state.parameter import Parameter
from keras_optim._step.kernels import OrthogonalKernel
from keras_optim._step.measure import MEASURED
from keras_optim._step.measure import Measure
from keras_optim._step.measure import Meter
from keras_optim._step.passes import Pass
from keras_optim._step.update import Update
from keras_optim._types import Tensor

SMALLEST_TABLE = 2**15
"""With fewer values of one shape, batched operations do as well."""

_TRITON = "Triton"
_MAX_TABLE_LENGTH = 2**16 - 1  # That of a grid's second axis.
_Squares = Callable[[Store, Gradients, Scalars], Tensor]


class GpuKernels(TorchKernels):
    """One Triton launch for each pass and shape, where the pass allows that.

    Attributes:
        eager_readers: The indices of the weights whose gradients some kernel
            reads as tensors, and not through the table of addresses.
    """

    def bind(self, pass_: Pass, bucket: Bucket) -> list[Kernel]:
        kernels = super().bind(pass_, bucket)
        is_shared = self.replicas is not None  # Collectives keep their order.
        return kernels if is_shared else [lanes.SideBySide(kernels)]

    def batched(
        self, pass_: Pass, parameters: Sequence[Parameter]
    ) -> list[Kernel]:
        kernels: list[Kernel] = []
        rest: list[Parameter] = []
        for alike in by_view(parameters):
            if program := self._table_program(pass_, alike):
                eager = super().batched(pass_, alike)
                table = Table(alike, self.addresses)
                kernels.append(TableKernel(program, table, eager))
            else:
                rest += alike
        if pass_.takes_gradient:
            self.eager_readers.update(p.index for p in rest)
        return kernels + super().batched(pass_, rest)

    def bind_orthogonal(
        self, update: Update, parameters: Sequence[Parameter]
    ) -> list[Kernel]:
        kernels: list[Kernel] = []
        for eager in super().bind_orthogonal(update, parameters):
            assert isinstance(eager, OrthogonalKernel)
            kernel = None
            is_own = self.registered.orthogonalize is None
            if is_own and all(
                map(self._suits_table, by_view(eager.parameters))
            ):
                kernel = self.attempt(
                    _TRITON,
                    functools.partial(
                        TableOrthogonalKernel, eager, update, self.addresses
                    ),
                )
            if kernel is None:
                self.eager_readers.update(p.index for p in eager.parameters)
            side = max(stack.shape[1] for stack in eager.stacks) + 7  # Padded.
            if newton_schulz.gains_from_symmetry(side, eager.dtype):
                # It has to prove itself before anything is written.
                self._symmetric_kernel(getattr(torch, eager.dtype))
            kernels.append(kernel or eager)
        return kernels

    def bind_meter(
        self,
        measure: type[Measure],
        parameters: Sequence[Parameter],
        updates: Sequence[Kernel] = (),
    ) -> Meter:
        eager = super().bind_meter(measure, parameters)
        jobs = self._measuring_jobs(measure, parameters, updates)
        if not jobs:
            self.eager_readers.update(p.index for p in parameters)
            return eager
        order = [p.index for members, _ in jobs for p in members]
        tabled = set(order)
        rest = [p for p in parameters if p.index not in tabled]
        self.eager_readers.update(p.index for p in rest)
        of_rest = super().bind_meter(measure, rest)
        places = {k: i for i, k in enumerate(order + [p.index for p in rest])}
        back = torch.tensor(
            [places[p.index] for p in parameters], device=self.addresses.device
        )

        def meter(
            store: Store,
            gradients: Gradients,
            scalars_of: Callable[[Rates], Scalars],
        ) -> Tensor:
            if not self.addresses.unreachable.isdisjoint(order):
                return eager(store, gradients, scalars_of)
            work: list[Callable[[], Tensor]] = [
                functools.partial(
                    job, store, gradients, scalars_of(Rates.of(members[0]))
                )
                for members, job in jobs
            ]
            if rest:
                work.append(
                    lambda: of_rest(store, gradients, scalars_of).double() ** 2
                )
            squares = torch.cat(lanes.side_by_side(work))
            return squares.sqrt().to(getattr(torch, self.plan.dtype))[back]

        return meter

    @functools.cached_property
    def addresses(self) -> Addresses:
        parameters = self.plan.parameters
        return Addresses(parameters, parameters[0].weight.value.device)

    @functools.cached_property
    def eager_readers(self) -> set[int]:
        return set()

    @functools.cached_property
    def products(self) -> newton_schulz.Products:
        registered = self.registered.symmetric_product
        return products.GpuProducts(registered, self._symmetric_kernel)

    def _measuring_jobs(
        self,
        measure: type[Measure],
        parameters: Sequence[Parameter],
        updates: Sequence[Kernel],
    ) -> list[tuple[Sequence[Parameter], _Squares]]:
        """Some of the weights, each with what gives their sums of squares."""
        jobs: list[tuple[Sequence[Parameter], _Squares]] = [
            (
                [p for part in kernel.parts for p in part.table.parameters],
                kernel.measure,
            )
            for update in updates
            for kernel in (
                update.kernels
                if isinstance(update, lanes.SideBySide)
                else [update]
            )
            if isinstance(kernel, TableOrthogonalKernel)
        ]
        taken = {p.index for members, _ in jobs for p in members}
        others = [p for p in parameters if p.index not in taken]
        for bucket in into_buckets(others):
            for alike in by_view(bucket.parameters):
                pass_ = measure(alike[0], self.plan)
                if program := self._table_program(pass_, alike):
                    table = Table(alike, self.addresses)
                    jobs.append(
                        (alike, functools.partial(_squares, table, program))
                    )
        return jobs

    def _suits_table(self, alike: Sequence[Parameter]) -> bool:
        parameter = alike[0]
        return (
            self.sizes.is_large
            and self.sizes.of_alike(parameter) >= SMALLEST_TABLE
            and len(alike) <= _MAX_TABLE_LENGTH
            and parameter.size > 1
            and parameter.compute_dtype == "float32"
            and parameter.constraint is None
            and parameter.weight.value.device == self.addresses.device
        )

    def _table_program(
        self, pass_: Pass, alike: Sequence[Parameter]
    ) -> Program | None:
        if not self._suits_table(alike):
            return None
        parameter, pass_ = alike[0], pass_.of(alike[0])
        key = (pass_.kind, parameter.view, Rates.of(parameter))
        if key not in self._made:
            whole = MatrixView(parameter.shape)
            measured = whole if isinstance(pass_, Measure) else None
            device = self.addresses.device
            self._made[key] = self.attempt(
                _TRITON,
                lambda: proofs.prove(
                    Program(pass_, pass_, device, None, measured)
                ),
            )
        return self._made[key]

    def _symmetric_kernel(self, dtype: torch.dtype) -> Any:
        def make() -> Any:
            from keras_optim._backends.torch.gpu import symmetric

            device = self.addresses.device
            is_cuda = device.type == "cuda"
            major = (
                torch.cuda.get_device_capability(device)[0] if is_cuda else 8
            )
            if major < 8:
                return None
            kernel = symmetric.SymmetricKernel(by_descriptor=major >= 9)
            return proofs.prove_symmetric(kernel, dtype, device)

        if dtype not in self._made:
            self._made[dtype] = self.attempt("The symmetric product", make)
        return self._made[dtype]

    @functools.cached_property
    def _made(self) -> dict[Hashable, Any]:
        return {}


def _squares(
    table: Table,
    program: Program,
    store: Store,
    gradients: Gradients,
    scalars: Scalars,
) -> Tensor:
    (sums,) = table.run(program, store, gradients, scalars)
    return sums[MEASURED][:, 0]
