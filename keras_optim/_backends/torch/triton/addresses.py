"""Where each weight's tensors are, in tables that a kernel can read."""

from collections.abc import Sequence

import torch

from keras_optim._backends.torch import on_device
from keras_optim._backends.torch.store import TorchStore
from keras_optim._backends.torch.tracing import GRADIENT
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Gradients
from keras_optim._state.keys import WEIGHT
from keras_optim._state.parameter import Parameter
from keras_optim._types import Shape
from keras_optim._types import Tensor

_ALIGNMENT = 16


class Addresses:
    """For each key, a table on the device with an address for each weight.

    Attributes:
        unreachable: By index, why a kernel cannot serve a weight in this call.
    """

    def __init__(
        self, parameters: Sequence[Parameter], device: torch.device
    ) -> None:
        self.device = device
        self.parameters: dict[int, Parameter] = {}
        self._keys = list(
            dict.fromkeys(k for p in parameters for k in (WEIGHT, *p.state))
        )
        self._length = max(p.index for p in parameters) + 1
        self._stored, self._gradients = (
            _Upload((n, self._length), device) for n in (len(self._keys), 1)
        )
        self.tables = dict(zip(self._keys, self._stored.tensor))
        self.tables[GRADIENT] = self._gradients.tensor[0]
        self.unreachable: dict[int, str] = {}
        self._odd_stored: dict[int, str] = {}
        self._places: list[int] | None = None

    def add(self, parameters: Sequence[Parameter]) -> None:
        """Keeps the addresses of these weights in the tables from now on."""
        self.parameters |= {p.index: p for p in parameters}
        self._places = None

    def find(self, store: TorchStore, gradients: Gradients) -> list[Tensor]:
        """Brings the tables up to date for one call.

        Returns the copies that it has made of strided or unaligned gradients.
        They must be held until the kernels have been launched.
        """
        if store.is_sharded:
            self.unreachable = dict.fromkeys(
                self.parameters, "a tensor is sharded"
            )
            return []
        self._find_stored(store)
        self._stored.send()
        self.unreachable = dict(self._odd_stored)
        copies = self._find_gradients(gradients)
        self._gradients.send()
        return copies

    def _find_stored(self, store: TorchStore) -> None:
        # A stateless step does not have the weights that were frozen.
        unfrozen = [p for p in self.parameters.values() if not p.is_frozen]
        variables = [v for p in unfrozen for v in (p.weight, *p.state.values())]
        places = list(map(torch.Tensor.data_ptr, store.read_all(variables)))
        if places == self._places:
            return
        rows = {key: [0] * self._length for key in self._keys}
        self._places, self._odd_stored = places, {}
        for parameter in unfrozen:
            for key in (WEIGHT, *parameter.state):
                variable = parameter.variable(key)
                tensor = store.tensor_of(variable)
                if (
                    tensor.dtype is getattr(torch, str(variable.dtype))
                    and tensor.shape == tuple(variable.shape)
                    and tensor.device == self.device
                    and _is_plain(tensor)
                ):
                    rows[key][parameter.index] = tensor.data_ptr()
                else:
                    self._odd_stored[parameter.index] = (
                        f"its {key} is strided, unaligned or converted"
                    )
        self._stored.rows = list(rows.values())

    def _find_gradients(self, gradients: Gradients) -> list[Tensor]:
        row, originals, copies = [0] * self._length, [], []
        for index, parameter in self.parameters.items():
            gradient = gradients.get(index)
            # No table serves a sparse gradient, so it has no address.
            if not isinstance(gradient, Gradient) or index in self.unreachable:
                continue
            x = gradient.values
            if gradient.touched is not None:
                self.unreachable[index] = "its gradient marks the touched rows"
            elif (
                x.dtype is not getattr(torch, parameter.dtype)
                or x.device != self.device
            ):
                self.unreachable[index] = (
                    f"its gradient is {x.dtype} on {x.device}"
                )
            else:
                if not _is_plain(x):
                    originals.append(x)
                    x = torch.empty(x.shape, dtype=x.dtype, device=x.device)
                    copies.append(x)
                row[index] = x.data_ptr()
        if copies:
            torch._foreach_copy_(copies, originals)
        self._gradients.rows = [row]
        return copies


class _Upload:
    """A tensor on the device that is to hold `rows`."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.tensor = torch.zeros(shape, dtype=torch.int64, device=device)
        self.rows: list[list[int]] = []
        self._sent: list[list[int]] = []
        self._recorded: list[Tensor] = []

    def send(self) -> None:
        """Copies `rows` over, unless the tensor is known to hold them.

        A user's graph has to record the copy. Its replays then overwrite the
        tensor at times that are not known here.
        """
        is_recorded = on_device.is_capturing()
        if self.rows == self._sent and not (is_recorded or self._recorded):
            return
        host = torch.tensor(
            self.rows,
            dtype=torch.int64,
            device="cpu",
            pin_memory=self.tensor.is_cuda,
        )
        if is_recorded:
            self._recorded.append(host)  # Every replay reads it.
        self.tensor.copy_(host, non_blocking=True)
        self._sent = self.rows


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.data_ptr() % _ALIGNMENT
