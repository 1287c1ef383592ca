"""The part of an optimizer that reports on its weights and its steps."""

import operator
import warnings
from typing import Any

from keras_optim._backends import BACKEND
from keras_optim._base import diagnosis
from keras_optim._base import summary
from keras_optim._base.configs import Seen
from keras_optim._base.saving import Saveable
from keras_optim._base.steps import Steps
from keras_optim._routing.route import Record
from keras_optim._routing.route import Route
from keras_optim._step.scalars import of_groups
from keras_optim._tensors import to_numpy

WRAPPER_SKIPS = (
    "Keras's `LossScaleOptimizer` skips a step whose gradients are not finite, "
    "and halves its scale. To learn which weights are at fault, compile with "
    "`keras_optim.LossScaleOptimizer(optimizer)`."
)
# Skips in a row before a warning: from the start, later, and under a loss
# scale, which takes 15 to fall from its default to 1.
_FIRST_PATIENCE, _PATIENCE, _SCALED_PATIENCE = 3, 10, 16


class NotBuiltError(ValueError, AttributeError):
    """An `AttributeError` too, since frameworks probe every property."""


class Reporting(Saveable):
    """Tells what the routing is, and what the steps have met."""

    @property
    def routing(self) -> list[Record]:
        """Once built, a record per variable, in order.

        Each has `path`, `rule`, `matrices`, `learning_rate_scale` and `reason`.
        """
        routes = [p.route for p in self._built_steps("routing").plan.parameters]
        return [
            Record(
                route.path,
                route.rule,
                route.view.matrices,
                self._rate_scale(route),
                route.reason,
            )
            for route in routes
        ]

    def summary(self) -> None:
        """Prints the routing, the state per rule, and the fast path in use.

        Example:

        >>> optimizer = Muon()
        >>> optimizer.build([keras.Variable(np.eye(4, dtype="float32"))])
        >>> optimizer.summary()  # doctest: +ELLIPSIS
        Optimizer: ...
        """
        steps = self._built_steps("summary()")
        path = BACKEND.entry_point(steps.describe)()
        summary.show(self.name, steps.plan.parameters, self.routing, path)

    def diagnose(self) -> diagnosis.Diagnosis:
        """A record for each weight. It prints as a table, the worst first.

        Each has `path`, `rule`, `gradient_norm` (at the last call, after
        scaling and before clipping), `weight_norm`, and `nonfinite_steps`
        (since build, loading or a reset).

        Example:

        >>> optimizer, weight = SGD(), keras.Variable([3.0, 4.0])
        >>> optimizer.apply([keras.ops.zeros((2,))], [weight])
        >>> optimizer.diagnose()[0].weight_norm
        5.0
        """
        return diagnosis.of(self._built_steps("diagnose()").plan)

    def _rate_scale(self, route: Route) -> float:
        """A weight's learning rate over the optimizer's, for display."""
        values = {
            name: 1.0 if source.is_function else source.constant("float64")
            for name, source in self._settings.sources().items()
        }
        scale = of_groups(
            values,
            route.rate_groups,
            "learning_rate_scale",
            route.learning_rate_scale,
            "float64",
        )
        return self.hosted_rates(route.rule, values | {"learning_rate": scale})[
            0
        ]

    def _watch(self) -> None:
        """Warns of a streak of skips in an eager loop, without waiting."""
        seen, steps = self._seen, self._built_steps("apply()")
        if BACKEND.is_tracing(self.skipped_steps):
            return
        seen.eager_calls += 1
        seen.peek = seen.peek or BACKEND.peeker()
        if (now := seen.peek(self.skipped_steps, seen.eager_calls)) is None:
            return
        calls, skips = map(operator.sub, now, seen.streak or (0, seen.skips))
        patience = _PATIENCE if seen.streak else _FIRST_PATIENCE
        if calls != skips:
            seen.streak, seen.has_warned = now, False
        elif skips >= (_SCALED_PATIENCE if steps.loss_scale else patience):
            if not seen.has_warned:
                seen.has_warned = True
                self._warn(
                    f"has skipped its last {skips} steps", self._culprits()
                )

    def _report_run(self) -> None:
        """Warns of the skips since the last report."""
        seen, steps = self._seen, self._built_steps("summary()")
        calls, skips, _ = map(to_numpy, self._counters())
        count, has_moved = int(skips) - seen.skips, calls != seen.iterations
        scaled, cause = steps.latest_loss_scale, self._culprits()
        counts = steps.plan.statistics.counts()
        self._keep(_seen=Seen(int(calls), int(skips), counts))
        # A loss scale finds its level by overflowing now and then.
        is_usual = scaled and has_moved and to_numpy(scaled.scale) >= 1
        if count > 0 and not is_usual:
            self._warn(
                f"skipped {count} step{'s' * (count > 1)} of this run", cause
            )
        elif self._setup.is_wrapped and not (
            has_moved or count or seen.is_told
        ):
            self._warn("got no step of this run", WRAPPER_SKIPS)

    def _culprits(self, since: Any = None) -> str:
        """Why steps were skipped, since the counts of the last report."""
        plan = self._built_steps("diagnose()").plan
        new = plan.statistics.counts() - (
            self._seen.nonfinite if since is None else since
        )
        paths = [
            f"'{p.route.path}'"
            for p in plan.parameters[::-1]
            if new[p.index] > 0
        ]
        if not paths:
            return (
                "No gradient was at fault, so it was `skip=`, a row index out "
                "of range, or a hyperparameter that was not finite."
            )
        more = f" and {len(paths) - 4} more" * (len(paths) > 4)
        return (
            "Gradients were not finite, or too large, for these weights, the "
            f"one nearest the output first: {', '.join(paths[:4])}{more}. Look "
            "at what follows the first, and see `optimizer.diagnose()`."
        )

    def _warn(self, what: str, cause: str) -> None:
        name = type(self).__name__
        warnings.warn(
            f"{name} {what}. {cause} (Optimizer {self.name!r}.)", stacklevel=2
        )

    def _built_steps(self, what: str) -> Steps:
        if self._steps is None:
            raise NotBuiltError(
                f"`{what}` needs a built optimizer. Train for a step, or call "
                "`optimizer.build(model.trainable_variables)`."
            )
        return self._steps
