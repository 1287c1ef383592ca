"""Where each weight's tensors are, in tables that a kernel can read."""

from collections.abc import Mapping
from collections.abc import Sequence

import torch

from keras_optim._backends.torch.gpu.lanes import is_capturing
from keras_optim._backends.torch.store import TorchStore
from keras_optim._backends.torch.tracing import GRADIENT
from keras_optim._contracts.kernel import Gradient
from keras_optim._state.keys import WEIGHT
from keras_optim._state.parameter import Parameter
from keras_optim._types import SparseRows
from keras_optim._types import Tensor

_ALIGNMENT = 16


class Addresses:
    """For each key, a table on the device with an address for each weight.

    Attributes:
        unreachable: The indices of the weights that a kernel cannot serve in
            this call, because of where or how a tensor of theirs is stored.
        owner: Whose call of `find_stored` the tables are from.
    """

    def __init__(
        self, parameters: Sequence[Parameter], device: torch.device
    ) -> None:
        self.parameters, self.device = parameters, device
        keys = dict.fromkeys(k for p in parameters for k in (WEIGHT, *p.state))
        self._stored, self._gradients = (
            torch.zeros((n, len(parameters)), dtype=torch.int64, device=device)
            for n in (len(keys), 1)
        )
        self._keys = list(keys)
        self.tables = dict(zip(keys, self._stored))
        self.tables[GRADIENT] = self._gradients[0]
        self._dtypes = [getattr(torch, p.dtype) for p in parameters]
        self._last_gradients: list[int] = []
        self._odd_stored: set[int] = set()
        self._kept: list[Tensor] = []
        self._device_index = self._stored.get_device()
        self.unreachable: set[int] = set()
        self.owner: object = None

    def find_stored(self, store: TorchStore) -> None:
        """Looks up the weights and the state, after any of them has moved."""
        rows = {key: [0] * len(self.parameters) for key in self._keys}
        self._odd_stored = set()
        for parameter in self.parameters:
            for key in (WEIGHT, *parameter.state)[parameter.is_frozen :]:
                variable = parameter.variable(key)
                tensor = store.tensor_of(variable)
                is_as_built = (
                    tensor.dtype is getattr(torch, str(variable.dtype))
                    and tensor.shape == tuple(variable.shape)
                    and tensor.device == self.device
                )
                if is_as_built and not store.is_sharded and _is_plain(tensor):
                    rows[key][parameter.index] = tensor.data_ptr()
                else:
                    self._odd_stored.add(parameter.index)
        self._upload(list(rows.values()), self._stored)
        self.unreachable = set(self._odd_stored)

    def find_gradients(
        self, gradients: Mapping[int, Gradient | SparseRows]
    ) -> list[Tensor]:
        """Looks up this call's gradients.

        Returns the copies that it has made of strided or unaligned ones. They
        must be held until the kernels have been launched.
        """
        row, odd, originals, copies = [0] * len(self.parameters), set(), [], []
        for index, gradient in gradients.items():
            x = gradient.values
            if (
                not isinstance(gradient, Gradient)
                or gradient.touched is not None
                or index in self._odd_stored
                or x.dtype is not self._dtypes[index]
                or x.get_device() != self._device_index
            ):
                odd.add(index)
                continue
            if not _is_plain(x):
                originals.append(x)
                x = torch.empty(x.shape, dtype=x.dtype, device=x.device)
                copies.append(x)
            row[index] = x.data_ptr()
        if copies:
            torch._foreach_copy_(copies, originals)
        if row != self._last_gradients or self._kept:
            self._upload([row], self._gradients)
            self._last_gradients = row
        self.unreachable = self._odd_stored | odd
        return copies

    def _upload(self, rows: list[list[int]], tables: Tensor) -> None:
        is_cuda = self.device.type == "cuda"
        host = torch.tensor(
            rows, dtype=torch.int64, device="cpu", pin_memory=is_cuda
        )
        if is_capturing():
            self._kept.append(host)  # A user's graph reads it at every replay.
        tables.copy_(host, non_blocking=True)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.data_ptr() % _ALIGNMENT
