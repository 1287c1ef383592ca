"""`QKClip`, beside logits computed in NumPy from the weights."""

import keras
import numpy as np
import pytest
from keras import layers

from integration_tests.models import fit
from keras_optim import SGD
from keras_optim.callbacks import QKClip
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import assert_same
from tests.helpers import normal

X = normal([(3, 5, 6)], 0)[0]
KINDS = {
    "multi-head": lambda: layers.MultiHeadAttention(
        4, 3, bias_initializer="ones"
    ),
    "grouped": lambda: layers.GroupQueryAttention(
        3, 4, 2, bias_initializer="ones"
    ),
}


def largest_logits(layer, x, is_causal):
    weights = [array(w).astype("float64") for w in layer.weights]
    query, key = (
        np.einsum("btd,dnh->btnh", x, weights[i]) + weights[i + 1]
        for i in (0, 2)
    )
    key = np.repeat(key, 4 // key.shape[2], axis=2)
    logits = np.einsum("btnh,bsnh->bnts", query, key) / 3**0.5
    is_seen = np.tri(5, dtype=bool) | (not is_causal)
    return np.where(is_seen, logits, -np.inf).max((0, 2, 3))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_every_head_ends_at_or_below_the_threshold(kind, is_causal):
    first, second, inputs = KINDS[kind](), KINDS[kind](), keras.Input((5, 6))
    hidden = inputs + first(inputs, inputs, use_causal_mask=is_causal)
    model = keras.Model(
        inputs, second(hidden, hidden, use_causal_mask=is_causal)
    )
    for layer in (first, second):
        layer.weights[0].assign(
            array(layer.weights[0]) * [[30], [0.1], [0.1], [60]]
        )
    before, logits = first.get_weights(), largest_logits(first, X, is_causal)
    assert (logits > 20).tolist() == [True, False, False, True]
    model.compile(SGD(0.0), "mse")
    fit(model, X, X, callbacks=[QKClip(X, threshold=20.0)])
    assert_close(
        [largest_logits(first, X, is_causal)], [np.minimum(logits, 20)]
    )
    ratio = np.minimum(20 / logits, 1)[:, None]
    factors = (
        (ratio**0.5,) * 4 if kind == "multi-head" else (ratio, ratio, 1, 1)
    )
    assert_close(
        first.get_weights()[:4], [w * x for w, x in zip(before, factors)]
    )
    assert_same([first.get_weights()[0][:, 1:3]], [before[0][:, 1:3]])
    behind = array(keras.Model(inputs, hidden)(X))
    assert largest_logits(second, behind, is_causal).max() == pytest.approx(
        20, 1e-4
    )


def test_every_counts_steps_across_epochs():
    inputs, layer = keras.Input((5, 6)), KINDS["multi-head"]()
    model, clip = (
        keras.Model(inputs, layer(inputs, inputs)),
        QKClip(X, 0.5, every=3),
    )
    model.compile(SGD(0.0), "mse")
    fit(model, X, X, epochs=2, callbacks=[clip])
    assert largest_logits(layer, X, False).min() > 1
    fit(model, X, X, callbacks=[clip])
    assert largest_logits(layer, X, False) == pytest.approx([0.5] * 4, 1e-4)


def test_a_model_without_attention_is_refused():
    model = keras.Sequential([layers.Dense(6)])
    model.compile(SGD(), "mse")
    with pytest.raises(ValueError, match="needs a model with Keras's"):
        fit(model, X, X, callbacks=[QKClip(X)])
