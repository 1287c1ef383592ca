"""Training quality: `python -m benchmarks.quality`.

Every optimizer gets the same schedule and the same learning rates, on one
seed. The grid grows until no optimizer's best rate is at its edge. The best
rate then runs on three other seeds. Finished runs are kept in the JSON file,
so an interrupted benchmark goes on where it stopped.
"""

import argparse
import functools
import json
import math
import pathlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from matplotlib.figure import Figure

from benchmarks import harness
from benchmarks import tasks
from keras_optim import SOAP
from keras_optim import Group
from keras_optim import Muon

BASELINE = "Keras AdamW"
SEEDS, CHECKS = (1, 2, 3), 20
_PER_HEAD = [
    Group(
        [f"{name}/kernel" for name in ("query", "key", "value")], batch_axes=1
    )
]
OPTIMIZERS: dict[str, Callable[..., Any]] = {
    BASELINE: keras.optimizers.AdamW,
    "Keras Muon": functools.partial(
        keras.optimizers.Muon, adam_weight_decay=tasks.WEIGHT_DECAY
    ),
    "Muon": Muon,
    "SOAP": SOAP,
    "Muon, normuon": functools.partial(Muon, normuon=True),
    "Muon, cautious": functools.partial(Muon, weight_decay_mode="cautious"),
    "Muon, polar_express": functools.partial(
        Muon, ns_coefficients="polar_express"
    ),
    "Muon, per head": functools.partial(Muon, groups=_PER_HEAD),
}
# The task, its steps, and the first grid as k in 0.01 * 2^k.
TASKS = {
    "transformer": (tasks.transformer, 800, range(-1, 3)),
    "cnn": (tasks.cnn, 400, range(-1, 3)),
}


class Runs:
    """Validation curves by their settings, kept in a file."""

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path
        self.data = json.loads(path.read_text()) if path.exists() else {}

    def get(self, key: str, run: Callable[[], list[float]]) -> list[float]:
        if key not in self.data:
            print(key, end=": ", flush=True)
            self.data[key] = run()
            print(f"{self.data[key][-1]:.4f}", flush=True)
            harness.write_json(self.path, self.data)
        return self.data[key]


def compare(
    name: str, runs: Runs, steps: int | None
) -> dict[str, dict[str, Any]]:
    """Each optimizer's best rate, and its curves at that rate."""
    make_task, default_steps, grid = TASKS[name]
    task, steps = make_task(), steps or default_steps
    names = [x for x in OPTIMIZERS if name == "transformer" or "head" not in x]

    def curve(optimizer: str, k: int, seed: int) -> list[float]:
        rate = 0.01 * 2**k
        return runs.get(
            f"{name}, {steps} steps, {optimizer}, rate {rate:g}, seed {seed}",
            lambda: tasks.train(
                task, OPTIMIZERS[optimizer], rate, steps, seed, CHECKS
            ),
        )

    def best_of(optimizer: str) -> int:
        finals = [curve(optimizer, k, 0)[-1] for k in grid]
        return grid[int(np.argmin(np.nan_to_num(finals, nan=math.inf)))]

    while True:
        best = {optimizer: best_of(optimizer) for optimizer in names}
        low, high = grid[0] in best.values(), grid[-1] in best.values()
        if not (low or high):
            break
        grid = range(grid.start - low, grid.stop + high)
    return {
        optimizer: {
            "steps": steps,
            "rate": 0.01 * 2**k,
            "grid": [0.01 * 2**j for j in grid],
            "curves": [curve(optimizer, k, seed) for seed in SEEDS],
        }
        for optimizer, k in best.items()
    }


def time_steps(name: str, results: dict[str, dict[str, Any]]) -> None:
    """Adds the milliseconds of a whole training step, timed in turns."""
    task, count = TASKS[name][0](), 20
    data = task.examples(count * task.batch_size, 0)
    fits = {}
    for optimizer, result in results.items():
        model = tasks.compiled_model(
            task, OPTIMIZERS[optimizer], result["rate"], result["steps"], 0
        )
        fits[optimizer] = functools.partial(
            model.fit, *data, task.batch_size, verbose=0
        )
    for optimizer, time in harness.interleave(fits, rounds=7, calls=1).items():
        results[optimizer]["step_ms"] = time / count


def report(results: dict[str, dict[str, Any]]) -> str:
    target = np.mean(results[BASELINE]["curves"], axis=0)[-1]
    rows = []
    for optimizer, result in results.items():
        curves = np.array(result["curves"])
        reached = np.flatnonzero(curves.mean(axis=0) <= target)
        steps = seconds = None
        if reached.size:
            steps = int(reached[0] + 1) * result["steps"] // CHECKS
            seconds = steps * result["step_ms"] / 1e3
        final = f"{curves[:, -1].mean():.3f} ± {curves[:, -1].std(ddof=1):.3f}"
        rows.append([optimizer, result["rate"], final, steps, seconds])
    header = [
        "Optimizer",
        "Best rate",
        "Final loss",
        "Steps to AdamW's",
        "Seconds",
    ]
    return harness.table(header, rows)


def plot(
    by_task: dict[str, dict[str, dict[str, Any]]], path: pathlib.Path
) -> None:
    figure = Figure(figsize=(5 * len(by_task), 3.6), layout="constrained")
    for i, (name, results) in enumerate(by_task.items()):
        axes = figure.add_subplot(1, len(by_task), i + 1)
        for optimizer in (x for x in results if "," not in x):
            curves = np.array(results[optimizer]["curves"])[:, 2:]
            steps = np.linspace(0, results[optimizer]["steps"], CHECKS + 1)[3:]
            label = (
                optimizer
                if "Keras" in optimizer
                else f"keras_optim {optimizer}"
            )
            axes.plot(steps, curves.mean(axis=0), label=label)
            axes.fill_between(
                steps, curves.min(axis=0), curves.max(axis=0), alpha=0.2
            )
        title = {
            "transformer": "Byte-level transformer",
            "cnn": "CNN on Fashion-MNIST",
        }
        axes.set(title=title[name], xlabel="Step", ylabel="Validation loss")
        axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tasks", nargs="+", choices=TASKS, default=list(TASKS)
    )
    parser.add_argument("--steps", type=int, help="a multiple of 20")
    parser.add_argument("--output", type=pathlib.Path, default=harness.OUTPUT)
    args = parser.parse_args()
    runs = Runs(args.output / f"quality_runs_{keras.backend.backend()}.json")
    by_task = {name: compare(name, runs, args.steps) for name in args.tasks}
    print(harness.machine())
    for name, results in by_task.items():
        time_steps(name, results)
        print(
            f"\n{name}, rates {results[BASELINE]['grid']}\n\n{report(results)}"
        )
    harness.write_json(args.output / "quality.json", by_task)
    plot(by_task, args.output / "quality.png")


if __name__ == "__main__":
    main()
