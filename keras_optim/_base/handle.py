"""The interface between an optimizer and the add-ons."""

from collections.abc import Callable
from collections.abc import Sequence
from typing import Any
from typing import NamedTuple

from keras_optim._base.averaging import Averaging
from keras_optim._base.lifecycle import Lifecycle
from keras_optim._base.skips import SkipReporter
from keras_optim._state.plan import Counters
from keras_optim._state.plan import Plan
from keras_optim._step.loss_scale import LossScale
from keras_optim._types import Variable


class Handle(NamedTuple):
    """What `Optimizer._handle()` returns. A build makes it out of date.

    Attributes:
        rule_name: The name of the optimizer's own rule.
        plan: None before build.
        counters: The counts of calls and skips, and the latest gradient norm.
        has_rate_function: Whether the rate is a schedule or a callable.
        skips: Warns of skipped steps.
        averaging: None if the optimizer does not average.
        lifecycle: Builds, loads and keeps up the optimizer's state.
        step: `apply`, with the arguments `(grads, weights, skip, loss_scale)`.
    """

    rule_name: str
    plan: Plan | None
    counters: Counters
    has_rate_function: bool
    skips: SkipReporter
    averaging: Averaging | None
    lifecycle: Lifecycle
    step: Callable[[Sequence[Any], Sequence[Variable], Any, LossScale], None]
