"""KerasRS's layers train on rows as they do on dense gradients."""

import keras
import keras_rs
import numpy as np

from integration_tests.models import fit
from keras_optim import RowwiseAdagrad
from keras_optim import use_sparse_gradients
from tests.helpers import assert_close


class Retrieval(keras.Model):
    """The candidates are looked up in the loss, as KerasRS's examples do."""

    def __init__(self):
        super().__init__()
        self.history_of = keras_rs.layers.EmbedReduce(30, 8, combiner="sqrtn")
        self.cross = keras_rs.layers.FeatureCross()
        self.candidates = keras.layers.Embedding(20, 8)
        self.candidates.build()

    def call(self, ids):
        return self.cross(self.history_of(ids))

    def compute_loss(self, x, y, y_pred, sample_weight, training=True):
        scores = y_pred @ keras.ops.transpose(self.candidates(y))
        return -keras.ops.mean(keras.ops.diag(keras.ops.log_softmax(scores)))


def test_a_retrieval_model():
    random, updates = np.random.default_rng(0), []
    x, y = random.integers(30, size=(24, 3)), random.integers(20, size=24)
    for is_sparse in (False, True):
        keras.utils.set_random_seed(0)
        model = Retrieval()
        model(x[:1])
        if is_sparse:
            use_sparse_gradients(model, [model.history_of, model.candidates])
        start = model.get_weights()
        model.compile(RowwiseAdagrad(0.1, epsilon=1e-3))
        fit(model, x, y)
        updates.append([w - w0 for w, w0 in zip(model.get_weights(), start)])
    assert len(model.optimizer._runner._latest.tables) == 2
    assert_close(*updates, 1e-3)
