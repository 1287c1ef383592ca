"""Keras callbacks."""

from keras_optim._addons.averaged_callback import AveragedWeights
from keras_optim._addons.monitor import OptimizerMonitor
from keras_optim._addons.qk_clip import QKClip

__all__ = ["AveragedWeights", "OptimizerMonitor", "QKClip"]
