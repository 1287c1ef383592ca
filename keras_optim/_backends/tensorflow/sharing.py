"""Under `tf.distribute`, each replica orthogonalises its share of a stack."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_optim._backends.tensorflow.store import TensorFlowStore
from keras_optim._backends.xla.pacing import Paced
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.store import Store
from keras_optim._step import scalars
from keras_optim._step.call import Call
from keras_optim._step.call import Decision
from keras_optim._step.call import Opened
from keras_optim._step.kernels import Kernel
from keras_optim._step.orthogonal.path import OrthogonalKernel
from keras_optim._step.step import Step
from keras_optim._types import Shape
from keras_optim._types import State
from keras_optim._types import Tensor


def shares_work(step: Step) -> bool:
    """Whether replicas can split the orthogonalisation of `step`."""
    count = tf.distribute.get_strategy().num_replicas_in_sync
    is_known = len(step.kernels.replicas or ()) == count > 1
    return is_known and bool(_orthogonal_kernels(step))


class SharedStep:
    """A step in two parts, with the exchange of the shares between them.

    A collective can be neither compiled nor put under `tf.cond`.
    """

    def __init__(
        self, step: Step, store: TensorFlowStore, compile_: Callable[..., Any]
    ) -> None:
        self.step, self.store = step, store
        self.replicas = tf.distribute.get_strategy().num_replicas_in_sync
        self.kernels = _orthogonal_kernels(step)
        self.shapes = [s.shape for k in self.kernels for s in k.stacks]
        self.first_part = compile_(self._up_to_the_shares)
        self.second_part = compile_(self._from_the_stacks)

    def __call__(self, call: Call) -> None:
        context = tf.distribute.get_replica_context()
        replica = tf.convert_to_tensor(context.replica_id_in_sync_group)
        opened, decided, shares = self.first_part(call, replica)
        stacks = [
            context.all_reduce("SUM", share)
            if shape[0] < self.replicas
            else context.all_gather(share, axis=0)
            for share, shape in zip(shares, self.shapes)
        ]
        self.second_part(opened, decided, stacks)

    def _up_to_the_shares(
        self, call: Call, replica: Tensor
    ) -> tuple[Opened, Decision, list[Tensor]]:
        step, store = self.step, self.store
        opened, norms, decided = step.begin(store, call)
        shares: list[Tensor] = []

        def keep(kernel: OrthogonalKernel, stack: Tensor) -> None:
            shares.append(self._share(kernel, stack, replica))

        kernels = [
            _FirstHalf(orthogonal, keep)
            if (orthogonal := _orthogonal(k))
            else k
            for k in step.bound.updates
        ]

        def work() -> list[Tensor]:
            with store.new_branch():
                step.update(store, opened, norms, kernels)
            return shares

        def rest() -> list[Tensor]:
            shapes = map(self._share_shape, self.shapes)
            return [tf.zeros(shape, step.plan.dtype) for shape in shapes]

        own = tf.cond(decided.updates, work, rest)
        return opened._replace(gradients={}), decided, own

    def _share(
        self, kernel: OrthogonalKernel, stack: Tensor, replica: Tensor
    ) -> Tensor:
        total = stack.shape[0]
        count = math.ceil(total / self.replicas)
        own = tf.minimum(replica * count + tf.range(count), total - 1)
        share = kernel.path.orthogonalize_here(
            tf.gather(stack, own), kernel.coefficients, kernel.dtype
        )
        share = tf.cast(share, self.step.plan.dtype)
        if total >= self.replicas:
            return share
        # With fewer matrices than replicas, a gather would move mostly padding.
        # Each replica fills in its own matrix instead, and all are summed.
        return tf.where((tf.range(total) == replica)[:, None, None], share, 0)

    def _share_shape(self, shape: Shape) -> Shape:
        if shape[0] < self.replicas:
            return shape
        return math.ceil(shape[0] / self.replicas), *shape[1:]

    def _from_the_stacks(
        self, opened: Opened, decided: Decision, stacks: list[Tensor]
    ) -> None:
        step, store = self.step, self.store

        def finish() -> None:
            # A gather between workers has no static shape.
            pending = (
                tf.reshape(stack[: shape[0]], shape)
                for stack, shape in zip(stacks, self.shapes)
            )
            scalars_of = scalars.by_weight(step.plan, opened)
            for kernel in self.kernels:
                done = [next(pending) for _ in kernel.stacks]
                kernel.after(store, done, scalars_of(kernel.parameters[0]))

        store.when(decided.updates, finish, step.stepped)
        step.close(store, opened, decided)


class _FirstHalf(Kernel):
    """Runs a kernel up to its stacks, and hands each of them to `keep`."""

    def __init__(
        self,
        kernel: OrthogonalKernel,
        keep: Callable[[OrthogonalKernel, Tensor], None],
    ) -> None:
        super().__init__(kernel.pass_, kernel.parameters)
        self.kernel, self.keep = kernel, keep

    def __call__(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        for stack in self.kernel.before(store, gradients, scalars):
            self.keep(self.kernel, stack)
        return {}


def _orthogonal_kernels(step: Step) -> list[OrthogonalKernel]:
    return list(filter(None, map(_orthogonal, step.bound.updates)))


def _orthogonal(kernel: Kernel) -> OrthogonalKernel | None:
    inner = kernel.kernel if isinstance(kernel, Paced) else kernel
    return inner if isinstance(inner, OrthogonalKernel) else None
