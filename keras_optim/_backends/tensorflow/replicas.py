"""TensorFlow under `tf.distribute`: every replica runs the step on its copy."""

import contextlib
from collections.abc import Container
from collections.abc import Iterator
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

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


def mirror(variables: Sequence[Variable]) -> None:
    """Copies the first replica's values to the other replicas.

    Outside a strategy, a step updates only the first copy of each variable.
    """
    for first, *others in map(copies, variables):
        for copy in others:
            copy.assign(first.read_value())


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
    gradients: dict[int, Any], skip: Tensor | None, maxima: Container[int]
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
        i: g
        for i, g in gradients.items()
        if not (isinstance(g, SparseRows) or i in maxima)
    }
    # Sums of 16-bit gradients would round, or overflow.
    addends = [
        tf.cast(g, "float32") if g.dtype.size < 4 else g for g in dense.values()
    ]
    votes = [] if skip is None else [tf.cast(skip, "float32")]
    sums = context.all_reduce("SUM", addends + votes) if addends + votes else []
    summed = dict(zip(dense, sums))
    for i in sorted(gradients.keys() - dense.keys()):
        own = gradients[i]
        if i in maxima:
            largest = tf.reduce_max(context.all_gather(own[None], axis=0), 0)
            summed[i] = tf.reshape(largest, own.shape)
        else:
            summed[i] = SparseRows(*context.all_gather(list(own), axis=0))
    return {i: summed[i] for i in gradients}, sums[-1] > 0 if votes else None
