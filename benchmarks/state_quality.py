"""What low-bit state costs in loss: `python -m benchmarks.state_quality`."""

import argparse
import functools

import keras
import numpy as np

import keras_optim
from benchmarks import harness
from benchmarks import tasks
from benchmarks.quality import SEEDS
from benchmarks.quality import Runs

RATE = 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps
    runs = Runs(harness.OUTPUT / f"state_runs_{keras.backend.backend()}.json")
    task, rows = tasks.transformer(), []
    for name in ("Muon", "AdamW"):
        finals = {}
        for dtype in ("float32", "sfp8"):
            make = functools.partial(
                getattr(keras_optim, name), state_dtype=dtype
            )
            run = functools.partial(
                tasks.train, task, make, RATE, steps, checks=1
            )
            key = f"{name}, {dtype}, {steps} steps, seed"
            finals[dtype] = np.array(
                [
                    runs.get(f"{key} {s}", functools.partial(run, s))[-1]
                    for s in SEEDS
                ]
            )
        cells = [
            f"{x.mean():.3f} ± {x.std(ddof=1):.3f}" for x in finals.values()
        ]
        change = finals["sfp8"].mean() / finals["float32"].mean() - 1
        rows.append([name, *cells, f"{change:+.2%}"])
    print(harness.table(["Optimizer", "float32", "sfp8", "Change"], rows))


if __name__ == "__main__":
    main()
