"""Which contenders meet on which task, and what is recorded of each."""

import functools
import pathlib
from collections.abc import Callable
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchmarks import harness
from benchmarks.quality import search
from benchmarks.quality import tasks
from benchmarks.quality.contenders import CONTENDERS
from benchmarks.quality.contenders import Setting
from benchmarks.quality.runs import SEEDS
from benchmarks.quality.runs import Runs
from examples import byte_model

_CHECKS = 10
FULL_STEPS, _FULL_TRIALS = 800, 16
"""The AdamW run that shorter ones try to match, and its longer search."""


class Race(NamedTuple):
    title: str
    task: Callable[[], tasks.Task]
    steps: int
    trials: int
    contenders: Sequence[str]


RACES = {
    "transformer": Race(
        "Transformer, 137,000 weights",
        tasks.transformer,
        320,
        10,
        [name for name in CONTENDERS if "256" not in name],
    ),
    "cnn": Race(
        "CNN, 48,000 weights",
        tasks.cnn,
        400,
        10,
        ["AdamW", "Muon", "SOAP", "SOAPMuon"],
    ),
    "large_transformer": Race(
        "Transformer, 2.5 million weights",
        tasks.large_transformer,
        120,
        6,
        ["AdamW", "Muon", "SOAPMuon, sides to 256"],
    ),
    "lora": Race("LoRA on DistilGPT2", tasks.lora, 60, 8, ["AdamW", "Muon"]),
}


class Entry:
    """A contender with the setting that its search found."""

    def __init__(
        self, race: str, name: str, folder: pathlib.Path, is_full: bool = False
    ) -> None:
        self.name = name
        self.steps = FULL_STEPS if is_full else RACES[race].steps
        trials = _FULL_TRIALS if is_full else RACES[race].trials
        path = folder / race / f"{name}.json"
        self.runs = Runs(_task(race), CONTENDERS[name], path)
        self.setting: Setting = search.tuned(self.runs, self.steps, trials)
        self.curves = self.curves_of(self.steps)

    def curves_of(self, steps: int) -> np.ndarray:
        """By seed. A run of any length has a whole schedule of its own."""
        return np.array(
            [
                self.runs.losses(self.setting, steps, seed, _CHECKS)
                for seed in SEEDS
            ]
        )

    def steps_to(self, loss: float) -> int:
        """The shortest run, in twentieths of `FULL_STEPS`, that ends that low.

        If none does, it is the longest.
        """
        for steps in range(self.steps, FULL_STEPS + 1, FULL_STEPS // 20):
            if self.curves_of(steps)[:, -1].mean() <= loss:
                return steps
        return FULL_STEPS


def step_times(entries: Sequence[Entry], batches: int = 10) -> dict[str, float]:
    """The milliseconds of a whole step in `fit`, timed in turns."""
    fits = {}
    for entry in entries:
        runs, setting = entry.runs, entry.setting
        model = runs.trainer_with(
            learning_rate=byte_model.schedule(setting.rate, entry.steps),
            **runs.contender.arguments(setting, entry.steps),
        ).model
        size = runs.task.batch_size
        data = runs.task.examples(batches * size, 0)
        fits[entry.name] = functools.partial(model.fit, *data, size, verbose=0)
    times = harness.interleave(fits, rounds=3, calls=1)
    return {name: time / batches for name, time in times.items()}


@functools.cache
def _task(race: str) -> tasks.Task:
    return RACES[race].task()
