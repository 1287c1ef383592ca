"""Small models with data that they can learn."""

import keras
import numpy as np
from keras import layers

from tests.helpers import BACKEND

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def transformer(cls=keras.Model):
    x = np.random.default_rng(0).integers(40, size=(32, 5)).astype("int32")
    inputs = keras.Input((5,), dtype="int32")
    h = layers.Embedding(40, 32)(inputs)
    # JAX cannot run its fused float16 attention on a CPU. Dropout avoids it.
    h = h + layers.MultiHeadAttention(2, 16, dropout=1e-9, use_bias=False)(h, h)
    h = layers.Dense(32, "tanh")(layers.LayerNormalization()(h))
    return cls(inputs, layers.Dense(3)(h)), x, x % 3


def cnn(cls=keras.Model):
    x = np.random.default_rng(0).normal(size=(32, 6, 6, 2)).astype("float32")
    inputs = keras.Input((6, 6, 2))
    h = layers.Flatten()(layers.Conv2D(8, 3, activation="relu")(inputs))
    return cls(inputs, layers.Dense(3)(h)), x, x[:, 2, :3, 0].argmax(1)


def lstm(cls=keras.Model):
    x = np.random.default_rng(0).normal(size=(32, 4, 3)).astype("float32")
    inputs = keras.Input((4, 3))
    return (
        cls(inputs, layers.Dense(3)(layers.LSTM(8)(inputs))),
        x,
        x[:, -1].argmax(1),
    )


def mlp(cls=keras.Model):
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(40, 32)).astype("float32")
    h = inputs = keras.Input((32,))
    for _ in range(2):
        h = layers.Dense(32, "tanh")(h)
    return cls(inputs, layers.Dense(3)(h)), x, x[:, :3].argmax(1)


def fit(model, x, y, batch_size=8, **options):
    return model.fit(
        x, y, batch_size, shuffle=False, verbose=0, **options
    ).history


class JaxSteps(keras.Model):
    def train_step(self, state, data):
        import jax

        weights, others, slots, metrics = state

        def scaled_loss(weights):
            logits, new_others = self.stateless_call(
                weights, others, data[0], training=True
            )
            loss = LOSS(data[1], logits)
            with keras.StatelessScope(
                list(zip(self.optimizer.variables, slots))
            ):
                return self.optimizer.scale_loss(loss), new_others

        grads, others = jax.grad(scaled_loss, has_aux=True)(weights)
        weights, slots = self.optimizer.stateless_apply(slots, grads, weights)
        return {}, (weights, others, slots, metrics)


class TensorFlowSteps(keras.Model):
    def train_step(self, data):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = self.optimizer.scale_loss(
                LOSS(data[1], self(data[0], training=True))
            )
        weights = self.trainable_variables
        self.optimizer.apply_gradients(
            zip(tape.gradient(loss, weights), weights)
        )
        return {}


class TorchSteps(keras.Model):
    def train_step(self, data):
        self.zero_grad()
        self.optimizer.scale_loss(
            LOSS(data[1], self(data[0], training=True))
        ).backward()
        weights = self.trainable_variables
        self.optimizer.apply([w.value.grad for w in weights], weights)
        return {}


OwnSteps = {
    "jax": JaxSteps,
    "tensorflow": TensorFlowSteps,
    "torch": TorchSteps,
}[BACKEND]
