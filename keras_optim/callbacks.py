"""Keras callbacks."""

from keras_optim._api.averaged_callback import AveragedWeights
from keras_optim._api.monitor import OptimizerMonitor

__all__ = ["AveragedWeights", "OptimizerMonitor"]
