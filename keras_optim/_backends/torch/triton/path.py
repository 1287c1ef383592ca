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
from keras_optim._backends.torch.triton import tiles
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

_MAX_TABLE_LENGTH = 2**16 - 1  # CUDA's limit on the second axis of a grid.
_MAX_SPLITS = 8  # Each split adds a masked load or store to a kernel.
_Made = TypeVar("_Made")


class Triton(Path):
    """Serves large weights, and warns if one of them has to do without."""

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
        assert isinstance(eager, OrthogonalKernel)
        parameter = eager.parameters[0]
        if self.kernels.registered.orthogonalize is not None:
            obstacle = "A registered function orthogonalises it."
        elif len(eager.parameters) > _MAX_TABLE_LENGTH:
            obstacle = "Too many weights have its shape."
        elif len(parameter.view.splits) > _MAX_SPLITS:
            obstacle = f"It has more than {_MAX_SPLITS} splits."
        elif eager.dtype == "float64":
            obstacle = "It is orthogonalised in float64."
        else:
            return self._attempt(
                parameter,
                lambda: TableOrthogonalKernel(eager, self.addresses, fallback),
            )
        self._announce(parameter, obstacle)
        return None

    def _program(self, pass_: Pass) -> Program | None:
        parameter = pass_.parameter
        key = (pass_.kind, parameter.view, rates_of(parameter))
        if key not in self._programs:
            whole = tiles.Matrices(MatrixView(parameter.shape), 0, None)
            measured = [whole] if isinstance(pass_, Measure) else []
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
        """Returns `make()`, or None if `parameter` can have no kernel."""
        if obstacle := self._obstacle(parameter):
            self._announce(parameter, obstacle)
            return None
        try:
            with on_device.current(self.addresses.device):
                return self.kernels.attempt("Triton", make)
        except Unsuited as reason:
            # The rule's arithmetic is beyond the generator. Only its author can
            # change that, so the package's own rules give no warning.
            if parameter.has_custom_rule:
                self._announce(parameter, str(reason))
            return None

    def _obstacle(self, parameter: Parameter) -> str | None:
        """What keeps a weight from having a kernel, whatever its rule."""
        device = self.addresses.device
        if parameter.compute_dtype != "float32":
            return f"It is {parameter.dtype}."
        if parameter.constraint is not None:
            return "It has a constraint."
        if parameter.weight.value.device != device:
            return f"It is not on {device}, as the first weight is."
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
