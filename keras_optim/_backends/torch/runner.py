"""Runs a step on the variables' own tensors, or on copies of them."""

from keras_optim import _keras_internals as internals
from keras_optim._backends import interrupts
from keras_optim._backends.torch import replicas
from keras_optim._backends.torch.placement import Owner
from keras_optim._backends.torch.store import ShardedStore
from keras_optim._backends.torch.store import TorchStore
from keras_optim._step.step import Inputs
from keras_optim._step.step import Step


class Runner:
    def __init__(self, step: Step) -> None:
        self.step = step
        self.store_class: type[TorchStore] | None = None

    def __call__(self, inputs: Inputs) -> None:
        variables = self.step.variables
        if self.store_class is None:
            gradients = (g.values for g in inputs.gradients.values())
            tensors = [*map(internals.storage_of, variables), *gradients]
            is_sharded = any(map(replicas.is_sharded, tensors))
            is_sharded |= any(map(Owner.of, variables))
            self.store_class = ShardedStore if is_sharded else TorchStore
        if not internals.in_stateless_scope():
            with interrupts.deferred():
                self.run(self.store_class(internals.storage_of), inputs)
            return
        copies = {id(v): v.value.detach().clone() for v in variables}
        self.run(self.store_class(lambda v: copies[id(v)]), inputs)
        for variable in variables:
            variable.assign(copies[id(variable)])

    def run(self, store: TorchStore, inputs: Inputs) -> None:
        self.step(store, inputs)
