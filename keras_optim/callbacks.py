"""Keras callbacks."""

from keras_optim._core.monitor import OptimizerMonitor

__all__ = ["OptimizerMonitor"]
