"""Warns of skipped steps, and names the weights that caused them."""

import dataclasses
import operator
import warnings
from typing import Any

import numpy as np

from keras_optim._backends import BACKEND
from keras_optim._state.plan import Counters
from keras_optim._state.plan import Plan
from keras_optim._step.loss_scale import LossScale
from keras_optim._tensors import to_numpy

WRAPPER_SKIPS = (
    "Keras's `LossScaleOptimizer` skips a step whose gradients are not finite, "
    "and halves its scale. It cannot name a weight, as "
    "`keras_optim.LossScaleOptimizer` does around a single optimizer."
)
# A warning comes after this many skips in a row: at the start of a run, later
# in it, and under a loss scale, which needs 15 to fall from its default to 1.
_FIRST_PATIENCE, _PATIENCE, _SCALED_PATIENCE = 3, 10, 16


@dataclasses.dataclass
class _Run:
    """The steps since the last report, load or reset.

    Attributes:
        iterations: The counter of that name at the start.
        skips: `skipped_steps` at the start.
        nonfinite: Each weight's count of unusable gradients at the start.
        eager_calls: The calls of `apply` outside a compiled function.
        last_good: `eager_calls` and `skipped_steps` when a step last counted.
        peek: Reads `skipped_steps` without waiting for the device.
        has_warned: Whether the present streak of skips has had its warning.
    """

    iterations: int = 0
    skips: int = 0
    nonfinite: np.ndarray | int = 0
    eager_calls: int = 0
    last_good: tuple[int, int] | None = None
    peek: Any = None
    has_warned: bool = False


class SkipReporter:
    """Watches the counters of one optimizer.

    Attributes:
        is_wrapped: Whether a wrapper may skip steps that never reach it.
        monitor_has_warned: Whether a monitor has warned during this run.
    """

    def __init__(self, class_name: str, name: str, counters: Counters) -> None:
        self._class_name, self._name = class_name, name
        self._counters, self._run = counters, _Run()
        self.is_wrapped = self.monitor_has_warned = False
        self._has_reported_pending = False

    def reset(self, nonfinite: np.ndarray | int = 0) -> None:
        """Starts a new run at the present values of the counters."""
        calls, skips, _ = map(to_numpy, self._counters)
        self._run = _Run(int(calls), int(skips), nonfinite)
        self.monitor_has_warned = False

    def watch(self, plan: Plan, is_scaled: bool) -> None:
        """Warns of a streak of skips in an eager loop, without waiting."""
        run, counter = self._run, self._counters.skipped_steps
        if BACKEND.is_tracing(counter):
            return
        run.eager_calls += 1
        run.peek = run.peek or BACKEND.peeker()
        if (now := run.peek(counter, run.eager_calls)) is None:
            return
        calls, skips = map(operator.sub, now, run.last_good or (0, run.skips))
        patience = _PATIENCE if run.last_good else _FIRST_PATIENCE
        if calls != skips:
            run.last_good, run.has_warned = now, False
        elif skips >= (_SCALED_PATIENCE if is_scaled else patience):
            if not run.has_warned:
                run.has_warned = True
                cause = culprits(plan, run.nonfinite)
                self.warn(f"has skipped its last {skips} steps", cause)

    def report_run(self, plan: Plan, loss_scale: LossScale | None) -> None:
        """Warns of this run's skips, and starts the next run."""
        run, was_reported = self._run, self.monitor_has_warned
        self.reset(plan.statistics.counts())
        count = self._run.skips - run.skips
        has_moved = self._run.iterations != run.iterations
        # A loss scale finds its level by overflowing now and then, so such
        # skips deserve no warning.
        overflows = np.sum(self._run.nonfinite - run.nonfinite)
        is_usual = has_moved and overflows >= count
        is_usual = loss_scale and is_usual and to_numpy(loss_scale.scale) >= 1
        if count > 0 and not is_usual:
            what = f"skipped {count} step{'s' * (count > 1)} of this run"
            self.warn(what, culprits(plan, run.nonfinite))
        elif self.is_wrapped and not (has_moved or count or was_reported):
            self.warn("got no step of this run", WRAPPER_SKIPS)
        self._report_pending(plan.gradient_accumulation_steps or 1)

    def _report_pending(self, micro_batches: int) -> None:
        pending = self._run.iterations % micro_batches
        if pending and not self._has_reported_pending:
            self._has_reported_pending = True
            self.warn(
                f"ends this run with {pending} of {micro_batches} "
                "micro-batches pending",
                "Their gradients are not in the weights yet. They count "
                "towards the next update if training goes on.",
            )

    def warn(self, what: str, cause: str) -> None:
        warnings.warn(
            f"{self._class_name} {what}. {cause} (Optimizer {self._name!r}.)",
            stacklevel=2,
        )


def culprits(plan: Plan, since: np.ndarray | int) -> str:
    """Why steps were skipped since `plan.statistics.counts()` was `since`."""
    new = plan.statistics.counts() - since
    paths = [
        f"'{p.route.path}'" for p in plan.parameters[::-1] if new[p.index] > 0
    ]
    if not paths:
        return (
            "No gradient was at fault, so it was `skip=`, a row index out of "
            "range, or a hyperparameter that was not finite."
        )
    more = f" and {len(paths) - 4} more" * (len(paths) > 4)
    return (
        "Gradients were not finite, or too large, for these weights, the one "
        f"nearest the output first: {', '.join(paths[:4])}{more}. Look at what "
        "follows the first, and see `optimizer.diagnose()`."
    )
