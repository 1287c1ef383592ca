"""What a file records of its run, to tell resuming from fine-tuning."""

import json
from collections.abc import Mapping
from typing import Any
from typing import NamedTuple

import keras
import numpy as np

from keras_optim import _checks as checks
from keras_optim._tensors import to_numpy

_Schedule = keras.optimizers.schedules.LearningRateSchedule


class Run(NamedTuple):
    """The arguments that decide what saved state means.

    Attributes:
        rule: The optimizer's own.
        rates: The learning rate as it was constructed, and every schedule.
        micro_batches: The calls in one update.
        rate: The learning rate now, if it is a number.
    """

    rule: str
    rates: dict[str, Any]
    micro_batches: int
    rate: float | None

    def resumes(self, saved: "Run") -> bool:
        """`load_model` constructs with the rate that the run had reached."""
        reached = saved.rates | rates_of({"learning_rate": saved.rate})
        return self.rates in (saved.rates, reached)

    @property
    def schedules(self) -> dict[str, Any]:
        return {k: x for k, x in self.rates.items() if isinstance(x, dict)}

    def __str__(self) -> str:
        return ", ".join(
            f"{k}={x:g}" if isinstance(x, float) else f"{k}={x}"
            for k, x in self.rates.items()
        )


def rates_of(given: Mapping[str, Any]) -> dict[str, Any]:
    """The learning rate and the schedules among `given`, as JSON holds them."""
    rates = {
        name: _described(value)
        for name, value in given.items()
        if isinstance(value, _Schedule)
        or (name == "learning_rate" and value is not None)
    }
    return json.loads(json.dumps(rates, default=_described))


def _described(value: Any) -> Any:
    if isinstance(value, _Schedule):
        try:
            config = dict(value.get_config())
        except NotImplementedError:
            config = {k: x for k, x in vars(value).items() if k[0] != "_"}
        config.pop("name", None)
        return {type(value).__name__: config}
    if checks.is_number(value):
        return float(np.float32(value))
    if isinstance(value, np.ndarray) or keras.ops.is_tensor(value):
        return to_numpy(value).tolist()
    return "a callable" if callable(value) else type(value).__name__
