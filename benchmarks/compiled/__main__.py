"""Prints what a training step costs on a GPU, without running one.

Peak and traffic are in bytes for each weight of the model. XLA's figures are
for the whole step of `fit` on JAX, and torch's for the optimizer alone.
"""

import argparse
import os
from concurrent import futures
from typing import Any

from benchmarks import harness
from benchmarks.compiled import cards
from benchmarks.compiled import models

_XLA = ("peak", "traffic", "launches")
_TORCH = ("traffic", "launches")


def row(model: str, name: str, on: list[str]) -> list[Any]:
    """Each measurement runs in a process of its own, which frees its model."""
    each = [
        harness.in_process(
            "jax", "benchmarks.compiled.xla:measure", model, name, card
        )
        for card in on
    ]
    cells = [name, each[0]["variables"], *(x[k] for x in each for k in _XLA)]
    if models.OPTIMIZERS[name][1] is None:
        return cells + [None] * len(_TORCH)
    counted = harness.in_process(
        "torch", "benchmarks.compiled.stand_in:measure", model, name
    )
    return cells + [counted[key] for key in _TORCH]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option, choices in (
        ("--models", list(models.MODELS)),
        ("--optimizers", list(models.OPTIMIZERS)),
        ("--cards", list(cards.CARDS)),
    ):
        parser.add_argument(option, nargs="+", choices=choices, default=choices)
    parser.add_argument("--jobs", type=int, default=(os.cpu_count() + 1) // 2)
    args = parser.parse_args()
    header = ["Optimizer", "Variables"]
    header += [f"{card} {key}" for card in args.cards for key in _XLA]
    header += [f"torch {key}" for key in _TORCH]
    print(__doc__, harness.machine(), sep="\n")
    with futures.ThreadPoolExecutor(args.jobs) as pool:
        for model in args.models:
            print(f"\n## {model}\n", flush=True)
            jobs = [
                pool.submit(row, model, name, args.cards)
                for name in args.optimizers
            ]
            print(harness.table(header, []))
            for job in jobs:
                line = harness.table(header, [job.result()]).splitlines()[-1]
                print(line, flush=True)


if __name__ == "__main__":
    main()
