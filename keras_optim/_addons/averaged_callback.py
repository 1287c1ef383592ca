"""A callback that validates at the averaged weights, and leaves them."""

import contextlib
from typing import Any

import keras

from keras_optim._addons import finding
from keras_optim._base.optimizer import Optimizer

Logs = dict[str, Any] | None


class AveragedWeights(keras.callbacks.Callback):
    """Validates with the averages, and leaves them in the model after `fit`.

    It serves `ScheduleFreeAdamW` and `use_ema=True`. The model holds the
    averages from the start of validation until training goes on. So other
    callbacks, in any order, see and save the weights that were validated. The
    optimizer's state keeps where training was: with this callback, a later
    `fit` or a loaded checkpoint goes on from there exactly.

    Example:

    >>> averaged = [callbacks.AveragedWeights()]  # For `fit(callbacks=...)`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._swaps = contextlib.ExitStack()
        self._is_fitting = self._is_at_averages = False

    def on_train_begin(self, logs: Logs = None) -> None:
        self._swaps.close()
        self._is_fitting = True
        # TensorFlow builds within the first step, which is too late to move
        # the weights of a loaded run.
        optimizer = self.model.optimizer
        if optimizer and not optimizer.built and self.model.built:
            if any(int(x.iterations) for x in self._optimizers()):
                optimizer.build(self.model.trainable_variables)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._move(to_evaluation=False)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        # Another callback may have run an evaluation within the epoch.
        if self._is_at_averages:
            self._move(to_evaluation=False)

    def on_test_begin(self, logs: Logs = None) -> None:
        self._swaps.close()
        if self._is_fitting:
            self._move(to_evaluation=True)
            return
        for optimizer in self._optimizers():
            self._swaps.enter_context(optimizer.averaged_weights())

    def on_test_end(self, logs: Logs = None) -> None:
        # On JAX, reading `self.model` refills the variables from the trainer.
        self._optimizers()
        self._swaps.close()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._move(to_evaluation=True)

    def on_train_end(self, logs: Logs = None) -> None:
        self._is_fitting = False

    def _move(self, to_evaluation: bool) -> None:
        for optimizer in self._optimizers():
            if averaging := optimizer._handle().averaging:
                averaging.move(to_evaluation)
        self._is_at_averages = to_evaluation

    def _optimizers(self) -> list[Optimizer]:
        found = finding.ours(finding.on_model(self.model))
        if averagers := [x for x in found if x._handle().averaging]:
            return averagers
        raise ValueError(
            "`AveragedWeights` needs a model with a keras_optim optimizer that "
            "averages: `ScheduleFreeAdamW`, or any with `use_ema=True`."
        )
