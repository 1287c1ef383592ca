"""Small tables under plain `fit`, with `EarlyStopping(patience=10)`.

That callback leaves the last weights in the model, so the loss includes ten
epochs of overfitting. These tasks are used for tuning.
"""

import pathlib
from collections.abc import Callable
from functools import partial

import keras
import numpy as np
from keras.losses import MeanSquaredError

import keras_optim
from benchmarks import harness
from benchmarks.quality import data
from benchmarks.quality import tasks
from benchmarks.quality.runs import SEEDS
from benchmarks.quality.runs import kept
from benchmarks.quality.tasks import Task
from examples.byte_model import Data

_MOST_EPOCHS = 300
_Table = tuple[Task, Data]


def concrete() -> _Table:
    frame = data.table("modeldata", "concrete").drop(columns="rownames")
    x = data.standardized(frame.to_numpy("float32"))
    parts = data.split(x[:, :-1], x[:, -1:], 256)
    task = tasks.sequential(
        lambda: tasks.mlp(64, 64, 1), parts, 32, 0.005, MeanSquaredError
    )
    return task, parts[0]


def attrition() -> _Table:
    frame = data.table("modeldata", "attrition").drop(columns="rownames")
    y = data.codes(frame.pop("Attrition"))
    numbers = list(frame.select_dtypes("number"))
    x = data.features(frame, numbers, list(frame.drop(columns=numbers)))
    parts = data.split(data.standardized(x), y, 384)
    task = tasks.sequential(lambda: tasks.mlp(64, 64, 2), parts, 32, 0.005)
    return task, parts[0]


TABLES = {
    "Concrete's strength, 1,030 rows": concrete,
    "Staff who leave, 1,470 rows": attrition,
}
OPTIMIZERS = {"Adam": keras.optimizers.Adam, "AutoMuon": keras_optim.AutoMuon}


def stopped_early(
    table: _Table, make: Callable[[], keras.optimizers.Optimizer], seed: int
) -> list[float]:
    """The validation loss at the stop, and that of the best epoch."""
    task, training = table
    model = task.model(seed)
    model.compile(make(), task.loss())
    losses = model.fit(
        *training,
        batch_size=task.batch_size,
        epochs=_MOST_EPOCHS,
        validation_data=task.validation,
        validation_batch_size=len(task.validation[0]),
        callbacks=[keras.callbacks.EarlyStopping(patience=10)],
        verbose=0,
    ).history["val_loss"]
    return [losses[-1], float(np.min(losses))]


def table(folder: pathlib.Path) -> str:
    def losses(title: str, name: str) -> np.ndarray:
        train = partial(stopped_early, TABLES[title](), OPTIMIZERS[name])
        path = folder / f"{name}.json"
        each = [kept(path, [title, x], partial(train, x)) for x in SEEDS]
        return np.mean(each, axis=0)

    rows = [
        [title, *np.transpose([losses(title, x) for x in OPTIMIZERS]).flat]
        for title in TABLES
    ]
    header = [f"{x}, {at}" for at in ("last", "best") for x in OPTIMIZERS]
    return harness.table(["Table", *header], rows)
