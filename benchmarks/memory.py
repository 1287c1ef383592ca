"""The bytes of state in `docs/memory.md`: `python -m benchmarks.memory`."""

import math
from typing import Any

import keras
import numpy as np

import keras_optim
from benchmarks import harness

STOCHASTIC = {"weight_rounding": "stochastic"}
SUMS = {"gradient_accumulation_steps": 2}
STORAGES = {
    "Defaults": {},
    "Stochastic": STOCHASTIC,
    "Stochastic, bfloat16 state": STOCHASTIC | {"state_dtype": "bfloat16"},
    "Stochastic, one byte": STOCHASTIC | {"state_dtype": "softsign8"},
}


def _bytes(variables: list[Any]) -> int:
    return sum(
        math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in variables
    )


def state() -> list[list[Any]]:
    """Bytes of state for each entry of a matrix, without and with sums."""

    def cell(cls: Any, dtype: str, options: dict[str, Any]) -> str:
        sizes = []
        for sums in ({}, SUMS):
            optimizer = cls(**options, **sums)
            optimizer.build([keras.Variable("zeros", (512, 512), dtype)])
            sizes.append(_bytes(optimizer.variables) / 512**2)
        return "{:.0f} ({:.0f})".format(*sizes)

    rows = [("Keras", keras.optimizers, {})]
    rows += [(title, keras_optim, x) for title, x in STORAGES.items()]
    names = ("SGD", "AdamW", "Muon")
    return [
        [dtype, title, *(cell(getattr(package, x), dtype, own) for x in names)]
        for dtype in ("float32", "bfloat16")
        for title, package, own in rows
    ]


def main() -> None:
    header = ["Weights", "Storage", "SGD", "AdamW", "Muon"]
    print(harness.table(header, state()))


if __name__ == "__main__":
    main()
