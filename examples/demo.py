"""Races an untuned AutoMuon against a tuned AdamW and Keras's Adam."""

import argparse
import dataclasses
import pathlib
import time

import keras
import numpy as np
from matplotlib.figure import Figure

from examples import byte_model
from keras_optim import AdamW
from keras_optim import AutoMuon

CHECKS = 8
"""How often each run is validated."""


@dataclasses.dataclass
class Run:
    """The validation loss at each check, and the time of a training step."""

    losses: list[float]
    milliseconds: float


def tuned_adamw(steps: int) -> AdamW:
    """The best of 16 runs of 800 steps, as found by `benchmarks.quality`."""
    optimizer = AdamW(
        byte_model.schedule(0.0048, steps),
        beta_1=0.59,
        beta_2=0.9952,
        weight_decay=0.42,
        global_clipnorm=1.0,
    )
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    return optimizer


def train(optimizer: keras.Optimizer, steps: int) -> Run:
    """Every call has the same first weights, batches and compilation."""
    size = byte_model.BATCH_SIZE
    text, held_out = byte_model.load_text()
    x, y = byte_model.sample(text, steps * size, seed=1)
    validation = byte_model.sample(held_out, min(512, 2 * steps), seed=0)
    model = byte_model.build_model(seed=1)
    model.compile(optimizer, byte_model.loss())
    losses, seconds = [], []
    for inputs, targets in zip(np.split(x, CHECKS), np.split(y, CHECKS)):
        began = time.perf_counter()
        model.fit(inputs, targets, size, shuffle=False, verbose=0)
        seconds.append(time.perf_counter() - began)
        losses.append(model.evaluate(*validation, verbose=0))
        print(f"  Step {optimizer.iterations.numpy()}: {losses[-1]:.3f}")
    # The median leaves out the first part, in which the step is compiled.
    return Run(losses, 1000 * float(np.median(seconds)) * CHECKS / steps)


def plot(runs: dict[str, Run], steps: int, path: pathlib.Path) -> None:
    figure = Figure(figsize=(7, 3.8), dpi=110, layout="constrained")
    axes = figure.subplots()
    checks = np.linspace(0, steps, CHECKS + 1)[1:]
    for name, run in runs.items():
        label = f"{name}: {run.losses[-1]:.2f}"
        axes.plot(checks, run.losses, ".-", label=label)
    axes.set(
        title="A small transformer learns Python source code",
        xlabel="Step",
        ylabel="Validation loss (nats per byte)",
    )
    axes.grid(alpha=0.3)
    axes.legend(title="Final loss")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps", type=int, default=800, help="AdamW was tuned for 800"
    )
    parser.add_argument("--plot", type=pathlib.Path, default="output/demo.png")
    args = parser.parse_args()
    if args.steps <= 0 or args.steps % CHECKS:
        parser.error(f"--steps must be a positive multiple of {CHECKS}")

    auto_muon = AutoMuon()
    optimizers = {
        "AutoMuon(), untuned": auto_muon,
        "AdamW, tuned in 16 runs": tuned_adamw(args.steps),
        "Keras's Adam(), untuned": keras.optimizers.Adam(),
    }
    runs = {}
    for name, optimizer in optimizers.items():
        print(f"Training with {name}. Validation losses:")
        runs[name] = train(optimizer, args.steps)
    auto_muon.summary()
    print(f"\nAfter {args.steps} steps:")
    for name, run in runs.items():
        print(
            f"  {name}: validation loss {run.losses[-1]:.3f}, "
            f"{run.milliseconds:.1f} ms a step"
        )
    plot(runs, args.steps, args.plot)
    print(f"The curves are in {args.plot}")


if __name__ == "__main__":
    main()
