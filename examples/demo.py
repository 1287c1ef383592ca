"""Trains a byte-level transformer with Muon and with AdamW, and plots both."""

import argparse
import pathlib

import numpy as np
from matplotlib.figure import Figure

from examples import byte_model
from keras_optim import AdamW
from keras_optim import Muon
from keras_optim import callbacks

EPOCHS = 8
RATES = {Muon: 0.02, AdamW: 0.005}  # The best in `benchmarks.quality`.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--plot", type=pathlib.Path, default="output/demo.png")
    args = parser.parse_args()

    text, held_out = byte_model.load_text()
    x, y = byte_model.sample(text, args.steps * byte_model.BATCH_SIZE, seed=1)
    validation = byte_model.sample(held_out, 512, seed=0)
    curves = {}
    for make, peak in RATES.items():
        print(f"\nTraining with {make.__name__}")
        rate = byte_model.schedule(peak, args.steps)
        optimizer = make(rate, weight_decay=0.1, global_clipnorm=1.0)
        model = byte_model.build_model()
        model.compile(optimizer, byte_model.loss())
        if make is Muon:
            optimizer.build(model.trainable_variables)
            optimizer.summary()
        # Each "epoch" is fresh text: nothing is seen twice.
        curves[make.__name__] = []
        for epoch, part in enumerate(np.array_split(np.arange(len(x)), EPOCHS)):
            history = model.fit(
                x[part],
                y[part],
                batch_size=byte_model.BATCH_SIZE,
                validation_data=validation,
                initial_epoch=epoch,
                epochs=epoch + 1,
                callbacks=[callbacks.OptimizerMonitor()],
            )
            curves[make.__name__] += history.history["val_loss"]

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    print()
    for name, losses in curves.items():
        print(f"{name}: validation loss {losses[-1]:.3f}")
        axes.plot(
            np.linspace(0, args.steps, EPOCHS + 1)[1:], losses, label=name
        )
    axes.set(xlabel="Step", ylabel="Validation loss (nats per byte)")
    axes.legend()
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot)
    print(f"The curves are in {args.plot}")


if __name__ == "__main__":
    main()
