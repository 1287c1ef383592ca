"""What happens when a model is compiled, and when it starts to train."""

from collections.abc import Callable
from typing import Any

import keras

from keras_optim._addons import finding
from keras_optim._addons.wrapper import LossScaleOptimizer
from keras_optim._base import descriptions
from keras_optim._base import running_statistics
from keras_optim._base.optimizer import Optimizer
from keras_optim._compat import hooks
from keras_optim._compat import internals


def install() -> None:
    hooks.patch_compile(_compile)
    hooks.patch_training_start(_start_training)


def _compile(
    model: keras.Model, given: Any, keras_compile: Callable[[], None]
) -> None:
    for optimizer in finding.ours(internals.unwrapped(given)):
        descriptions.check_selections(optimizer, model)
    keras_compile()
    compiled = model.optimizer
    # Keras's wrapper would check one replica's gradients, and hide its skips.
    if isinstance(given, Optimizer) and compiled is not given:
        model.optimizer = LossScaleOptimizer(given, name=compiled.name)
    running_statistics.unguard(internals.layers_of(model))
    for optimizer in finding.ours(internals.unwrapped(compiled)):
        optimizer._handle().lifecycle.on_compile(model)


def _start_training(model: keras.Model) -> None:
    compiled = internals.unwrapped(getattr(model, "optimizer", None))
    for optimizer in finding.ours(finding.on_model(model)):
        is_compiled = any(x is optimizer for x in compiled)
        optimizer._handle().lifecycle.on_training_start(model, is_compiled)
