"""A callback that validates at the averaged weights, and leaves them."""

import contextlib
from typing import Any

import keras

from keras_optim._addons import finding
from keras_optim._base.averaging import Averaging
from keras_optim._base.optimizer import Optimizer

Logs = dict[str, Any] | None


class AveragedWeights(keras.callbacks.Callback):
    """Validates with the averages, and leaves them in the model after `fit`.

    It serves `ScheduleFreeAdamW` and `use_ema=True`. A later `fit` with this
    callback goes on from where training was. Under `ScheduleFreeAdamW` the
    model holds the averages between epochs too, so callbacks listed after this
    one see and save them, and such a file resumes. Under `use_ema`, where
    training was is kept in memory only.

    Example:

    >>> averaged = [callbacks.AveragedWeights()]  # For `fit(callbacks=...)`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._swaps = contextlib.ExitStack()

    def on_train_begin(self, logs: Logs = None) -> None:
        self._swaps.close()
        for averaging in self._averagings():
            averaging.restore_training_weights()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        for averaging in self._averagings():
            averaging.move(to_evaluation=False)

    def on_test_begin(self, logs: Logs = None) -> None:
        self._swaps.close()
        for optimizer in self._optimizers():
            self._swaps.enter_context(optimizer.averaged_weights())

    def on_test_end(self, logs: Logs = None) -> None:
        # On JAX, reading `self.model` refills the variables from the trainer.
        self._optimizers()
        self._swaps.close()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        for averaging in self._averagings():
            averaging.move(to_evaluation=True)
            # Any epoch may turn out to be the last.
            averaging.keep_training_weights()

    def _averagings(self) -> list[Averaging]:
        found = [x._handle().averaging for x in self._optimizers()]
        return [averaging for averaging in found if averaging]

    def _optimizers(self) -> list[Optimizer]:
        found = finding.ours(finding.on_model(self.model))
        if averagers := [x for x in found if x._handle().averaging]:
            return averagers
        raise ValueError(
            "`AveragedWeights` needs a model with a keras_optim optimizer that "
            "averages: `ScheduleFreeAdamW`, or any with `use_ema=True`."
        )
