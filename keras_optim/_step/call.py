"""The records that the phases of a step hand on."""

from typing import Any
from typing import NamedTuple

from keras_optim._types import Scalar
from keras_optim._types import Tensor


class Call(NamedTuple):
    """The inputs of one call of `apply`.

    Attributes:
        gradients: A `Gradient` or `SparseRows` by the weight's index, already
            summed over the replicas.
        values: The optimizer's hyperparameters.
        skip: Whether the caller wants the step skipped.
        has_bad_index: Whether a sparse gradient lists a row that its table
            does not have.
    """

    gradients: dict[int, Any]
    values: dict[str, Scalar]
    skip: Tensor | None
    has_bad_index: Scalar | None


class Opened(NamedTuple):
    """A call whose scalars have been worked out.

    Attributes:
        gradients: A `Gradient` by the weight's index.
        values: The optimizer's hyperparameters.
        calls: The number of unskipped calls, this one included.
        step: The number of updates, this one included.
        scale: The factor that turns a raw gradient into the one to clip.
        hypers: Each recipe's hyperparameters, with its clock advanced.
    """

    gradients: dict[int, Any]
    values: dict[str, Scalar]
    calls: Tensor
    step: Tensor
    scale: Scalar
    hypers: dict[str, dict[str, Scalar]]


class Decision(NamedTuple):
    """What a call does.

    Each flag is a boolean tensor, or a boolean where the store could read it.
    It is None if this optimizer never does such a thing.

    Attributes:
        counts: The call is not skipped.
        updates: The call completes an update.
        averages: The average moves after that update.
        overwrites: The weights then become the average.
        passes_over: The call is skipped because a schedule is not finite.
    """

    counts: Scalar
    updates: Scalar
    averages: Scalar | None
    overwrites: Scalar | None
    passes_over: Scalar | None


class Clipping(NamedTuple):
    """What is known once all gradients of an update have been measured.

    Attributes:
        norm: The norm of all of them together.
        factor: What `global_clipnorm` multiplies them by, if it is on.
    """

    norm: Tensor
    factor: Scalar | None
