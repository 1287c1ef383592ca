"""The part of an optimizer that reports on its weights and its steps."""

import warnings

from keras_optim._api import summary
from keras_optim._api.saving import Saveable
from keras_optim._api.steps import Steps
from keras_optim._backends import BACKEND
from keras_optim._routing.route import Record
from keras_optim._routing.route import Route
from keras_optim._step.scalars import of_groups
from keras_optim._tensors import to_numpy


class NotBuiltError(ValueError, AttributeError):
    """An `AttributeError` too, since frameworks probe every property."""


class Reporting(Saveable):
    """Reads, and changes nothing."""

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

    def _report_skips(self) -> None:
        total = int(to_numpy(self.skipped_steps))
        count = total - self._reported_skips
        self._keep(_reported_skips=total)
        if count > 0:
            warnings.warn(
                f"{type(self).__name__} skipped {count} "
                f"step{'s' * (count > 1)} of this run, for gradients that were "
                "not finite, a row index out of range, or `skip=`.",
                stacklevel=3,
            )

    def _built_steps(self, what: str) -> Steps:
        if self._steps is None:
            raise NotBuiltError(
                f"`{what}` needs a built optimizer. Train for a step, or call "
                "`optimizer.build(model.trainable_variables)`."
            )
        return self._steps
