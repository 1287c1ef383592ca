"""Training runs of one contender on one task, which are kept in a file."""

import functools
import json
import pathlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from benchmarks import harness
from benchmarks.quality.contenders import Contender
from benchmarks.quality.contenders import Setting
from benchmarks.quality.tasks import Task
from benchmarks.quality.trainers import Trainer
from examples import byte_model

SEEDS = (1, 2, 3)
"""For the results. The search has seed 0 to itself."""


def kept(path: pathlib.Path, key: Any, measure: Callable[[], Any]) -> Any:
    """What the file holds under `key`. If nothing, it is measured and added."""
    results = json.loads(path.read_text()) if path.exists() else {}
    key = json.dumps(key)
    if key not in results:
        results[key] = measure()
        print(path.parent.name, path.stem, key, results[key], flush=True)
        harness.write_json(path, results)
    return results[key]


class Runs:
    """All runs share one compiled step, as hyperparameters are variables."""

    def __init__(
        self, task: Task, contender: Contender, path: pathlib.Path
    ) -> None:
        self.task, self.contender, self.path = task, contender, path

    def losses(
        self, setting: Setting, steps: int, seed: int, checks: int = 1
    ) -> list[float]:
        """The validation loss at `checks` evenly spaced points of one run."""

        def train() -> list[float]:
            for name, x in self.contender.arguments(setting, steps).items():
                setattr(self.trainer.optimizer, name, x)
            rates = _shape_of_schedule(steps) * np.float32(setting.rate)
            return self.trainer.curve(seed, steps, checks, rates)

        return kept(self.path, [*setting, steps, seed, checks], train)

    def trainer_with(self, **arguments: Any) -> Trainer:
        """Every optimizer gets this clipping, and decays the same weights."""
        optimizer = self.contender.make(global_clipnorm=1.0, **arguments)
        names = {x.name for x in self.task.model(0).trainable_weights}
        vectors = sorted(names & {"bias", "gamma", "beta"})
        optimizer.exclude_from_weight_decay(var_names=vectors)
        return Trainer(self.task, optimizer)

    @functools.cached_property
    def trainer(self) -> Trainer:
        return self.trainer_with(weight_decay=0.1)


@functools.cache
def _shape_of_schedule(steps: int) -> np.ndarray:
    schedule = byte_model.schedule(1.0, steps)
    rates = keras.ops.vectorized_map(schedule, keras.ops.arange(steps))
    return keras.ops.convert_to_numpy(rates)
