"""A callback that puts the optimizer's vital signs into the logs."""

from typing import Any

import keras

from keras_optim._api.optimizer import Optimizer
from keras_optim._tensors import to_numpy


class OptimizerMonitor(keras.callbacks.Callback):
    """Adds `gradient_norm`, `skipped_steps` and `learning_rate` to the logs.

    `gradient_norm` is the global norm at the latest update, after scaling and
    accumulation and before clipping. Callbacks run in order, so list this one
    before `CSVLogger` and `TensorBoard`.

    Example:

    >>> monitors = [callbacks.OptimizerMonitor()]  # For `fit(callbacks=...)`.
    """

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        self._optimizer()

    def on_train_batch_end(
        self, batch: int, logs: dict[str, Any] | None = None
    ) -> None:
        self._add_to(logs, ends_epoch=False)

    def on_epoch_end(
        self, epoch: int, logs: dict[str, Any] | None = None
    ) -> None:
        self._add_to(logs, ends_epoch=True)

    def _add_to(self, logs: dict[str, Any] | None, ends_epoch: bool) -> None:
        if logs is not None:
            optimizer = self._optimizer()
            logs["gradient_norm"] = float(to_numpy(optimizer._gradient_norm))
            logs["skipped_steps"] = int(to_numpy(optimizer.skipped_steps))
            # Run eagerly, a schedule can take longer than a training step.
            source = optimizer._settings.values["learning_rate"]
            if ends_epoch or not source.is_function:
                rate = keras.ops.convert_to_tensor(optimizer.learning_rate)
                logs["learning_rate"] = float(to_numpy(rate).item())

    def _optimizer(self) -> Optimizer:
        optimizer = self.model.optimizer
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        if not isinstance(optimizer, Optimizer):
            raise ValueError(
                "`OptimizerMonitor` needs a model that is compiled with a "
                f"keras_optim optimizer. Received: optimizer={optimizer!r}"
            )
        return optimizer
