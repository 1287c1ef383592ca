"""Training runs of one contender on one task, which are kept in a file."""

import functools
import json
import pathlib
from typing import Any

import keras
import numpy as np

from benchmarks import harness
from benchmarks.quality.contenders import Contender
from benchmarks.quality.contenders import Setting
from benchmarks.quality.tasks import Task
from examples import byte_model

SEEDS = (1, 2, 3)
"""For the results. The search has seed 0 to itself."""


class Runs:
    """All runs share one compiled step, as hyperparameters are variables."""

    def __init__(
        self, task: Task, contender: Contender, path: pathlib.Path
    ) -> None:
        self.task, self.contender, self.path = task, contender, path
        self.kept = json.loads(path.read_text()) if path.exists() else {}

    def losses(
        self, setting: Setting, steps: int, seed: int, checks: int = 1
    ) -> list[float]:
        """The validation loss at `checks` evenly spaced points of one run."""
        key = json.dumps([*setting, steps, seed, checks])
        if key not in self.kept:
            self.kept[key] = self._train(setting, steps, seed, checks)
            print(self.path.stem, key, f"{self.kept[key][-1]:.4f}", flush=True)
            harness.write_json(self.path, self.kept)
        return self.kept[key]

    def compiled(self, **arguments: Any) -> keras.Model:
        """Every optimizer gets this clipping, and decays the same weights."""
        model = self.task.model(0)
        optimizer = self.contender.make(global_clipnorm=1.0, **arguments)
        vectors = [
            w for w in model.weights if w.name in ("bias", "gamma", "beta")
        ]
        optimizer.exclude_from_weight_decay(vectors)
        model.compile(optimizer, byte_model.loss())
        optimizer.build(model.trainable_variables)
        return model

    @functools.cached_property
    def _model(self) -> keras.Model:
        return self.compiled(weight_decay=0.1)

    def _train(
        self, setting: Setting, steps: int, seed: int, checks: int
    ) -> list[float]:
        model, task = self._model, self.task
        for weight, start in zip(model.trainable_weights, task.start(seed)):
            weight.assign(start)
        model.optimizer.reset_state()
        for name, value in self.contender.arguments(setting, steps).items():
            setattr(model.optimizer, name, value)
        rates = _shape_of_schedule(steps) * setting.rate
        x, y = task.examples(steps * task.batch_size, seed)
        batches = list(zip(rates, np.split(x, steps), np.split(y, steps)))
        losses = []
        for part in np.array_split(range(steps), checks):
            for rate, *batch in (batches[step] for step in part):
                model.optimizer.learning_rate = float(rate)
                model.train_on_batch(*batch)
            losses.append(model.evaluate(*task.validation, 32, verbose=0))
        return losses


@functools.cache
def _shape_of_schedule(steps: int) -> np.ndarray:
    schedule = byte_model.schedule(1.0, steps)
    rates = keras.ops.vectorized_map(schedule, keras.ops.arange(steps))
    return keras.ops.convert_to_numpy(rates).astype("float64")
