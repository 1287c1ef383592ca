"""Reads format 2's record of a schedule, `{class name: config}`."""

import json
from typing import Any

import keras
import numpy as np
from keras.optimizers.schedules import LearningRateSchedule

from keras_optim import _checks as checks
from keras_optim._tensors import to_numpy


def schedule_of(
    record: dict[str, Any], ours: LearningRateSchedule | None
) -> LearningRateSchedule | None:
    """The recorded schedule, if it is `ours` or can be made anew."""
    return ours if ours and _describes(record, ours) else _rebuilt(record)


def _rebuilt(record: dict[str, Any]) -> LearningRateSchedule | None:
    """The schedule, if it is one of Keras's or of this package's."""
    ((name, config),) = record.items()
    cls = keras.saving.get_registered_object(f"keras_optim>{name}") or getattr(
        keras.optimizers.schedules, name, None
    )
    if cls is None:
        return None
    try:
        return cls.from_config(
            {key: _with_integers(x) for key, x in config.items()}
        )
    except (TypeError, ValueError):  # A user's class has the same name.
        return None


def _describes(record: dict[str, Any], schedule: LearningRateSchedule) -> bool:
    """Whether the record is that of `schedule`."""
    try:
        ours = json.loads(json.dumps(schedule, default=_described))
    except TypeError:  # It holds a tensor of a traced step.
        return False
    return _includes(record, ours)


def _with_integers(x: Any) -> Any:
    return int(x) if isinstance(x, float) and x.is_integer() else x


def _described(value: Any) -> Any:
    if isinstance(value, LearningRateSchedule):
        try:
            config = dict(value.get_config())
        except NotImplementedError:
            # An attribute that is None has yet to be set by a call.
            attributes = vars(value).items()
            config = {
                k: x for k, x in attributes if k[0] != "_" and x is not None
            }
        config.pop("name", None)
        return {type(value).__name__: config}
    if checks.is_number(value):
        return float(np.float32(value))
    if isinstance(value, np.ndarray) or keras.ops.is_tensor(value):
        return to_numpy(value).tolist()
    return "a callable" if callable(value) else type(value).__name__


def _includes(theirs: Any, ours: Any) -> bool:
    """A schedule that has been called may have gained attributes."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return all(
            k in theirs and _includes(theirs[k], x) for k, x in ours.items()
        )
    return bool(theirs == ours)
