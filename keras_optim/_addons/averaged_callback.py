"""A callback that validates at the averaged weights, and leaves them."""

import contextlib
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_optim._addons import finding
from keras_optim._backends import BACKEND
from keras_optim._base import averaging
from keras_optim._base import building
from keras_optim._base.optimizer import Optimizer
from keras_optim._state.keys import AVERAGE
from keras_optim._state.parameter import Parameter
from keras_optim._tensors import cast
from keras_optim._tensors import to_numpy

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
        store = BACKEND.store()
        for optimizer in self._optimizers():
            left_off, optimizer._setup.left_off = optimizer._setup.left_off, {}
            for p in _parameters(optimizer) if left_off else ():
                average = cast(store.read(p.state[AVERAGE]), p.dtype)
                # A weight that has been set or trained since then stays.
                is_unchanged = ops.all(store.read(p.weight) == average)
                if p.index in left_off and is_unchanged:
                    BACKEND.assign(p.weight, left_off[p.index])

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._move(to_evaluation=False)

    def on_test_begin(self, logs: Logs = None) -> None:
        self._swaps.close()
        for optimizer in self._optimizers():
            self._swaps.enter_context(optimizer.averaged_weights())

    def on_test_end(self, logs: Logs = None) -> None:
        self._optimizers()  # On JAX, this brings the variables back.
        self._swaps.close()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._move(to_evaluation=True)
        for optimizer in self._optimizers():
            if optimizer.use_ema:  # Any epoch may turn out to be the last.
                optimizer._setup.left_off = {
                    p.index: np.array(to_numpy(p.weight))
                    for p in _parameters(optimizer)
                }

    def _move(self, to_evaluation: bool) -> None:
        for optimizer in self._optimizers():
            if (steps := optimizer._steps) and not optimizer.use_ema:
                with building.precision(steps.plan.dtype):
                    averaging.move(
                        BACKEND.store(),
                        steps.plan,
                        steps.values(),
                        to_evaluation,
                    )

    def _optimizers(self) -> list[Optimizer]:
        found = finding.ours(finding.on_model(self.model))
        if averagers := [x for x in found if x._averages()]:
            return averagers
        raise ValueError(
            "`AveragedWeights` needs a model with a keras_optim optimizer that "
            "averages: `ScheduleFreeAdamW`, or any with `use_ema=True`."
        )


def _parameters(optimizer: Optimizer) -> list[Parameter]:
    parameters = optimizer._steps.plan.parameters if optimizer._steps else []
    return [p for p in parameters if not p.is_frozen]
