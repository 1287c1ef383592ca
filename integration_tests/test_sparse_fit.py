"""`use_sparse_gradients` gives the dense run's result, through `fit`."""

import functools

import keras
import numpy as np
import pytest
from keras import layers
from keras import ops

from integration_tests import processes
from integration_tests.models import fit
from keras_optim import SGD
from keras_optim import AdamW
from keras_optim import Group
from keras_optim import Muon
from keras_optim import RowwiseAdagrad
from keras_optim import SparseRows
from keras_optim import use_sparse_gradients
from keras_optim._step import gradients
from tests.helpers import BACKEND
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import assert_same

RANDOM = np.random.default_rng(0)
IDS = RANDOM.integers(-3, 30, size=(44, 4)).astype("int32")
IDS[:, 3], IDS[8:16, :3] = 0, 0
Y = RANDOM.normal(size=(44, 1)).astype("float32")


class Pooled(layers.Embedding):
    def call(self, inputs):
        return ops.mean(super().call(inputs), axis=1)

    def compute_output_shape(self, shape):
        return (shape[0], self.output_dim)


class Towers(keras.Model):
    """Nested tables: one masked and looked up twice, and one of a subclass."""

    def __init__(self):
        super().__init__()
        self.items = layers.Embedding(40, 8, mask_zero=True, name="item_table")
        self.users = keras.Sequential([Pooled(50, 8, name="user_table")])
        self.hidden, self.head = layers.Dense(8, "tanh"), layers.Dense(1)

    def call(self, ids):
        seen = self.items(ids[:, :3]) * ops.cast(
            ids[:, :3, None] != 0, self.compute_dtype
        )
        target = self.items(ids[:, :1])[:, 0] * ops.cast(
            ids[:, :1] != 0, self.compute_dtype
        )
        return self.head(
            self.hidden(ops.sum(seen, 1) + target + self.users(ids[:, 1:]))
        )


def tables_and_muon(**options):
    group = Group("*_table", rule="rowwise_adagrad", learning_rate_scale=5)
    return Muon(
        0.01,
        weight_decay=0.5,
        groups=[group],
        ns_dtype="float32",
        epsilon=1e-3,
        **options,
    )


def trained(is_sparse, make=tables_and_muon, build=Towers, **options):
    keras.utils.set_random_seed(0)
    model = build()
    model(IDS[:1])
    if is_sparse:
        use_sparse_gradients(model)
    start = model.get_weights()
    model.compile(make(), "mse", **options)
    losses = fit(model, IDS, Y, epochs=2)["loss"]
    return model, [
        losses,
        *(w - w0 for w, w0 in zip(model.get_weights(), start)),
    ]


@pytest.fixture
def received(monkeypatch):
    """The paths of the weights whose gradients have come as rows."""
    paths, prepare = set(), gradients.prepare

    def spy(backend, found, parameters, *rest):
        paths.update(
            parameters[i].route.path.split("/")[-2]
            for i, g in found.items()
            if isinstance(g, SparseRows)
        )
        return prepare(backend, found, parameters, *rest)

    monkeypatch.setattr(gradients, "prepare", spy)
    return paths


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (tables_and_muon, {}),
        (
            functools.partial(tables_and_muon, global_clipnorm=0.1),
            {"steps_per_execution": 4},
        ),
        (functools.partial(tables_and_muon, gradient_accumulation_steps=2), {}),
        (lambda: AdamW(0.01, epsilon=1e-3, lazy=True), {"jit_compile": True}),
        (lambda: SGD(0.1, 0.9), {"run_eagerly": True}),
    ],
    ids=["muon", "clipped", "accumulated", "lazy-compiled", "dense-rule-eager"],
)
def test_equals_the_dense_run(make, options, received, monkeypatch):
    if BACKEND == "torch":  # Inductor would take a minute for the model.
        import torch

        traced = functools.partial(torch.compile, backend="aot_eager")
        monkeypatch.setattr(torch, "compile", traced)
    sparse = trained(True, make, **options)[1]
    assert received == {"item_table", "user_table"}
    options.pop("jit_compile", None)
    assert_close(sparse, trained(False, make, **options)[1], 1e-3)


def test_mixed_precision_with_loss_scaling(received):
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model, sparse = trained(True, lambda: RowwiseAdagrad(0.01, epsilon=0.1))
        assert len(received) == 2 and array(model.optimizer.iterations) > 6
        assert_close(
            sparse,
            trained(False, lambda: RowwiseAdagrad(0.01, epsilon=0.1))[1],
            1e-3,
        )
    finally:
        keras.config.set_dtype_policy("float32")


def table_model(tied=False, **options):
    ids, table = (
        keras.Input((4,), dtype="int32"),
        layers.Embedding(40, 8, name="t_table", **options),
    )
    pooled = ops.mean(table(ids), 1)
    if tied:
        pooled = layers.Lambda(
            lambda x: x @ ops.transpose(table.embeddings), (40,)
        )(pooled)
    return keras.Model(ids, layers.Dense(1)(pooled))


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"tied": True}, "other than by a lookup"),
        ({"embeddings_regularizer": "l2"}, "regularizer"),
        ({"lora_rank": 2}, "LoRA"),
    ],
)
def test_a_table_with_another_use_stays_dense(options, why):
    build, make = functools.partial(table_model, **options), lambda: SGD(0.1)
    with pytest.warns(UserWarning, match=f"'t_table'.*{why}") as caught:
        sparse = trained(True, make, build)[1]
    assert sum("t_table" in str(w.message) for w in caught) == 1
    assert_close(sparse, trained(False, make, build)[1])
    model = build()
    with pytest.raises(ValueError, match=why):
        use_sparse_gradients(model, model.get_layer("t_table"))
        model.compile(make(), "mse")
        fit(model, IDS, Y)


def test_an_optimizer_from_elsewhere_gets_dense_gradients():
    with pytest.warns(UserWarning, match="does not take rows"):
        sparse = trained(True, keras.optimizers.Adagrad, table_model)[1]
    assert_close(
        sparse, trained(False, keras.optimizers.Adagrad, table_model)[1]
    )


@pytest.mark.filterwarnings("ignore:The gradient of .* cannot be sparse")
def test_a_train_step_of_one_s_own_loses_no_gradient():
    class Own(Towers):
        def train_step(self, *arguments):
            return super().train_step(*arguments)

    assert_close(trained(True, build=Own)[1], trained(False)[1], 1e-3)


@pytest.mark.filterwarnings("ignore:.*skipped 1 step")
def test_an_id_outside_the_table_does_what_it_did():
    outcomes = []
    for is_sparse in (False, True):
        keras.utils.set_random_seed(0)
        model = table_model()
        if is_sparse:
            use_sparse_gradients(model)
        model.compile(RowwiseAdagrad(), "mse")
        try:
            fit(model, np.where(IDS[:8] == 0, 99, IDS[:8]), Y[:8])
            outcomes.append(int(array(model.optimizer.skipped_steps)))
        except Exception as error:
            outcomes.append(type(error))
    assert outcomes[0] == outcomes[1] != 0


def test_a_loaded_model_needs_the_call_again(tmp_path, received):
    model, _ = trained(True, lambda: RowwiseAdagrad(0.1), table_model)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    use_sparse_gradients(loaded)
    received.clear()
    fit(loaded, IDS, Y)
    assert received == {"t_table"}
    fit(model, IDS, Y)
    assert_same(loaded.get_weights(), model.get_weights())


def test_bad_arguments():
    model = table_model()
    with pytest.raises(ValueError, match="`layers` must be `Embedding` layers"):
        use_sparse_gradients(model, [layers.Embedding(2, 2)])
    with pytest.raises(ValueError, match="holds `Embedding` layers"):
        use_sparse_gradients(keras.Sequential([layers.Dense(1)]))


@pytest.mark.backend("jax")
def test_nnx_mode_is_named_as_the_cause_of_dense_gradients():
    program = """
import tests.overheads
import warnings, keras, keras_optim, numpy as np
model = keras.Sequential([keras.layers.Embedding(9, 2)])
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", UserWarning)
    keras_optim.use_sparse_gradients(model)
    model.compile(keras_optim.RowwiseAdagrad(), "mse")
    model.fit(np.arange(4), np.ones((4, 2)), verbose=0)
print(*(x.message for x in caught if "sparse" in str(x.message)), sep="|")
"""
    output = processes.run("-c", program, KERAS_NNX_ENABLED="true")
    (message,) = output.splitlines()[-1].split("|")
    assert "cannot be sparse: Keras is in NNX mode" in message
