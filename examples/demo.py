"""Trains a transformer with a tuned AdamW, and with Muon in fewer steps."""

import argparse
import pathlib

import numpy as np
from matplotlib.figure import Figure

from examples import byte_model
from keras_optim import AdamW
from keras_optim import Muon
from keras_optim import callbacks

EPOCHS, MUON_SHARE = 8, 0.5


# Both settings are the best that `benchmarks.quality` found.
def muon(steps: int) -> Muon:
    return Muon(
        byte_model.schedule(0.024, steps),
        momentum=0.77,
        adam_beta_1=0.77,
        adam_beta_2=0.985,
        weight_decay=0.53,
        global_clipnorm=1.0,
    )


def adamw(steps: int) -> AdamW:
    optimizer = AdamW(
        byte_model.schedule(0.0048, steps),
        beta_1=0.59,
        beta_2=0.9952,
        weight_decay=0.42,
        global_clipnorm=1.0,
    )
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    return optimizer


def train(optimizer: Muon | AdamW, steps: int) -> list[float]:
    """The validation loss after each "epoch". No text is seen twice."""
    text, held_out = byte_model.load_text()
    x, y = byte_model.sample(text, steps * byte_model.BATCH_SIZE, seed=1)
    validation = byte_model.sample(held_out, min(512, 2 * steps), seed=0)
    model = byte_model.build_model(seed=1)
    model.compile(optimizer, byte_model.loss())
    if isinstance(optimizer, Muon):
        optimizer.build(model.trainable_variables)
        optimizer.summary()
    losses = []
    for epoch, part in enumerate(np.array_split(np.arange(len(x)), EPOCHS)):
        history = model.fit(
            x[part],
            y[part],
            batch_size=byte_model.BATCH_SIZE,
            shuffle=False,
            validation_data=validation,
            initial_epoch=epoch,
            epochs=epoch + 1,
            callbacks=[callbacks.OptimizerMonitor()],
        )
        losses += history.history["val_loss"]
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800, help="AdamW's")
    parser.add_argument("--plot", type=pathlib.Path, default="output/demo.png")
    args = parser.parse_args()

    figure, lines = Figure(figsize=(6, 4), layout="constrained"), []
    axes = figure.subplots()
    for make, share in ((muon, MUON_SHARE), (adamw, 1)):
        steps = round(share * args.steps)
        optimizer = make(steps)
        name = type(optimizer).__name__
        print(f"\nTraining with {name}")
        losses = train(optimizer, steps)
        lines.append(
            f"{name}: validation loss {losses[-1]:.3f} after {steps} steps"
        )
        axes.plot(np.linspace(0, steps, EPOCHS + 1)[1:], losses, label=name)
    axes.set(xlabel="Step", ylabel="Validation loss (nats per byte)")
    axes.legend()
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot)
    print("", *lines, f"The curves are in {args.plot}", sep="\n")


if __name__ == "__main__":
    main()
