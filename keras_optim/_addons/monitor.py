"""A callback that logs the optimizers' vital signs, and warns of trouble."""

import collections
import math
import os
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_optim import _checks as checks
from keras_optim._addons import finding
from keras_optim._addons import plots
from keras_optim._addons.wrapper import is_part_of_the_step
from keras_optim._backends import BACKEND
from keras_optim._base import diagnosis
from keras_optim._base.handle import Handle
from keras_optim._base.optimizer import Optimizer
from keras_optim._base.skips import WRAPPER_SKIPS
from keras_optim._base.skips import culprits
from keras_optim._compat import internals
from keras_optim._tensors import to_numpy

Logs = dict[str, Any] | None


class OptimizerMonitor(keras.callbacks.Callback):
    """Adds `gradient_norm`, `skipped_steps` and `learning_rate` to the logs.

    `gradient_norm` is the global norm at the latest update, after scaling and
    accumulation and before clipping, or that of a call that was skipped. A
    wrapper's `loss_scale` is logged too. With several optimizers, each key
    starts with the optimizer's name. At the first skip, it warns and names the
    weights.

    Callbacks run in order, so list this one before `CSVLogger` and
    `TensorBoard`. It waits for the device after each batch.

    Args:
        optimizer: One or a list. `None` finds those of this package among the
            model's attributes, wrapped or not.
        per_layer: Whether to record each weight's `gradient_norm/<path>` and
            `update_ratio/<path>` after each epoch. The latter is the norm of
            its move in that epoch over its norm before.
        max_consecutive_skips: After so many skips in a row, it stops training
            and says why.

    Attributes:
        layers: Under `per_layer`, for each of the two measures and each path,
            the values by epoch.

    Example:

    >>> monitors = [callbacks.OptimizerMonitor()]  # For `fit(callbacks=...)`.
    """

    def __init__(
        self,
        optimizer: Any = None,
        per_layer: bool = False,
        max_consecutive_skips: int | None = None,
    ) -> None:
        super().__init__()
        given = (
            optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        )
        self._given = [x for each in given for x in internals.unwrapped(each)]
        if optimizer is not None and not finding.ours(self._given):
            raise checks.invalid(
                "optimizer", "a keras_optim optimizer", optimizer
            )
        self.per_layer = checks.flag("per_layer", per_layer)
        self.max_consecutive_skips = checks.optional(checks.integer(1))(
            "max_consecutive_skips", max_consecutive_skips
        )
        self.layers: dict[str, dict[str, list[float]]] = {}
        self._watches: list[_Watch] = []
        self._batch = -1

    def on_train_begin(self, logs: Logs = None) -> None:
        everything = self._given + finding.on_model(self.model)
        if not (ours := finding.ours(self._given or everything)):
            raise ValueError(
                "`OptimizerMonitor` needs a model with a keras_optim "
                "optimizer, or `optimizer=`. Received: "
                f"optimizer={getattr(self.model, 'optimizer', None)!r}"
            )
        names = _distinct([optimizer.name for optimizer in ours])
        self._watches = [
            _Watch(optimizer, everything, f"{name}_" * (len(ours) > 1))
            for optimizer, name in zip(ours, names)
        ]

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._batch = -1
        if self.per_layer:
            self._before = {
                id(w): np.array(BACKEND.to_host(w))
                for w in self.model.trainable_variables
            }

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        model, batches, self._batch = self.model, batch - self._batch, batch
        for watch in self._watches:
            watch.update(batches)
            if logs is not None:
                logs.update(watch.logs(ends_epoch=False))
            if watch.streak >= (self.max_consecutive_skips or math.inf):
                model.stop_training = True
                watch.warn(
                    f"skipped {watch.streak} steps in a row, so training stops"
                )

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        new: dict[str, Any] = {}
        for watch in self._watches:
            new |= watch.logs(ends_epoch=True)
            if watch.is_scaled and watch.streak > self._batch >= 0:
                watch.warn_once("has skipped every step of this epoch")
        if self.per_layer:
            new |= self._by_layer()
        if logs is not None:
            logs.update(new)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draws what `per_layer` has recorded, and returns matplotlib's figure.

        Args:
            path: Where to save it, if anywhere.
        """
        if not self.layers:
            raise ValueError(
                "There is nothing to plot. Train for an epoch with "
                "`OptimizerMonitor(per_layer=True)`."
            )
        figure = plots.by_layer(self.layers)
        if path is not None:
            figure.savefig(path)
        return figure

    def _by_layer(self) -> dict[str, float]:
        plans = [watch.handle.plan for watch in self._watches]
        weights = [
            (p, norm)
            for plan in plans
            if plan is not None
            for p, norm in zip(plan.parameters, plan.statistics.norms())
        ]
        paths, logs = _distinct([p.route.path for p, _ in weights]), {}
        for path, (parameter, norm) in zip(paths, weights):
            now = BACKEND.to_host(parameter.weight).astype("float64")
            before = self._before.get(id(parameter.weight), now)
            # A weight that starts at 0 is measured against where it ends.
            size = diagnosis.norm_of(before) or diagnosis.norm_of(now) or 1
            ratio = diagnosis.norm_of(now - before) / size
            for name, value in (
                ("gradient_norm", norm),
                ("update_ratio", ratio),
            ):
                series = self.layers.setdefault(name, {}).setdefault(path, [])
                series.append(float(value))
                logs[f"{name}/{path}"] = float(value)
        self._before = {}
        return logs


class _Watch:
    """One optimizer during one `fit`.

    Attributes:
        streak: How many steps in a row have been skipped, up to now.
        wrapper_skips: Whether a wrapper skips steps before they reach the
            optimizer, which then cannot count them.
    """

    def __init__(
        self, optimizer: Optimizer, everything: list[Any], prefix: str
    ) -> None:
        self.optimizer, self.prefix = optimizer, prefix
        wrappers = [
            x
            for x in everything
            if isinstance(x, keras.optimizers.LossScaleOptimizer)
            if any(inner is optimizer for inner in internals.unwrapped(x))
        ]
        self.wrapper = wrappers[0] if wrappers else None
        self.is_scaled = self.wrapper is not None
        self.wrapper_skips = self.is_scaled and not (
            self.wrapper is not None
            and is_part_of_the_step(self.wrapper)
            and self.wrapper.inner_optimizer is optimizer
        )
        self.streak, self.has_warned = 0, False
        self.calls, self.skips, self.norm = self._counters()
        plan = self.handle.plan
        self.nonfinite = plan.statistics.counts() if plan else 0

    @property
    def handle(self) -> Handle:
        """It is fetched each time, as `fit` may build the optimizer late."""
        return self.optimizer._handle()

    def update(self, batches: int) -> None:
        calls, skips, self.norm = self._counters()
        new, has_moved = skips - self.skips, calls != self.calls
        # A call that is skipped for a schedule's value still advances
        # `iterations` by one update. That must not count as progress.
        period = self.optimizer.gradient_accumulation_steps or 1
        has_moved &= not (new >= batches and calls - self.calls == new * period)
        self.calls, self.skips = calls, skips
        self.streak = (
            0
            if has_moved
            else self.streak + (batches if self.wrapper_skips else new)
        )
        if new and (plan := self.handle.plan):
            norm = float(np.linalg.norm(plan.statistics.norms()))
            self.norm = self.norm if has_moved and math.isfinite(norm) else norm
        elif self.wrapper_skips and not has_moved:
            self.norm = math.nan
        if not self.is_scaled and new:
            self.warn_once("has skipped a step")
        elif self.is_scaled and self.streak > 1 and self._scale() < 1:
            self.warn_once(f"has skipped its last {self.streak} steps")

    def logs(self, ends_epoch: bool) -> dict[str, Any]:
        optimizer = self.optimizer
        logs = {"gradient_norm": self.norm, "skipped_steps": self.skips}
        # A schedule is logged only once an epoch, because running it eagerly
        # can take longer than a training step.
        if ends_epoch or not self.handle.has_rate_function:
            rate = keras.ops.convert_to_tensor(optimizer.learning_rate)
            logs["learning_rate"] = float(to_numpy(rate).item())
        if self.is_scaled:
            logs["loss_scale"] = self._scale()
        return {self.prefix + key: value for key, value in logs.items()}

    def warn(self, what: str) -> None:
        handle = self.handle
        self.has_warned = handle.skips.monitor_has_warned = True
        if self.is_scaled:
            what += f", and its loss scale has collapsed to {self._scale():g}"
        cause = (
            WRAPPER_SKIPS
            if self.wrapper_skips or handle.plan is None
            else culprits(handle.plan, self.nonfinite)
        )
        handle.skips.warn(what, cause)

    def warn_once(self, what: str) -> None:
        if not self.has_warned:
            self.warn(what)

    def _scale(self) -> float:
        assert self.wrapper is not None
        if not self.wrapper.built:
            return float(self.wrapper.initial_scale)
        return float(to_numpy(self.wrapper.dynamic_scale))

    def _counters(self) -> tuple[int, int, float]:
        calls, skips, norm = map(to_numpy, self.handle.counters)
        return int(calls), int(skips), float(norm)


def _distinct(names: Sequence[str]) -> list[str]:
    """Appends a number to each name that repeats an earlier one."""
    seen: collections.Counter[str] = collections.Counter()
    result = []
    for name in names:
        seen[name] += 1
        result.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return result
