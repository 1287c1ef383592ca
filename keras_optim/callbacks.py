"""Keras callbacks."""

from keras_optim._api.averaged_callback import AveragedWeights
from keras_optim._api.monitor import OptimizerMonitor
from keras_optim._api.qk_clip import QKClip

__all__ = ["AveragedWeights", "OptimizerMonitor", "QKClip"]
