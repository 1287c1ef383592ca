"""What few bits cost in loss: `python -m benchmarks.quality.low_bits`."""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from benchmarks import harness
from benchmarks.quality import suite
from benchmarks.quality import tasks
from benchmarks.quality.contenders import CONTENDERS
from benchmarks.quality.contenders import Contender
from benchmarks.quality.contenders import Setting
from benchmarks.quality.runs import SEEDS
from benchmarks.quality.runs import Runs
from benchmarks.quality.runs import kept
from benchmarks.quality.tasks import Task
from benchmarks.quality.trainers import Trainer
from examples import byte_model
from keras_optim import Muon

FOLDER = harness.OUTPUT / f"low_bits_{keras.backend.backend()}"
LEANEST = {
    name: {"state_dtype": dtype, "weight_rounding": "stochastic"}
    for name, dtype in (("Muon", "softsign8"), ("AdamW", "sfp8"))
}


def _decay_alone(setting: Setting, steps: int) -> dict[str, float]:
    """The betas stay the defaults, whose long memory is hardest on few bits."""
    return {"weight_decay": setting.decay}


def _finals(
    title: str, task: Task, rate: float, steps: int, name: str, **options: Any
) -> np.ndarray:
    """The last validation loss for each seed."""
    make = functools.partial(CONTENDERS[name].make, **options)
    file = FOLDER / f"{', '.join([title, name, *options.values()])}.json"
    runs = Runs(task, Contender(make, _decay_alone), file)
    setting = Setting(rate, momentum=0.0, beta_2=0.0, decay=0.1)
    return np.array([runs.losses(setting, steps, seed)[-1] for seed in SEEDS])


def _cell(finals: np.ndarray, exact: np.ndarray | None = None) -> str:
    if exact is None:
        return f"{finals.mean():.3f} ± {finals.std(ddof=1):.3f}"
    each = ", ".join(f"{100 * x:+.1f}" for x in finals / exact - 1)
    return f"{finals.mean() / exact.mean() - 1:+.2%} ({each})"


def in_bfloat16(task: Task) -> Task:
    """The same task from the same start, under the policy `"bfloat16"`."""

    def model(seed: int) -> keras.Model:
        start = task.start(seed)
        keras.config.set_dtype_policy("bfloat16")
        try:
            half = task.model(seed)
        finally:
            keras.config.set_dtype_policy("float32")
        for weight, value in zip(half.trainable_weights, start, strict=True):
            weight.assign(value)
        return half

    return dataclasses.replace(task, model=model)


def state() -> Iterator[list[str]]:
    yield ["Optimizer", "float32", "sfp8"]
    for name in LEANEST:
        run = functools.partial(
            _finals, "demo", tasks.transformer(), 0.01, 2000, name
        )
        exact = run()
        yield [name, _cell(exact), _cell(run(state_dtype="sfp8"), exact)]


def momentum() -> Iterator[list[str]]:
    """A short run, with Muon's defaults and so without clipping."""
    task, steps = tasks.transformer(width=80, blocks=3), 400

    def finals(dtype: str) -> np.ndarray:
        muon = Muon(byte_model.schedule(0.006, steps), state_dtype=dtype)
        trainer, file = Trainer(task, muon), FOLDER / f"momentum, {dtype}.json"
        runs = (functools.partial(trainer.curve, x, steps) for x in SEEDS)
        return np.array([kept(file, *x)[-1] for x in zip(SEEDS, runs)])

    yield ["float32", "softsign8", "sfp8"]
    exact = finals("float32")
    yield [
        _cell(exact),
        *(_cell(finals(x), exact) for x in ("softsign8", "sfp8")),
    ]


def weights() -> Iterator[list[str]]:
    yield ["Task", "Optimizer", "float32", "bfloat16", "bfloat16, leanest"]
    for title, task, rate, steps in (
        ("MiniLM", suite.fine_tune(), 2e-4, 100),
        ("demo", tasks.transformer(), 0.006, 400),
    ):
        half = in_bfloat16(task)
        for name, leanest in LEANEST.items():
            exact = _finals(title, task, rate, steps, name)
            run = functools.partial(
                _finals, f"{title} in bfloat16", half, rate, steps, name
            )
            cells = [_cell(run(**x), exact) for x in ({}, leanest)]
            yield [title, name, _cell(exact), *cells]


TABLES: dict[str, Callable[[], Iterator[list[str]]]] = {
    table.__name__: table for table in (state, momentum, weights)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    for name in parser.parse_args().tables:
        header, *rows = TABLES[name]()
        print(harness.table(header, rows), end="\n\n")


if __name__ == "__main__":
    main()
