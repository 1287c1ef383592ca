"""One run of each optimizer that needs no tuning, against AdamW's search."""

import functools
import pathlib
from collections.abc import Callable

import jax
import keras
import numpy as np

import keras_optim
from benchmarks import harness
from benchmarks.quality import search
from benchmarks.quality.contenders import CONTENDERS
from benchmarks.quality.runs import SEEDS
from benchmarks.quality.runs import Runs
from benchmarks.quality.runs import kept
from benchmarks.quality.suite import SUITE
from benchmarks.quality.tasks import Task
from benchmarks.quality.trainers import ProdigyTrainer
from benchmarks.quality.trainers import ScheduleFreeTrainer
from benchmarks.quality.trainers import Trainer

TUNED, AUTO, HALF = "AdamW", "AutoMuon", "AutoMuon, half the steps"
_TRIALS, _REACH, _CHECKS = 16, 8, 5


def _schedule_free(task: Task, steps: int) -> Trainer:
    """The settings that won AlgoPerf's self-tuning track."""
    optimizer = keras_optim.ScheduleFreeAdamW(
        0.0025,
        0.9,
        0.99552,
        warmup_steps=round(0.015 * steps),
        weight_decay=0.0812,
    )
    return ScheduleFreeTrainer(task, optimizer)


UNTUNED: dict[str, Callable[[Task, int], Trainer]] = {
    AUTO: lambda task, steps: Trainer(task, keras_optim.AutoMuon()),
    HALF: lambda task, steps: Trainer(
        task, keras_optim.AutoMuon(total_steps=steps)
    ),
    "Adam": lambda task, steps: Trainer(task, keras.optimizers.Adam()),
    "Schedule-Free": _schedule_free,
    "Prodigy": lambda task, steps: ProdigyTrainer(task),
}
RIVALS = ("Schedule-Free", "Prodigy")
"""They meet AutoMuon only on the tasks that it was not tuned on."""


class Race:
    """All that is measured on one task. Results are kept in `folder`."""

    def __init__(self, name: str, folder: pathlib.Path) -> None:
        self.entry, self.folder = SUITE[name], folder / name
        self.task = self.entry.task()
        path = self.folder / f"{TUNED}.json"
        self.runs = Runs(self.task, CONTENDERS[TUNED], path)
        self.trainer = functools.cache(self._trainer)

    def steps_of(self, name: str) -> int:
        return self.entry.steps // (2 if name == HALF else 1)

    def curves(self, name: str) -> list[list[float]]:
        """By seed, the validation loss at evenly spaced points."""
        steps = self.steps_of(name)
        if name == TUNED:
            setting = search.tuned(self.runs, steps, _TRIALS, _REACH)
            return [self.runs.losses(setting, steps, x, _CHECKS) for x in SEEDS]
        checks = _CHECKS if name in (AUTO, HALF) else 1
        # Prodigy's authors advise a cosine without restarts.
        cosine = (1 + np.cos(np.pi * np.arange(steps) / steps)) / 2
        rates = cosine if name == "Prodigy" else None

        def train(seed: int) -> list[float]:
            return self.trainer(name).curve(seed, steps, checks, rates)

        path = self.folder / f"{name}.json"
        return [
            kept(path, [steps, x], functools.partial(train, x)) for x in SEEDS
        ]

    def step_times(self) -> dict[str, float]:
        """The milliseconds of a whole step, timed in turns."""
        count = max(self.entry.steps // 100, 2)
        batches = list(self.trainer(TUNED).batches(count, seed=0))

        def turn(trainer: Trainer) -> Callable[[], None]:
            states = [trainer.start(0)]

            def run() -> None:
                for batch in batches:
                    states[0] = trainer.step(states[0], batch, None)
                jax.block_until_ready(states)

            return run

        def measure() -> dict[str, float]:
            turns = {name: turn(self.trainer(name)) for name in (TUNED, HALF)}
            times = harness.interleave(turns, rounds=5, calls=1)
            return {name: x / len(batches) for name, x in times.items()}

        return kept(self.folder / "times.json", "step", measure)

    def _trainer(self, name: str) -> Trainer:
        if name == TUNED:
            return self.runs.trainer
        return UNTUNED[name](self.task, self.steps_of(name))
