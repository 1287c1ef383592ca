"""Keras callbacks."""

from keras_optim._api.monitor import OptimizerMonitor

__all__ = ["OptimizerMonitor"]
