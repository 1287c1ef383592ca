"""A pass that works by entry or by row, compiled as plain loops for a CPU."""

import array
import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from keras_optim._backends.loops.source import FLAGS
from keras_optim._backends.torch import loop_source
from keras_optim._backends.torch import tracing
from keras_optim._backends.torch import trials
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Scalars
from keras_optim._step.kernels import Function
from keras_optim._step.kernels import Unsuited
from keras_optim._step.passes import Pass
from keras_optim._types import State
from keras_optim._types import Tensor

# Given enough weights, each thread takes whole ones, and none waits in between.
_KERNEL = """
extern "C" void kernel(int threads, int64_t size, int count, void** table) {
  int shared = count >= 8 * threads ? count - count % threads : 0;
  #pragma omp parallel for num_threads(threads) if (shared)
  for (int i = 0; i < shared; i++) part(1, 0, size, true, table + i, count);
  for (int i = shared; i < count; i++)
    part(threads, 0, size, true, table + i, count);
}
"""
_ARGUMENTS = ctypes.c_int, ctypes.c_int64, ctypes.c_int, ctypes.c_void_p
_PROVED_SIZE = 2**16


class Program:
    """Compiled for one shape, and proved, when it is created."""

    label = "compiled loops"
    is_sparse = False

    def __init__(self, pass_: Pass) -> None:
        from torch._functorch.compile_utils import fx_graph_cse

        specs, cpu = tracing.specs_of(pass_), torch.device("cpu")
        whole = tracing.trace(self._function(pass_), pass_, specs, cpu)
        # The compiler would not see that two loops work out the same value.
        whole.module.graph = fx_graph_cse(whole.module.graph)
        if not set(whole.outputs) <= specs.keys():
            raise Unsuited("A result is not stored.")
        specs = whole.inputs | {name: specs[name] for name in whole.outputs}
        shape = pass_.parameter.shape
        source = loop_source.source(whole, shape, specs, self.is_sparse)
        self.traced = tracing.Traced(whole.module, specs, [])
        self.written = [list(specs).index(name) for name in whole.outputs]
        self.kernel = compiled(source.text + _KERNEL)
        self.kernel.argtypes = _ARGUMENTS
        self.size = pass_.parameter.size
        self._prove(pass_)

    def run(self, inputs: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
        self._run(self.size, inputs)
        return []

    def _function(self, pass_: Pass) -> Function:
        return pass_

    def _run(self, size: int, inputs: Sequence[Sequence[Tensor]]) -> None:
        tensors = itertools.chain.from_iterable(inputs)
        table = array.array("Q", map(torch.Tensor.data_ptr, tensors))
        address, _ = table.buffer_info()
        self.kernel(torch.get_num_threads(), size, len(inputs[0]), address)
        for i in self.written:
            torch.autograd.graph.increment_version(inputs[i])

    def _prove(self, pass_: Pass) -> None:
        random = torch.Generator().manual_seed(0)
        stored, size = trials.stored(pass_, _PROVED_SIZE, random)
        gradient, scalars = trials.arguments(pass_, stored)
        expected = pass_(stored, gradient, scalars)
        expected = {key: x.clone() for key, x in expected.items()}
        self._run(size, [[x] for x in self.traced.arguments(stored, scalars)])
        for key, x in expected.items():
            trials.compare(key, stored[key], x)


class RowProgram(Program):
    """Updates the rows that a sparse gradient lists, where they lie."""

    is_sparse = True

    def run_rows(
        self, stored: State, gradient: Gradient, scalars: Scalars
    ) -> None:
        """The rows that count must be distinct, and the table's."""
        rows: Tensor = gradient.rows
        if gradient.touched is not None:
            rows = torch.where(gradient.touched, rows, -1)
        values = gradient.values.contiguous()
        tensors = stored | {
            tracing.GRADIENT: values,
            tracing.CLIP_FACTOR: gradient.clip_factor,
        }
        inputs = *self.traced.arguments(tensors, scalars), rows.long()
        self._run(values.numel(), [[x.contiguous()] for x in inputs])

    def _function(self, pass_: Pass) -> Function:
        def of_all(stored: State, gradient: Gradient, s: Scalars) -> State:
            # A row that is listed counts, even if it is all zero.
            touched = torch.ones(pass_.parameter.shape[0], dtype=torch.bool)
            return pass_(stored, gradient._replace(touched=touched), s)

        return of_all

    def _prove(self, pass_: Pass) -> None:
        random = torch.Generator().manual_seed(0)
        stored, _ = trials.stored(pass_, _PROVED_SIZE, random)
        gradient, scalars = trials.arguments(pass_, stored)
        count = len(gradient.values)
        rows = torch.randperm(count, generator=random)[: (count + 1) // 2]
        gradient = gradient._replace(values=gradient.values[rows], rows=rows)
        listed = {k: x[rows] if x.dim() else x for k, x in stored.items()}
        expected = {
            key: stored[key].index_copy(0, rows, x) if x.dim() else x.clone()
            for key, x in pass_(listed, gradient, scalars).items()
        }
        self.run_rows(stored, gradient, scalars)
        for key, x in expected.items():
            trials.compare(key, stored[key], x)


def compiled(text: str) -> Any:
    """With the compiler, the flags and the cache that Inductor uses."""
    from torch._inductor import codecache
    from torch._inductor import cpp_builder

    if not cpp_builder.is_gcc():
        raise Unsuited("The loops are written for GCC.")
    # Machines may share the cache, whose key is the text.
    text = f"// {torch.backends.cpu.get_cpu_capability()}\n{text}"
    library = codecache.CppCodeCache.load(
        text, extra_flags=("-ftree-loop-vectorize", *FLAGS), needs_vec_isa=False
    )
    return library.kernel
