"""Loss scaling that is part of the inner optimizer's step."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_optim import _checks as checks
from keras_optim._backends import BACKEND
from keras_optim._base import calls
from keras_optim._base.optimizer import Optimizer
from keras_optim._step.loss_scale import LossScale
from keras_optim._types import Tensor
from keras_optim._types import Variable


@keras.saving.register_keras_serializable("keras_optim")
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """Keras's dynamic loss scaling, without a pass of its own.

    Around one of this package's optimizers, that optimizer unscales and checks
    the gradients once, after the sum over replicas, and counts the skips in its
    `skipped_steps`. `skip=` and sparse gradients pass. Around any other, and
    around a subclass that overrides `apply`, this is Keras's class. Under
    `mixed_float16`, `compile` adds it by itself.

    Args:
        inner_optimizer: The optimizer that takes the steps.
        initial_scale: The scale at the start. It halves at a gradient that is
            not finite, down to 2 ** -24.
        dynamic_growth_steps: The scale doubles after so many calls in a row
            with finite gradients.
        name: The name of the wrapper.
        **kwargs: As for Keras's class.

    Example:

    >>> optimizer = LossScaleOptimizer(AdamW(1e-3))
    """

    __module__ = "keras_optim"  # Saved files name this module.

    def __init__(
        self,
        inner_optimizer: Any,
        initial_scale: float = 2.0**15,
        dynamic_growth_steps: int = 2000,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(inner_optimizer, keras.optimizers.Optimizer):
            raise checks.invalid(
                "inner_optimizer", "an optimizer", inner_optimizer
            )
        count = checks.integer(1, 2**31 - 1)
        super().__init__(
            inner_optimizer,
            checks.POSITIVE("initial_scale", initial_scale),
            count("dynamic_growth_steps", dynamic_growth_steps),
            name=name,
            **kwargs,
        )

    def build(self, var_list: Sequence[Variable]) -> None:
        if not self.built:
            with BACKEND.eagerly():
                super().build(list(var_list))

    @BACKEND.entry_point
    def apply(
        self,
        grads: Sequence[Any],
        trainable_variables: Sequence[Variable] | None = None,
        *,
        skip: Any = None,
    ) -> None:
        """Takes one step on the gradients of `scale_loss(loss)`."""
        if not self._wraps_ours(skip):
            super().apply(grads, trainable_variables)
            return
        inner = self.inner_optimizer._handle()
        if trainable_variables is None:
            parameters = calls.unfrozen(inner.plan, len(grads))
            trainable_variables = [p.weight for p in parameters]
        weights = list(trainable_variables)
        self.build(weights)
        loss_scale = LossScale(
            self.dynamic_scale, self.step_counter, self.dynamic_growth_steps
        )
        inner.step(grads, weights, skip, loss_scale)

    def stateless_apply(
        self,
        optimizer_variables: Sequence[Tensor],
        grads: Sequence[Any],
        trainable_variables: Sequence[Tensor],
        *,
        skip: Any = None,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """`apply` as a pure function, on JAX and torch."""
        arguments = optimizer_variables, grads, trainable_variables
        if not (self._wraps_ours(skip) and self.built):
            return super().stateless_apply(*arguments)
        if not BACKEND.is_stateless:  # Keras's own error says what to use.
            return self.inner_optimizer.stateless_apply(*arguments)
        owner = self.inner_optimizer._handle()
        return calls.stateless_apply(self, owner, *arguments, skip)

    def exclude_from_weight_decay(
        self, var_list: Any = None, var_names: Any = None
    ) -> None:
        """Passes the call on to the inner optimizer."""
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def _wraps_ours(self, skip: Any) -> bool:
        is_fused = is_part_of_the_step(self)
        if skip is not None and not is_fused:
            raise checks.invalid(
                "skip",
                "None around another package's optimizer, or an `apply` that "
                "is overridden",
                skip,
            )
        return is_fused


def is_part_of_the_step(wrapper: Any) -> bool:
    """Whether this wrapper leaves unscaling and skipping to the inner step.

    An overridden `apply` has to see gradients that are unscaled already.
    """
    return (
        isinstance(wrapper, LossScaleOptimizer)
        and type(wrapper.inner_optimizer).apply is Optimizer.apply
    )
