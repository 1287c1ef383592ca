"""The figures of `docs/memory.md`: `python -m benchmarks.memory`."""

import argparse
import gc
import math
from typing import Any

import keras
import numpy as np

import keras_optim
from benchmarks import harness
from benchmarks import steppers

STOCHASTIC = {"weight_rounding": "stochastic"}
SFP8, SOFTSIGN8 = (
    STOCHASTIC | {"state_dtype": x} for x in ("sfp8", "softsign8")
)
SUMS = {"gradient_accumulation_steps": 2}
STORAGES = {
    "Defaults": {},
    "Stochastic": STOCHASTIC,
    "Stochastic, bfloat16 state": STOCHASTIC | {"state_dtype": "bfloat16"},
    "Stochastic, one byte": SOFTSIGN8,
}
# The policy, the package, the class and its arguments.
FITS: dict[str, tuple[str, Any, str, dict[str, Any]]] = {
    "Keras's AdamW, float32": ("float32", keras.optimizers, "AdamW", {}),
    "Keras's AdamW": ("bfloat16", keras.optimizers, "AdamW", {}),
    "AdamW": ("bfloat16", keras_optim, "AdamW", {}),
    "AdamW, leanest": ("bfloat16", keras_optim, "AdamW", SFP8),
    "Muon, leanest, sums": ("bfloat16", keras_optim, "Muon", SOFTSIGN8 | SUMS),
}
# With oneDNN, TensorFlow keeps what it frees, which would hide a step's use.
_FREEING: dict[str, Any] = {"TF_ENABLE_ONEDNN_OPTS": "0"}
BATCH_SIZE, LENGTH, WORDS = 4, 16, 30_522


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


def fit(title: str) -> list[float]:
    """Bytes a weight: of the variables, and at the peak of a step on top."""
    from benchmarks.quality import encoder

    policy, package, name, options = FITS[title]
    keras.config.set_dtype_policy(policy)
    model = encoder.classifier(np.arange(WORDS), LENGTH, 8, seed=0, blocks=6)
    model.compile(
        getattr(package, name)(1e-5, **options),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    # Two steps, so that one of them updates under accumulation.
    x = np.random.default_rng(0).integers(1, WORDS, (2 * BATCH_SIZE, LENGTH))

    def steps() -> None:
        model.fit(x.astype("int32"), x[:, 0] % 8, BATCH_SIZE, verbose=0)
        if keras.backend.backend() == "torch":
            model.zero_grad()  # Or they would count as memory at rest.
        gc.collect()

    rise = steppers.scratch_bytes(steppers.Step(steps))
    rest = _bytes(model.weights + model.optimizer.variables)
    return [size / model.count_params() for size in (rest, rise)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    installed = harness.installed_backends()
    parser.add_argument("--backends", nargs="+", default=installed)
    backends = parser.parse_args().backends
    print(harness.machine(), end="\n\n")
    header = ["Weights", "Storage", "SGD", "AdamW", "Muon"]
    print(harness.table(header, state()), end="\n\n")
    rows = []
    for title in FITS:
        each = [
            harness.in_process(
                backend, "benchmarks.memory:fit", title, **_FREEING
            )
            for backend in backends
        ]
        rows.append([title, each[0][0], *map(sum, each)])
    print(harness.table(["Optimizer", "At rest", *backends], rows))


if __name__ == "__main__":
    main()
