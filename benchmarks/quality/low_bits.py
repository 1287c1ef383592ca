"""What low-bit state costs in loss: `python -m benchmarks.quality.low_bits`."""

import argparse
import functools

import keras
import numpy as np

from benchmarks import harness
from benchmarks.quality import tasks
from benchmarks.quality.contenders import CONTENDERS
from benchmarks.quality.contenders import Contender
from benchmarks.quality.contenders import Setting
from benchmarks.quality.runs import SEEDS
from benchmarks.quality.runs import Runs

# Both keep their default betas, whose long memory is the hardest on few bits.
SETTING = Setting(rate=0.01, momentum=0.0, beta_2=0.0, decay=0.1)


def _decay_alone(setting: Setting, steps: int) -> dict[str, float]:
    return {"weight_decay": setting.decay}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps
    folder = harness.OUTPUT / f"low_bits_{keras.backend.backend()}"
    task, rows = tasks.transformer(), []
    for name in ("Muon", "AdamW"):
        finals = {}
        for dtype in ("float32", "sfp8"):
            make = functools.partial(CONTENDERS[name].make, state_dtype=dtype)
            contender = Contender(make, _decay_alone)
            runs = Runs(task, contender, folder / f"{name}, {dtype}.json")
            finals[dtype] = np.array(
                [runs.losses(SETTING, steps, seed)[-1] for seed in SEEDS]
            )
        cells = [
            f"{x.mean():.3f} ± {x.std(ddof=1):.3f}" for x in finals.values()
        ]
        change = finals["sfp8"].mean() / finals["float32"].mean() - 1
        rows.append([name, *cells, f"{change:+.2%}"])
    print(harness.table(["Optimizer", "float32", "sfp8", "Change"], rows))


if __name__ == "__main__":
    main()
