"""The path that gives a pass one Triton launch for each shape."""

import contextlib
import warnings
from collections.abc import Callable
from collections.abc import Hashable
from collections.abc import Iterator
from collections.abc import Sequence
from typing import TypeVar

from keras_optim._backends.torch import on_device
from keras_optim._backends.torch.sizes import Sizes
from keras_optim._backends.torch.store import TorchStore
from keras_optim._backends.torch.triton import proofs
from keras_optim._backends.torch.triton.addresses import Addresses
from keras_optim._backends.torch.triton.orthogonal import TableOrthogonalKernel
from keras_optim._backends.torch.triton.programs import Program
from keras_optim._backends.torch.triton.tables import ProgramKernel
from keras_optim._backends.torch.triton.tables import Table
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.store import Store
from keras_optim._contracts.view import MatrixView
from keras_optim._state.bucket import grouped
from keras_optim._state.bucket import kind_of
from keras_optim._state.bucket import rates_of
from keras_optim._state.parameter import Parameter
from keras_optim._step.kernels import Kernel
from keras_optim._step.measure import Measure
from keras_optim._step.orthogonal.path import OrthogonalKernel
from keras_optim._step.orthogonal.path import is_orthogonal
from keras_optim._step.passes import Pass
from keras_optim._step.paths import Bind
from keras_optim._step.paths import Kernels
from keras_optim._step.paths import Path
from keras_optim._step.paths import Unsuited
from keras_optim._step.update import Update

_MAX_TABLE_LENGTH = 2**16 - 1  # That of a grid's second axis.
# These rules sum over columns, or decompose matrices. The manual lists them.
_WITHOUT_KERNEL = ("adafactor", "soap", "soap_muon")
_Made = TypeVar("_Made")


class Triton(Path):
    """Serves large weights. If one has to do without, the user is told why."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__(kernels)
        parameters = kernels.plan.parameters
        self.sizes = Sizes(parameters)
        self.addresses = Addresses(
            parameters, parameters[0].weight.value.device
        )
        self._programs: dict[Hashable, Program | None] = {}
        self._announced: set[str] = set()

    def bind(
        self, pass_: Pass, weights: Sequence[Parameter], fallback: Bind
    ) -> list[Kernel]:
        large = list(filter(self.sizes.suit_triton, weights))
        if (
            isinstance(pass_, Update)
            and pass_.parameter.rule.family in _WITHOUT_KERNEL
        ):
            return []
        if is_orthogonal(pass_):
            return [
                self._orthogonal(k, fallback) or k
                for k in fallback(pass_, large)
            ]
        kernels: list[Kernel] = []
        for alike in grouped(large, lambda p: (kind_of(p), p.view)):
            if program := self._program(pass_.of(alike[0])):
                for start in range(0, len(alike), _MAX_TABLE_LENGTH):
                    own = alike[start : start + _MAX_TABLE_LENGTH]
                    table = Table(own, self.addresses)
                    kernels.append(
                        ProgramKernel(program, table, fallback(pass_, own))
                    )
        return kernels

    @contextlib.contextmanager
    def running(self, store: Store, gradients: Gradients) -> Iterator[None]:
        assert isinstance(store, TorchStore)
        addresses = self.addresses
        copies = (
            addresses.find(store, gradients) if addresses.parameters else []
        )
        self.reaches_all = not addresses.unreachable
        for index, reason in addresses.unreachable.items():
            self._announce(
                addresses.parameters[index], f"In this call, {reason}."
            )
        yield
        del copies

    def _orthogonal(self, eager: Kernel, fallback: Bind) -> Kernel | None:
        def make() -> Kernel:
            assert isinstance(eager, OrthogonalKernel)
            if self.kernels.registered.orthogonalize is not None:
                raise Unsuited("A registered function orthogonalises it.")
            if len(eager.parameters) > _MAX_TABLE_LENGTH:
                raise Unsuited("Too many weights have its shape.")
            return TableOrthogonalKernel(eager, self.addresses, fallback)

        return self._attempt(eager.parameters[0], make)

    def _program(self, pass_: Pass) -> Program | None:
        parameter = pass_.parameter
        key = (pass_.kind, parameter.view, rates_of(parameter))
        if key not in self._programs:
            is_measure = isinstance(pass_, Measure)
            measured = MatrixView(parameter.shape) if is_measure else None
            device = self.addresses.device
            self._programs[key] = self._attempt(
                parameter,
                lambda: proofs.prove(
                    Program(pass_, pass_, device, None, measured)
                ),
            )
        return self._programs[key]

    def _attempt(
        self, parameter: Parameter, make: Callable[[], _Made]
    ) -> _Made | None:
        device = self.addresses.device
        try:
            if parameter.compute_dtype != "float32":
                raise Unsuited(f"It is {parameter.dtype}.")
            if parameter.constraint is not None:
                raise Unsuited("It has a constraint.")
            if parameter.weight.value.device != device:
                raise Unsuited(
                    f"It is not on {device}, as the first weight is."
                )
            with on_device.current(device):
                return self.kernels.attempt("Triton", make)
        except Unsuited as reason:
            self._announce(parameter, str(reason))
            return None

    def _announce(self, parameter: Parameter, reason: str) -> None:
        """Warns once for each reason."""
        if reason not in self._announced:
            self._announced.add(reason)
            warnings.warn(
                f"'{parameter.route.path}' cannot use its Triton kernel, so "
                f"slower operations update it. {reason}",
                stacklevel=2,
            )
