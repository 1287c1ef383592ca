"""Runs a step on the variables' own tensors, or on copies of them."""

import contextlib

from keras_optim._backends.torch import on_device
from keras_optim._backends.torch import replicas
from keras_optim._backends.torch.placement import Owner
from keras_optim._backends.torch.store import ShardedStore
from keras_optim._backends.torch.store import TorchStore
from keras_optim._compat import internals
from keras_optim._step import interrupts
from keras_optim._step.call import Call
from keras_optim._step.step import Step


class EagerStep:
    """A step that runs operation by operation."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.store_class: type[TorchStore] | None = None

    def __call__(self, call: Call) -> None:
        variables = self.step.variables
        if self.store_class is None:
            gradients = (g.values for g in call.gradients.values())
            tensors = [*map(internals.storage_of, variables), *gradients]
            is_sharded = any(map(replicas.is_sharded, tensors))
            is_sharded |= any(map(Owner.of, variables))
            self.store_class = ShardedStore if is_sharded else TorchStore
        if not internals.in_stateless_scope():
            with interrupts.deferred():
                self._run_exactly(self.store_class(internals.storage_of), call)
            return
        copies = {id(v): v.value.detach().clone() for v in variables}
        self._run_exactly(self.store_class(lambda v: copies[id(v)]), call)
        for variable in variables:
            variable.assign(copies[id(variable)])

    def run(self, store: TorchStore, call: Call) -> None:
        with self.step.kernels.running(store, call.gradients):
            self.step(store, call)

    def _run_exactly(self, store: TorchStore, call: Call) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(on_device.full_precision())
            if self.step.kernels.device not in ("cpu", "gpu"):
                stack.enter_context(on_device.DecompositionsOnCpu())
            self.run(store, call)
