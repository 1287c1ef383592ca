"""Why SFP state is stored as it is: `python -m benchmarks.rounding`.

Two averages follow noisy gradients whose rows differ in size by up to 1000
times, and which grow threefold halfway. The figure is the median relative
error against float32 after 2,000 steps.
"""

from typing import Any

import numpy as np
from keras import ops

from benchmarks import harness
from benchmarks.steppers import compiled
from keras_optim._compression import dithering
from keras_optim._compression.dithering import Noise

SHAPE, STEPS = (64, 64), 2000


def error(beta: float, root: bool, by_row: bool, dithers: bool) -> float:
    half = Noise(
        *(ops.convert_to_tensor(x) for x in (dithering.NOISE_MASK // 2, 0))
    )

    @compiled
    def step(
        exact: Any, rounded: Any, value: Any, number: Any
    ) -> tuple[Any, Any]:
        exact, rounded = (
            beta * x + (1 - beta) * value for x in (exact, rounded)
        )
        noise = Noise.like(rounded, number, 0) if dithers else half
        stored = dithering.to_sfp(rounded, noise, root, by_row)
        return exact, dithering.from_sfp(*stored, root)

    random, averages = np.random.default_rng(0), (ops.zeros(SHAPE),) * 2
    sizes = np.logspace(-3, 0, SHAPE[0])[:, None]
    for t in range(STEPS):
        g = (
            sizes * random.normal(size=SHAPE) * (3 if 2 * t > STEPS else 1)
        ).astype("float32")
        averages = step(
            *averages, *map(ops.convert_to_tensor, (g * g if root else g, t))
        )
    exact, rounded = (
        ops.convert_to_numpy(x) ** (0.5 if root else 1) for x in averages
    )
    return float(np.median(np.abs(rounded / exact - 1)))


def main() -> None:
    rows = [
        [
            "row" if by_row else "tensor",
            "dithered" if dithers else "nearest",
            *(
                f"{error(*x, by_row, dithers):.0%}"
                for x in ((0.95, False), (0.999, True))
            ),
        ]
        for by_row in (True, False)
        for dithers in (True, False)
    ]
    header = [
        "Scale per",
        "Rounding",
        "Momentum, 0.95",
        "Root of second moment, 0.999",
    ]
    print(harness.table(header, rows))


if __name__ == "__main__":
    main()
