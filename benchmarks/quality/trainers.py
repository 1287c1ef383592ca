"""Training runs on JAX, which share a compiled step and change no variable."""

import functools
from collections.abc import Iterator
from collections.abc import Sequence
from typing import Any

import jax
import keras
import numpy as np

from benchmarks.quality.tasks import Task
from examples.byte_model import Data

State = list[list[Any]]
"""Keras's: the trainable, other, optimizer's and metrics' variables."""


def _values(variables: Sequence[Any]) -> list[jax.Array]:
    return [jax.numpy.array(keras.ops.convert_to_numpy(x)) for x in variables]


class Trainer:
    """Runs Keras's `train_step`, from the optimizer's present variables."""

    def __init__(self, task: Task, optimizer: Any) -> None:
        self.task, self.optimizer, self.model = task, optimizer, task.model(0)
        self.model.compile(optimizer, task.loss())
        optimizer.build(self.model.trainable_variables)

    def curve(
        self,
        seed: int,
        steps: int,
        checks: int = 1,
        rates: np.ndarray | None = None,
    ) -> list[float]:
        """The validation loss at `checks` evenly spaced points of one run."""
        state, batches = self.start(seed), self.batches(steps, seed)
        losses = []
        for part in np.array_split(range(steps), checks):
            for i, batch in zip(part, batches):
                state = self.step(
                    state, batch, None if rates is None else rates[i]
                )
            losses.append(self.validate(state))
        return losses

    def start(self, seed: int) -> State:
        model = self.model
        others = (
            model.non_trainable_variables,
            self.optimizer.variables,
            model.metrics_variables,
        )
        return [_values(x) for x in (self.task.start(seed), *others)]

    def batches(self, steps: int, seed: int) -> Iterator[Data]:
        x, y = self.task.examples(steps * self.task.batch_size, seed)
        return zip(np.split(x, steps), np.split(y, steps))

    @functools.cached_property
    def step(self) -> Any:
        """`(state, batch, rate)` to the next state. No rate keeps the old."""

        def step(state: State, batch: Data, rate: Any) -> State:
            if rate is not None:
                own = self.optimizer.learning_rate
                state[2] = [
                    rate if variable is own else x
                    for variable, x in zip(self.optimizer.variables, state[2])
                ]
            return list(self.model.train_step(state, batch)[1])

        return jax.jit(step, donate_argnums=0)

    @functools.cached_property
    def loss(self) -> Any:
        """`(weights, others, batch, training)` to the loss and new `others`."""

        def loss(weights: Any, others: Any, batch: Data, training: bool) -> Any:
            y, others = self.model.stateless_call(
                weights, others, batch[0], training=training
            )
            return self.task.loss()(batch[1], y), others

        return jax.jit(loss, static_argnums=3)

    def validate(self, state: State) -> float:
        return float(self.loss(*state[:2], self.task.validation, False)[0])


class ScheduleFreeTrainer(Trainer):
    """Validates the average, with BatchNormalization's statistics made anew."""

    def validate(self, state: State) -> float:
        variables = self.model.trainable_variables + self.optimizer.variables
        before = _values(variables)
        for variable, x in zip(variables, state[0] + state[2]):
            variable.assign(x)
        with self.optimizer.averaged_weights():
            weights = _values(self.model.trainable_variables)
        for variable, x in zip(variables, before):
            variable.assign(x)
        others = state[1]
        if any(x.name == "moving_mean" for x in self.model.weights):
            for batch in self.batches(500, seed=0):
                others = self.loss(weights, others, batch, True)[1]
        return super().validate([weights, others])


class ProdigyTrainer(Trainer):
    """JAX's gradients, and the step of the authors' package for torch."""

    def __init__(self, task: Task) -> None:
        super().__init__(task, keras.optimizers.SGD())
        self.gradients = jax.jit(
            jax.grad(self.loss, has_aux=True), static_argnums=3
        )

    def start(self, seed: int) -> State:
        import prodigyopt
        import torch

        weights = [torch.tensor(x) for x in self.task.start(seed)]
        self.prodigy = prodigyopt.Prodigy(weights)
        return [[x.numpy() for x in weights], super().start(seed)[1]]

    def step(self, state: State, batch: Data, rate: Any) -> State:
        import torch

        gradients, others = self.gradients(*state, batch, True)
        (group,) = self.prodigy.param_groups
        group["lr"] = float(rate)
        for weight, gradient in zip(group["params"], gradients):
            weight.grad = torch.from_numpy(np.array(gradient))
        self.prodigy.step()
        return [state[0], others]
