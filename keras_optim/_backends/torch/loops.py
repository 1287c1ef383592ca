"""A pass that works by entry or by row, compiled as plain loops for a CPU."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from keras_optim._backends.torch import loop_source
from keras_optim._backends.torch import tracing
from keras_optim._backends.torch import trials
from keras_optim._step.kernels import Unsuited
from keras_optim._step.passes import Pass
from keras_optim._types import Tensor

_FLAGS = ("-ftree-loop-vectorize", "-fno-math-errno", "-fwrapv")
_PROVED_SIZE = 2**16


class Program:
    """Compiled for one shape, and proved, when it is created."""

    label = "compiled loops"

    def __init__(self, pass_: Pass) -> None:
        from torch._functorch.compile_utils import fx_graph_cse

        specs = tracing.specs_of(pass_)
        whole = tracing.trace(pass_, pass_, specs, torch.device("cpu"))
        # The compiler would not see that two loops work out the same value.
        whole.module.graph = fx_graph_cse(whole.module.graph)
        source = loop_source.Source(whole, pass_.parameter.shape, specs)
        self.traced = tracing.Traced(whole.module, source.specs, [])
        self.written = [source.names.index(name) for name in whole.outputs]
        self.kernel = compiled(source.text)
        pointers = [ctypes.c_void_p] * len(source.names)
        self.kernel.argtypes = [ctypes.c_int, ctypes.c_int64, *pointers]
        self.size = pass_.parameter.size
        self._prove(pass_)

    def run(self, inputs: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
        self._run(self.size, inputs)
        return []

    def _run(self, size: int, inputs: Sequence[Sequence[Tensor]]) -> None:
        threads = torch.get_num_threads()
        for addresses in zip(*(map(torch.Tensor.data_ptr, x) for x in inputs)):
            self.kernel(threads, size, *addresses)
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


def compiled(text: str) -> Any:
    """With the compiler, the flags and the cache that Inductor uses."""
    from torch._inductor import codecache
    from torch._inductor import cpp_builder

    if not cpp_builder.is_gcc():
        raise Unsuited("The loops are written for GCC.")
    # Machines may share the cache, whose key is the text.
    text = f"// {torch.backends.cpu.get_cpu_capability()}\n{text}"
    library = codecache.CppCodeCache.load(
        text, extra_flags=_FLAGS, needs_vec_isa=False
    )
    return library.kernel
