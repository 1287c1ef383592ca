"""The record that the phases of a step hand on."""

from typing import Any
from typing import NamedTuple

from keras_optim._types import Scalar
from keras_optim._types import Tensor


class Call(NamedTuple):
    """One call of `apply`: its inputs, and what each phase has worked out.

    A flag is a boolean tensor, or a boolean where the store could read it.
    """

    # The inputs.
    gradients: dict[int, Any]
    """A `Gradient` or `SparseRows` by weight's index, summed over replicas."""
    values: dict[str, Scalar]
    """The optimizer's hyperparameters."""
    skip: Tensor | None = None
    """The caller's veto."""
    has_bad_index: Scalar | None = None
    """Whether a sparse gradient lists a row that does not exist."""

    # From `open`.
    calls: Tensor = None
    """Counts the unskipped calls, with this one."""
    step: Tensor = None
    """Counts the updates, with this one."""
    scale: Scalar = None
    """Turns a raw gradient into the one that is clipped."""
    hypers: dict[str, dict[str, Scalar]] = {}
    """Each recipe's hyperparameters, with its clock advanced."""

    # From `reduce`.
    norms: Tensor = None
    """The norm of each scaled gradient."""

    # From `decide`: flags.
    counts: Scalar = None
    """The call is not skipped."""
    passes_over: Scalar | None = None
    """It is skipped for a schedule's value, which it then leaves behind."""
    updates: Scalar = None
    """It also completes an update."""
    averages: Scalar | None = None
    """The average moves after that update."""
    overwrites: Scalar | None = None
    """The weights then become the average."""

    # From `clip`.
    norm: Tensor | None = None
    """The norm of all gradients of the update."""
    clip_factor: Scalar | None = None
    """The factor of all weights, under `global_clipnorm`."""
