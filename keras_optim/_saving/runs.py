"""What a file records of its run, to tell resuming from fine-tuning."""

import copy
import math
from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any
from typing import NamedTuple

import numpy as np
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from keras_optim._arguments.settings import number_in
from keras_optim._backends import BACKEND
from keras_optim._migrations import schedules as old_schedules

RATE = "learning_rate"
_CALLABLE = "a callable"
_SAMPLES = 8


class Run(NamedTuple):
    """The record in a file.

    Attributes:
        rule: The name of the optimizer's own rule.
        rates: The learning rate as it was constructed, and (step, rate) pairs
            for every schedule.
        micro_batches: The calls in one update.
        rate: The learning rate that the run had reached, if it is a number.
    """

    rule: str
    rates: dict[str, Any]
    micro_batches: int
    rate: float | None


class Setup(NamedTuple):
    """An optimizer's arguments that decide what saved state means to it.

    Attributes:
        rule: The name of the optimizer's own rule.
        schedules: Each argument that is a schedule, by its name.
        micro_batches: The calls in one update.
        initial_rate: The learning rate as it was constructed, if a number.
        rate: The learning rate now, if it is a number.
        step_dtype: The type of the step that schedules get.
    """

    rule: str
    schedules: Mapping[str, LearningRateSchedule]
    micro_batches: int
    initial_rate: float | None
    rate: float | None
    step_dtype: str

    def record(self, calls: int) -> Run:
        """What to save after that many calls."""
        steps = _sample(calls)
        rates: dict[str, Any] = {RATE: self._constructed_rate()}
        for name, schedule in self.schedules.items():
            rates[name] = list(zip(steps, self._values(schedule, steps)))
        return Run(self.rule, rates, self.micro_batches, self.rate)

    def other_schedules(self, saved: Run, calls: int) -> list[str]:
        """The schedules that do not give the saved run's rates so far."""
        return [
            name
            for name, schedule in self.schedules.items()
            if not self._retraces(schedule, name, saved, calls)
        ]

    def has_rate_of(self, saved: Run) -> bool:
        """Whether our learning rate, which is no schedule, is the saved run's.

        The rate that the run had reached counts too, because `load_model`
        constructs the optimizer with that one.
        """
        theirs, reached = saved.rates.get(RATE), saved.rate
        if isinstance(theirs, list) and theirs:
            reached = theirs[-1][1]
        ours = self._constructed_rate()
        if isinstance(ours, str):
            return ours == theirs
        numbers = (x for x in (theirs, reached) if isinstance(x, float | int))
        return any(_agree([ours], [x]) for x in numbers)

    def has_ended(self, calls: int) -> bool:
        """Whether the rate is a schedule that gives 0 from this call on."""
        if not calls or RATE not in self.schedules:
            return False
        later = [min(calls + 4**k - 1, 2**31 - 1) for k in range(12)]
        return all(
            self._values(self.schedules[RATE], [x]) == [0] for x in later
        )

    def sampled(self, calls: int, name: str, record: Any) -> list[Any]:
        """The pairs of `Run.rates` for an older record of a schedule."""
        schedule = old_schedules.schedule_of(record, self.schedules.get(name))
        if schedule is None:  # No schedule of ours will agree with this.
            return [(0, math.nan)] if calls else []
        return list(zip(_sample(calls), self._values(schedule, _sample(calls))))

    def describe_rate(self) -> str:
        return describe([] if RATE in self.schedules else self.rate)

    def _constructed_rate(self) -> float | str:
        if self.initial_rate is None:
            return _CALLABLE
        return float(np.float32(self.initial_rate))

    def _retraces(
        self, schedule: LearningRateSchedule, name: str, saved: Run, calls: int
    ) -> bool:
        theirs, steps = saved.rates.get(name), _sample(calls)
        if isinstance(theirs, list):
            steps, rates = [x[0] for x in theirs], [x[1] for x in theirs]
        elif isinstance(theirs, float) and _agree(
            [theirs], [saved.rate or 0.0]
        ):
            rates = [theirs] * len(steps)
        else:
            return not calls
        return _agree(self._values(schedule, steps[: len(rates)]), rates)

    def _values(
        self, schedule: LearningRateSchedule, steps: Sequence[int]
    ) -> list[float]:
        """The schedule's rates, or none if it cannot give them on demand."""
        try:
            # A schedule may keep what it returns, so a copy is called.
            probe = copy.copy(schedule)
            with BACKEND.eagerly():
                tensors = [
                    ops.convert_to_tensor(x, self.step_dtype) for x in steps
                ]
                return [number_in(probe(step)) for step in tensors]
        except Exception:
            # An error in the user's schedule must not keep a run from saving.
            return []


def describe(rate: Any) -> str:
    """A learning rate, or its entry in `Run.rates`, for a message."""
    if isinstance(rate, float | int):
        return f"{RATE}={rate:g}"
    return "a schedule" if isinstance(rate, list) else _CALLABLE


def _sample(calls: int) -> list[int]:
    """Steps from the first to the last taken, more of them in the warm-up."""
    if calls < 1:
        return []
    spread = [f(1, calls, _SAMPLES) for f in (np.linspace, np.geomspace)]
    return sorted({round(x) - 1 for x in np.concatenate(spread)})


def _agree(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    """Whether two lists of rates are equal, up to a backend's rounding."""
    peak = max((abs(x) for x in theirs if np.isfinite(x)), default=0.0)
    return len(ours) == len(theirs) and np.allclose(
        ours, theirs, rtol=1e-5, atol=1e-6 * peak, equal_nan=True
    )
