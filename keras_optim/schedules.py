"""Keras's schedules, and `WarmupStableDecay`."""

from keras.optimizers.schedules import CosineDecay
from keras.optimizers.schedules import CosineDecayRestarts
from keras.optimizers.schedules import ExponentialDecay
from keras.optimizers.schedules import InverseTimeDecay
from keras.optimizers.schedules import LearningRateSchedule
from keras.optimizers.schedules import PiecewiseConstantDecay
from keras.optimizers.schedules import PolynomialDecay
from keras.optimizers.schedules import deserialize
from keras.optimizers.schedules import serialize

from keras_optim._addons.stable_decay import WarmupStableDecay

__all__ = [
    "CosineDecay",
    "CosineDecayRestarts",
    "ExponentialDecay",
    "InverseTimeDecay",
    "LearningRateSchedule",
    "PiecewiseConstantDecay",
    "PolynomialDecay",
    "WarmupStableDecay",
    "deserialize",
    "serialize",
]
