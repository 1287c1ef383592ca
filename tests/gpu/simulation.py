"""Counts what a step asks of a CUDA device, and stands in for one.

The stand-in runs Triton's interpreter on the CPU. Its graph records launches
and repeats them on the same memory, as a CUDA graph does.
"""

import contextlib
import dataclasses


@dataclasses.dataclass
class Cost:
    """Launches from the host, reads of a device's values, and graph replays."""

    launches: int = 0
    reads: int = 0
    replays: int = 0


class Device:
    def __init__(self, monkeypatch):
        import torch
        from triton.runtime.jit import KernelInterface

        from keras_optim._backends import BACKEND
        from keras_optim._backends.torch.gpu import graphs

        self.cost, self.recording, self.is_inside = Cost(), None, False
        self.is_real = torch.cuda.is_available()
        capture = graphs.capture
        for cls in {KernelInterface, *KernelInterface.__subclasses__()}:
            if "__getitem__" in vars(cls):
                monkeypatch.setattr(
                    cls, "__getitem__", self._counted(cls.__getitem__)
                )
        if not self.is_real:
            capture = self._capture
            monkeypatch.setattr(torch.Tensor, "is_cpu", False)
            monkeypatch.setattr(BACKEND, "device", lambda weight: "gpu")
            monkeypatch.setattr(BACKEND, "product_dtype", lambda _: "float16")
        monkeypatch.setattr(
            graphs, "capture", lambda step: self._replayer(capture(step))
        )
        tolist = torch.Tensor.tolist

        def counted_tolist(tensor):
            self.cost.reads += not self.is_inside
            return self._once(lambda: tolist(tensor))

        monkeypatch.setattr(torch.Tensor, "tolist", counted_tolist)

    @contextlib.contextmanager
    def counting(self):
        import torch

        def count(operation, args, kwargs):
            if not self.is_inside:
                is_read = (
                    operation is torch.ops.aten._local_scalar_dense.default
                )
                self.cost.reads += is_read
                self.cost.launches += _launches(operation)
            return operation(*args, **kwargs)

        self.cost = Cost()
        with _dispatching(count):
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

                if self.recording is None:
                    return self._once(run)
                self.recording.append(run)

            return launch

        return at_grid

    def _replayer(self, replay):
        def run():
            self.cost.replays += 1
            self._once(replay)

        return run

    def _capture(self, step):
        import torch
        from torch.utils._pytree import tree_leaves

        def record(operation, args, kwargs):
            assert operation is not torch.ops.aten._local_scalar_dense.default
            if operation._schema.is_mutable:
                jobs.append(lambda: operation(*args, **kwargs))
                return args[0] if operation._schema.returns else None
            results = operation(*args, **kwargs)

            def again():
                new = tree_leaves(operation(*args, **kwargs))
                for old, x in zip(tree_leaves(results), new):
                    old.copy_(x)

            if _launches(operation):
                jobs.append(again)
            return results

        jobs = self.recording = []
        try:
            with _dispatching(record):
                step()
        finally:
            self.recording = None
        return lambda: [job() for job in jobs]


def _launches(operation):
    name = operation.overloadpacket.__name__
    is_free = "empty" in name or name in ("_unsafe_view", "promote_types")
    return not (operation.is_view or is_free)


def _dispatching(function):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            return function(operation, args, kwargs or {})

    return Mode()
