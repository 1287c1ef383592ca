"""Counts what a step asks of a CUDA device, and stands in for one.

The stand-in runs Triton's interpreter on the CPU, and the package's own calls
of `torch.cuda` against `Cuda` below. Its graph records launches and repeats
them on the same memory. It raises where a real device would go wrong.
"""

import contextlib
import dataclasses
import gc
import sys

from benchmarks.steppers import device_name
from keras_optim._backends import BACKEND as ENGINE
from keras_optim._backends.torch import sizes
from keras_optim._linalg import newton_schulz
from tests.helpers import BACKEND


class Violation(BaseException):
    """No `Exception`, which the package would take for a failing compiler."""


@dataclasses.dataclass
class Cost:
    """Launches from the host, reads of a device's values, and graph replays."""

    launches: int = 0
    reads: int = 0
    replays: int = 0


def start(monkeypatch, at_any_size=True):
    """Has optimizers take the GPU's paths, also on a CPU.

    With `at_any_size`, small weights get the kernels of large ones. On torch,
    it returns the `Device`.
    """
    if at_any_size:
        monkeypatch.setattr(sizes, "LARGE_MODEL", 0)
        monkeypatch.setattr(sizes, "SMALLEST_TABLE", 16)
        monkeypatch.setattr(newton_schulz, "MIN_SYMMETRIC_SIDE", 128)
    is_real = device_name() != "CPU"
    if not is_real:
        monkeypatch.setattr(ENGINE, "device", lambda weight: "gpu")
        monkeypatch.setattr(ENGINE, "product_dtype", lambda weight: "float16")
    return Device(monkeypatch, is_real) if BACKEND == "torch" else None


class Device:
    def __init__(self, monkeypatch, is_real):
        import torch
        from triton.runtime.jit import KernelInterface

        from keras_optim._backends.torch import graphs

        self.cost, self.is_inside, self.is_real = Cost(), False, is_real
        self.cuda, self.launch_options = Cuda(), []
        for cls in {KernelInterface, *KernelInterface.__subclasses__()}:
            if "__getitem__" in vars(cls):
                counted = self._counted(cls.__getitem__)
                monkeypatch.setattr(cls, "__getitem__", counted)
        if not is_real:
            monkeypatch.setattr(torch.Tensor, "is_cpu", False)
            for name, module in list(sys.modules.items()):
                if (
                    name.startswith("keras_optim.")
                    and vars(module).get("torch") is torch
                ):
                    monkeypatch.setattr(module, "torch", _Torch(self.cuda))
        capture, tolist = graphs.capture, torch.Tensor.tolist
        monkeypatch.setattr(
            graphs, "capture", lambda step: self._replayer(capture(step))
        )

        def counted_tolist(tensor):
            self.cost.reads += not self.is_inside
            return self._once(lambda: tolist(tensor))

        monkeypatch.setattr(torch.Tensor, "tolist", counted_tolist)

    def user_s_graph(self, function):
        """Captures `function` as a user would, and returns the replay."""
        import torch

        if self.is_real:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                function()
            return graph.replay
        graph = Graph(self.cuda, is_checked=False)
        graph.capture_begin()
        try:
            function()
        finally:
            graph.capture_end()
        return graph.replay

    @contextlib.contextmanager
    def counting(self):
        import torch

        def count(operation, args, kwargs):
            if not self.is_inside:
                is_read = (
                    operation is torch.ops.aten._local_scalar_dense.default
                )
                self.cost.reads += is_read
                self.cost.launches += launches(operation)
            return operation(*args, **kwargs)

        self.cost = Cost()
        with dispatching(count):
            yield self.cost
        self.cost = Cost()

    def _once(self, function):
        """Runs `function` as one launch."""
        from torch.utils._python_dispatch import _disable_current_modes

        self.cost.launches += not self.is_inside
        outer, self.is_inside = self.is_inside, True
        try:
            with _disable_current_modes():
                return function()
        finally:
            self.is_inside = outer

    def _counted(self, launcher):
        def at_grid(kernel, grid):
            def launch(*args, **kwargs):
                def run():
                    return launcher(kernel, grid)(*args, **kwargs)

                self.launch_options.append(kwargs)
                if not (self.is_real or self.cuda.devices):
                    raise Violation(
                        "A kernel is launched on whichever GPU is current."
                    )
                if self.cuda.graph is None:
                    return self._once(run)
                self.cuda.graph.jobs.append(run)

            return launch

        return at_grid

    def _replayer(self, replay):
        def run():
            self.cost.replays += 1
            self._once(replay)

        return run


class Cuda:
    """All of `torch.cuda` that the package may use."""

    Stream = object

    def __init__(self):
        self.graph, self.devices, self.has_emptied_cache = None, [], False

    def CUDAGraph(self):
        return Graph(self)

    def is_initialized(self):
        return True

    def is_current_stream_capturing(self):
        return self.graph is not None

    def get_device_capability(self, device):
        return 8, 0

    def synchronize(self):
        self._not_in_a_capture("The host waits for the device")

    def empty_cache(self):
        self._not_in_a_capture("The cache is emptied")
        self.has_emptied_cache = True

    def stream(self, stream):
        # torch hands freed memory to the next job of the stream that made it,
        # even while another stream still reads it.
        self._not_in_a_capture("Work forks to a second stream")
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def device(self, device):
        self.devices.append(device)
        try:
            yield
        finally:
            self.devices.pop()

    def _not_in_a_capture(self, what):
        if self.graph is not None:
            raise Violation(f"{what} during a capture.")


class Graph:
    """If it `is_checked`, it also insists on what makes a capture safe."""

    def __init__(self, cuda, is_checked=True):
        self.cuda, self.is_checked = cuda, is_checked
        self.jobs, self.mode, self.collections = (
            [],
            dispatching(self._record),
            [],
        )

    def capture_begin(self, capture_error_mode=None):
        if self.is_checked and not self.cuda.has_emptied_cache:
            raise Violation(
                "Cached memory would leave no room for the graph's."
            )
        self.cuda.graph, self.cuda.has_emptied_cache = self, False
        gc.callbacks.append(self._note_collection)
        self.mode.__enter__()

    def capture_end(self):
        self.mode.__exit__(None, None, None)
        gc.callbacks.remove(self._note_collection)
        self.cuda.graph = None
        if self.is_checked and self.collections:
            raise Violation(
                "Garbage was collected, which may free an old graph."
            )

    def replay(self):
        import torch

        with torch.no_grad():
            for job in self.jobs:
                job()

    def _note_collection(self, phase, info):
        self.collections.append(phase)

    def _record(self, operation, args, kwargs):
        import torch
        from torch.utils._pytree import tree_leaves

        aten = torch.ops.aten
        if operation is aten._local_scalar_dense.default:
            raise Violation("The host reads a value during a capture.")
        if operation is aten.lift_fresh.default and self.is_checked:
            raise Violation("Data is copied from the host during a capture.")
        if operation._schema.is_mutable:
            self.jobs.append(lambda: operation(*args, **kwargs))
            return args[0] if operation._schema.returns else None
        results = operation(*args, **kwargs)

        def again():
            new = tree_leaves(operation(*args, **kwargs))
            for old, x in zip(tree_leaves(results), new):
                old.copy_(x)

        if launches(operation):
            self.jobs.append(again)
        return results


class _Torch:
    """torch with another `cuda`."""

    def __init__(self, cuda):
        self.cuda = cuda

    def __getattr__(self, name):
        return getattr(sys.modules["torch"], name)


def launches(operation):
    """Whether one of torch's operations launches a kernel."""
    name = operation.overloadpacket.__name__
    is_free = "empty" in name or name in ("_unsafe_view", "promote_types")
    return not (operation.is_view or is_free)


def dispatching(function):
    """A context in which `function(operation, args, kwargs)` runs torch's."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            return function(operation, args, kwargs or {})

    return Mode()
