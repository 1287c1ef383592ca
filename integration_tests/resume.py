"""Trains a saved model for one more epoch. `test_saving.py` starts this."""

import sys

import keras
import numpy as np

import keras_optim  # noqa: F401 (registers its classes)

if __name__ == "__main__":
    folder, output = sys.argv[1:]
    model = keras.saving.load_model(f"{folder}/model.keras")
    # On torch, compiling it takes a minute.
    model.jit_compile &= keras.backend.backend() != "torch"
    data = np.load(f"{folder}/data.npz")
    model.fit(data["x"], data["y"], 8, shuffle=False, verbose=0)
    np.savez(output, *model.get_weights())
