"""TensorFlow under `tf.distribute`: every replica runs the step on its copy."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_optim._types import Coefficients
from keras_optim._types import SparseRows
from keras_optim._types import Tensor
from keras_optim._types import Variable


def copies(variable: Variable) -> tuple[Any, ...]:
    """The `tf.Variable`s of this process behind a variable."""
    if isinstance(variable, keras.Variable):
        variable = variable.value
    if isinstance(variable, tf.distribute.DistributedValues):
        return variable.values
    return (variable,)


def own_copy(variable: Variable) -> Any:
    """The `tf.Variable` that the current replica updates."""
    if isinstance(variable, keras.Variable):
        variable = variable.value
    if isinstance(variable, tf.distribute.DistributedValues):
        return variable._get()
    if tf.distribute.get_strategy().num_replicas_in_sync > 1:
        raise ValueError(
            f"Variable '{variable.name}' is not mirrored, so every replica "
            "would update it. Create the model and the optimizer in the scope "
            "of a MirroredStrategy or a MultiWorkerMirroredStrategy."
        )
    return variable


@contextlib.contextmanager
def without_broadcast() -> Iterator[None]:
    """Lets each worker initialise the variables of the block by itself.

    MultiWorkerMirroredStrategy sends initial values from its first worker, with
    an operation that takes neither uint8 nor bfloat16. State starts as
    constants, so there is nothing to send.
    """
    extended = tf.distribute.get_strategy().extended
    workers = getattr(extended, "_num_workers", 1)
    if workers == 1:
        yield
        return
    extended._num_workers = 1
    try:
        yield
    finally:
        extended._num_workers = workers


def sum_gradients(
    gradients: dict[int, Any], skip: Tensor | None
) -> tuple[dict[int, Any], Tensor | None]:
    context = tf.distribute.get_replica_context()
    if context is None:
        raise ValueError(
            "`apply` must run in a replica context. Call it from the function "
            "that you pass to `strategy.run`."
        )
    if context.num_replicas_in_sync == 1:
        return gradients, skip
    dense = {
        i: g for i, g in gradients.items() if not isinstance(g, SparseRows)
    }
    # Sums of 16-bit gradients would round, or overflow.
    addends = [
        tf.cast(g, "float32") if g.dtype.size < 4 else g for g in dense.values()
    ]
    votes = [] if skip is None else [tf.cast(skip, "float32")]
    sums = context.all_reduce("SUM", addends + votes) if addends + votes else []
    summed = dict(zip(dense, sums))
    for i in sorted(gradients.keys() - dense.keys()):
        summed[i] = SparseRows(*context.all_gather(list(gradients[i]), axis=0))
    return {i: summed[i] for i in gradients}, sums[-1] > 0 if votes else None


def shares_work(step: Any) -> bool:
    """Whether replicas can split the orthogonalisation of `step`."""
    count = tf.distribute.get_strategy().num_replicas_in_sync
    return count == step.paths.devices > 1 and bool(step.sweep.orthogonalized)


class SharedStep:
    """A step in which each replica orthogonalises its share of every stack.

    A collective can be neither compiled nor put under `tf.cond`. So one pass
    works out this replica's shares, and a second, after the gather, does the
    update with the results. XLA drops what a pass computes and does not use.
    """

    def __init__(
        self, step: Any, store: Any, compile_: Callable[..., Any]
    ) -> None:
        self.step, self.store = step, store
        self.is_whole: list[bool] = []
        self.first_pass = compile_(self._work_out_shares)
        self.second_pass = compile_(self._update)

    def __call__(self, inputs: Any) -> None:
        context = tf.distribute.get_replica_context()
        replica = tf.convert_to_tensor(context.replica_id_in_sync_group)
        decision, shares = self.first_pass(inputs, replica)
        results = [
            context.all_reduce("SUM", share)
            if is_whole
            else context.all_gather(share, axis=0)
            for share, is_whole in zip(shares, self.is_whole)
        ]
        self.second_pass(inputs, decision, results)

    def _work_out_shares(
        self, inputs: Any, replica: Tensor
    ) -> tuple[Any, list[Tensor]]:
        step, paths = self.step, self.step.paths
        shares: list[Tensor] = []

        def record(
            stack: Tensor, coefficients: Coefficients, dtype: str
        ) -> Tensor:
            count = math.ceil(stack.shape[0] / paths.devices)
            own = tf.minimum(
                replica * count + tf.range(count), stack.shape[0] - 1
            )
            share = paths.orthogonalize(
                tf.gather(stack, own), coefficients, dtype
            )
            # With fewer matrices than replicas a gather would move mostly
            # padding. Each then fills its place in a stack, and all are summed.
            self.is_whole.append(stack.shape[0] < paths.devices)
            share = tf.cast(share, step.plan.dtype)
            if self.is_whole[-1]:
                is_own = tf.range(stack.shape[0]) == replica
                share = tf.where(is_own[:, None, None], share, 0)
            shares.append(share)
            return stack

        def work() -> list[Tensor]:
            self.is_whole.clear()
            recording = dataclasses.replace(paths, shared=record)
            step.rehearse(self.store, inputs, decision, recording)
            return shares

        def rest() -> list[Tensor]:
            # Traced after `work`. Run eagerly, it has yet to learn the shapes.
            return [tf.zeros(s.shape, s.dtype) for s in shares or work()]

        decision = step.begin(self.store, inputs)
        return decision, tf.cond(decision.flags["update"], work, rest)

    def _update(
        self, inputs: Any, decision: Any, results: list[Tensor]
    ) -> None:
        pending = iter(results)

        def replay(
            stack: Tensor, coefficients: Coefficients, dtype: str
        ) -> Tensor:
            # A gather between workers has no static shape.
            return tf.reshape(next(pending)[: stack.shape[0]], stack.shape)

        replaying = dataclasses.replace(self.step.paths, shared=replay)
        self.step.finish(self.store, inputs, decision, replaying)
