"""What the step needs from a backend, with defaults in `keras.ops`."""

import contextlib
import functools
import pathlib
from collections.abc import Callable
from typing import Any
from typing import TypeVar

import numpy as np
from keras import ops

from keras_optim._contracts.store import Store
from keras_optim._tensors import dtype_of
from keras_optim._types import Scalar
from keras_optim._types import SparseRows
from keras_optim._types import Tensor
from keras_optim._types import Variable

Function = TypeVar("Function", bound=Callable[..., Any])


class Backend:
    """The operations that `keras.ops` lacks, or that differ by engine."""

    chunk_size = {"cpu": 2**19, "gpu": 2**25}
    """How many values a fast path updates at a time, by kind of device."""

    is_stateless = True
    """Whether `stateless_apply` works."""

    def device(self, weight: Variable) -> str:
        """`"cpu"`, `"gpu"`, or the name of another kind of device."""
        return "cpu"

    def product_dtype(self, weight: Variable) -> str:
        """The fastest safe type for matrix products where `weight` lives."""
        return "float32"

    def sharers(self, wrapper: Any) -> Any:
        """The devices that are known to run this same step, or None.

        `len` gives their number. `wrapper` is what was passed as `model=`.
        """
        return None

    def unwrap(self, model: Any) -> Any:
        """The Keras model inside the backend's own wrapper, if it is in one."""
        return model

    def entry_point(self, function: Function) -> Function:
        """Shields `function` from the backend's rewriting of Python code."""
        return function

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        """Runs a block now, and once, even while a step is being traced."""
        return contextlib.nullcontext()

    def creating_constants(self) -> contextlib.AbstractContextManager[Any]:
        """For variables that start alike on every replica."""
        return contextlib.nullcontext()

    def store(self) -> Store:
        """A store over the variables themselves, for use outside a step."""
        return Store()

    def run(self, step: Any, inputs: Any) -> None:
        """Runs a `Step` on the variables."""
        step(self.store(), inputs)

    def sum_over_replicas(
        self, gradients: dict[int, Any], skip: Tensor | None, sharers: Any
    ) -> tuple[dict[int, Any], Tensor | None]:
        """Sums what the engine leaves per replica. Any replica may skip."""
        return gradients, skip

    def is_mutable(self, tensor: Tensor) -> bool:
        return False

    def is_purged(self, variable: Variable) -> bool:
        """Whether a trainer has taken the value out of `variable`."""
        return False

    def is_readable(self, variable: Variable) -> bool:
        """Whether Python can get the value of `variable` now."""
        return True

    def scalar(self, value: Any, dtype: str) -> Scalar:
        """A hyperparameter's value, from a number, tensor or variable."""
        return ops.reshape(ops.convert_to_tensor(value, dtype), ())

    def setting(self, variable: Variable) -> Scalar:
        """`scalar` for a variable that seldom changes."""
        return self.scalar(variable, dtype_of(variable))

    def is_dense(self, gradient: Any) -> bool:
        return isinstance(gradient, np.ndarray)

    def dense(self, gradient: Any, dtype: str) -> Tensor:
        return ops.convert_to_tensor(gradient, dtype, sparse=False)

    def whole(self, tensor: Tensor) -> Tensor:
        """All of a tensor that may be sharded."""
        return tensor

    def rows(self, gradient: Any) -> SparseRows | None:
        """The rows of a gradient in the backend's own sparse form, or None."""
        return None

    def indices(self, indices: Any) -> Tensor:
        """A tensor in which no index has wrapped around."""
        if ops.is_tensor(indices):
            return indices
        array = np.asarray(indices)
        if array.dtype.kind in "iu" or not array.size:
            array = np.clip(array.astype("int64"), -1, 2**31 - 1).astype(
                "int32"
            )
        return ops.convert_to_tensor(array)

    def pad(self, gradient: SparseRows, filler: int) -> SparseRows:
        """Appends zero rows with the index `filler`, at least to length 1."""
        indices, values = gradient
        if indices.shape[0]:
            return gradient
        return SparseRows(
            ops.full((1,), filler, "int32"),
            ops.zeros((1, *values.shape[1:]), dtype_of(values)),
        )

    def sum_rows(self, values: Tensor, places: Tensor, count: int) -> Tensor:
        """Adds each row of `values` into its place among `count` rows."""
        return ops.segment_sum(values, places, count)


@functools.cache
def cpu_product_dtype() -> str:
    """bfloat16 is much faster with instructions for it, and slower without."""
    try:
        flags = pathlib.Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return "float32"
    return "bfloat16" if {"avx512_bf16", "amx_bf16"} & set(flags) else "float32"


def gpu_product_dtype(compute_capability: float) -> str:
    """Tensor cores take float16, which is 8 times as accurate as bfloat16.

    Its small range is no risk, as the matrices are normalised.
    """
    return "float16" if compute_capability >= 7 else "float32"
