"""Chooses torch's kernels from sizes and options alone.

So the choice is the same after a resume, and so is every rounding.
"""

import contextlib
import functools
import math
from collections.abc import Hashable
from collections.abc import Iterable
from collections.abc import Sequence

import torch

from keras_optim._backends.loops.sizes import Sizes
from keras_optim._backends.torch import fused
from keras_optim._backends.torch import in_place
from keras_optim._backends.torch import inductor
from keras_optim._backends.torch import loops
from keras_optim._backends.torch import products
from keras_optim._backends.torch.batches import Joined
from keras_optim._backends.torch.batches import Single
from keras_optim._backends.torch.batches import Stacked
from keras_optim._backends.torch.compiled import Compiled
from keras_optim._backends.torch.compiled import CompiledRows
from keras_optim._backends.torch.compiled import Program
from keras_optim._backends.torch.replicas import Ranks
from keras_optim._contracts.kernel import Kernel
from keras_optim._contracts.rule import OrthogonalRule
from keras_optim._contracts.store import Store
from keras_optim._linalg import newton_schulz
from keras_optim._state.bucket import Bucket
from keras_optim._state.bucket import Rates
from keras_optim._state.bucket import by_view
from keras_optim._state.bucket import chunked
from keras_optim._state.parameter import Parameter
from keras_optim._step.average import Average
from keras_optim._step.kernels import Kernels
from keras_optim._step.kernels import OrthogonalKernel
from keras_optim._step.kernels import PassKernel
from keras_optim._step.kernels import Unsuited
from keras_optim._step.orthogonalize import After
from keras_optim._step.orthogonalize import Before
from keras_optim._step.passes import Pass
from keras_optim._step.update import Update
from keras_optim._tensors import HALF_TYPES
from keras_optim._types import Coefficients
from keras_optim._types import Tensor

LARGE_WEIGHT = 2**16
"""On a CPU, a call costs less than a copy of this many values."""

_MIN_STACK, _PADDED_STACK = 3, 2**15
# The allocator gives larger temporaries back, and faults them in on each step.
_FLOAT32_STACK = 2**19


class TorchKernels(Kernels):
    """Compiles the passes of large weights, and batches those of small ones."""

    def bind(self, pass_: Pass, bucket: Bucket) -> list[Kernel]:
        parameters = bucket.parameters
        if isinstance(pass_, Update):
            if isinstance(pass_.parameter.rule, OrthogonalRule):
                return self.bind_orthogonal(pass_, parameters)
        if self.device == "cpu" and fused.AddInPlace.serves(pass_):
            return [fused.AddInPlace(parameters)]
        if self.device == "cpu" and fused.FusedAdam.serves(pass_):
            return self._fused_adam(pass_, bucket)
        return self.batched(pass_, parameters)

    def batched(
        self, pass_: Pass, parameters: Sequence[Parameter]
    ) -> list[Kernel]:
        joined: list[Parameter] = []
        others: list[Parameter] = []
        compiled: list[Kernel] = []
        for alike in by_view(parameters):
            own = pass_.of(alike[0])
            if self._pays_to_compile(alike[0]) and (
                program := self._program(own)
            ):
                compiled.append(Compiled(pass_, alike, program))
            else:
                joins = self._is_small(alike[0]) and Joined.serves(own)
                (joined if joins else others).extend(alike)
        return [
            *compiled,
            *(Joined(pass_, x) for x in chunked(joined, self.chunk_size)),
            *(self.kernel(pass_, part) for part in self.parts(others)),
        ]

    def bind_rows(self, pass_: Pass) -> Kernel:
        table = pass_.parameter
        if self._pays_to_compile(table):
            if program := self._program(pass_, is_sparse=True):
                return CompiledRows(pass_, [table], program)
        return Single(pass_, [table])

    def bind_orthogonal(
        self, update: Update, parameters: Sequence[Parameter]
    ) -> list[Kernel]:
        kernels: list[Kernel] = []
        is_own = self.registered == type(self.registered)()
        for chunk in self.orthogonal_chunks(parameters):
            if is_own and self._moves_in_place(update, chunk):
                kernels += [
                    in_place.InPlaceMuon(self, update, part)
                    for part in self._small_stacks(chunk)
                ]
                continue
            kernels.append(kernel := OrthogonalKernel(self, update, chunk))
            if not is_own:
                self._try_primitives(kernel)
        return kernels

    def kernel(self, pass_: Pass, part: Sequence[Parameter]) -> PassKernel:
        if len(part) > 1:
            return Stacked(pass_, part)
        if self._pays_to_compile(part[0]):
            if program := self._program(pass_.of(part[0])):
                return Compiled(pass_, part, program)
        return Single(pass_, part)

    def parts(self, parameters: Iterable[Parameter]) -> list[list[Parameter]]:
        parts = []
        for alike in by_view(parameters):
            stacks = self._is_small(alike[0]) and alike[0].constraint is None
            for chunk in chunked(alike, self.chunk_size if stacks else 0):
                is_enough = stacks and len(chunk) >= _MIN_STACK
                parts += [chunk] if is_enough else [[p] for p in chunk]
        return parts

    def norms(self, store: Store, tensors: Sequence[Tensor]) -> Tensor:
        if self.device not in ("cpu", "gpu"):  # It may have no float64.
            return super().norms(store, tensors)
        dtype = getattr(torch, self.plan.dtype)
        norms = (
            fused.norms_on_cpu if tensors[0].is_cpu else fused.norms_in_float64
        )
        if store.is_sharded:
            return torch.cat([norms([store.whole(x)], dtype) for x in tensors])
        return norms(tensors, dtype)

    def total_norm(self, each: Tensor) -> Tensor:
        if self.device == "cpu":
            if math.isfinite(total := math.hypot(*each.tolist())):
                return each.new_tensor(total)
        return super().total_norm(each)

    def normalize(self, stack: Tensor) -> Tensor:
        return products.normalize(stack)

    def orthogonalize(
        self, stack: Tensor, coefficients: Coefficients, dtype: str
    ) -> Tensor:
        def here(own: Tensor) -> Tensor:
            return self.orthogonalize_here(own, coefficients, dtype)

        if not isinstance(self.replicas, Ranks):
            return here(stack)
        is_own = self.registered.orthogonalize is None
        sent = getattr(torch, dtype) if is_own else stack.dtype
        return self.replicas.share(here, stack, sent)

    def iterate(
        self, stack: Tensor, coefficients: Coefficients, dtype: str
    ) -> Tensor:
        return newton_schulz.fast(self.products, stack, coefficients, dtype)

    def describe(self, labels: Sequence[str]) -> str:
        ways = dict.fromkeys(x for label in labels for x in label.split("; "))
        return f"torch on {self.device} ({'; '.join(ways)})"

    @functools.cached_property
    def products(self) -> newton_schulz.Products:
        return products.TorchProducts(self.registered.symmetric_product)

    @functools.cached_property
    def sizes(self) -> Sizes:
        return Sizes(self.plan.parameters)

    def _fused_adam(self, update: Pass, bucket: Bucket) -> list[Kernel]:
        parameters, alone = (
            bucket.parameters,
            Update(update.parameter, update.plan),
        )
        eager = [Single(alone, [p]) for p in parameters]
        adam = fused.FusedAdam(
            alone, chunked(parameters, self.chunk_size), eager
        )
        if isinstance(update, Update) and update.averages:
            average = Average(update.parameter, update.plan)
            return [adam, *self.batched(average, parameters)]
        return [adam]

    def _moves_in_place(
        self, update: Update, chunk: Sequence[Parameter]
    ) -> bool:
        return self.device == "cpu" and all(
            self._is_small(p) and in_place.serves(update.of(p)) for p in chunk
        )

    def _small_stacks(
        self, chunk: Sequence[Parameter]
    ) -> list[Sequence[Parameter]]:
        """Cuts into stacks that stay small, their padding included."""
        rule, compute_dtype = chunk[0].rule, chunk[0].compute_dtype
        assert isinstance(rule, OrthogonalRule)
        if self.replicas:
            return [chunk]
        if len({p.view.blocks[0][1:] for p in chunk}) == 1:
            # 16-bit temporaries take half the memory as it is.
            is_half = self.dtype_for(rule, compute_dtype) in HALF_TYPES
            return [chunk] if is_half else [*chunked(chunk, _FLOAT32_STACK)]
        padded = math.prod(in_place.stack_shape(chunk))
        length = -(-len(chunk) * _PADDED_STACK // padded)
        return [chunk[i : i + length] for i in range(0, len(chunk), length)]

    def _try_primitives(self, kernel: OrthogonalKernel) -> None:
        """A user's function must fail now, before anything is written."""
        weight = kernel.parameters[0]
        for stack in kernel.stacks:
            zeros = torch.zeros(
                (1, *stack.shape[1:]),
                dtype=getattr(torch, weight.compute_dtype),
                device=weight.weight.value.device,
            )
            self.orthogonalize_here(zeros, kernel.coefficients, kernel.dtype)

    def _is_small(self, parameter: Parameter) -> bool:
        limit = LARGE_WEIGHT if self.device == "cpu" else self.chunk_size // 2
        return parameter.size < limit

    def _pays_to_compile(self, parameter: Parameter) -> bool:
        is_orthogonal = isinstance(parameter.rule, OrthogonalRule)
        return (
            self.device == "cpu"
            and self.sizes.pay_to_compile(parameter)
            # Muon's stacks would be cut into single weights.
            and not (is_orthogonal and self._is_small(parameter))
        )

    def _program(self, pass_: Pass, is_sparse: bool = False) -> Program | None:
        parameter = pass_.parameter
        key = (pass_.kind, parameter.view, Rates.of(parameter), is_sparse)
        if key not in self._programs:
            make = loops.RowProgram if is_sparse else self._compile
            self._programs[key] = self.attempt(
                "torch's compiler", functools.partial(make, pass_)
            )
        return self._programs[key]

    def _compile(self, pass_: Pass) -> Program:
        rule, dtype = pass_.parameter.rule, pass_.parameter.compute_dtype
        if isinstance(rule, OrthogonalRule):
            dtype = self.dtype_for(rule, dtype)
        if not isinstance(pass_, Before | After):
            with contextlib.suppress(Unsuited):
                return loops.Program(pass_)
        return inductor.Program(pass_, getattr(torch, dtype))

    @functools.cached_property
    def _programs(self) -> dict[Hashable, Program | None]:
        return {}
