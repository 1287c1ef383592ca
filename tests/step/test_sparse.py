import keras
import numpy as np
import pytest

from keras_optim import SGD
from keras_optim import AdamW
from keras_optim import RowwiseAdagrad
from keras_optim import SparseRows
from tests.helpers import BACKEND
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import normal
from tests.references import rules

LAZY = {
    "rowwise": RowwiseAdagrad,
    "lazy": lambda *a, **k: AdamW(*a, lazy=True, **k),
}
every_lazy = pytest.mark.parametrize("make", LAZY.values(), ids=LAZY)


def densified(gradient, shape):
    total = np.zeros(shape)
    np.add.at(total, np.array(gradient.indices, int), gradient.values)
    return total


@every_lazy
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay_mode": "decay_then_clip", "global_clipnorm": 1},
        {
            "gradient_accumulation_steps": 2,
            "clipvalue": 0.5,
            "state_dtype": "sfp8",
        },
        {"state_dtype": "sfp8", "fast_path": False},
    ],
    ids=str,
)
def test_only_touched_rows_change_in_either_form(make, options):
    weights = normal([(300, 4)], 0)
    sparse, dense = (
        Run(make(0.1, weight_decay=0.1, **options), weights) for _ in "ab"
    )
    for t, indices in enumerate([[7, 299, 7], [5, 7, 5], [0, 5, 9], [9, 9, 9]]):
        gradient = SparseRows(indices, normal([(3, 4)], t)[0])
        sparse.compiled_step([gradient])
        dense.step([densified(gradient, (300, 4))])
    assert_close(sparse.updates, dense.updates)
    assert np.flatnonzero(sparse.updates[0].any(1)).tolist() == [
        0,
        5,
        7,
        9,
        299,
    ]


@pytest.mark.parametrize("steps", [None, 2])
def test_a_listed_row_decays_even_if_its_gradient_is_zero(steps):
    optimizer = RowwiseAdagrad(
        1, weight_decay=0.5, gradient_accumulation_steps=steps
    )
    run = Run(optimizer, [np.ones((3, 2))])
    run.steps([[SparseRows([1], np.zeros((1, 2)))], [SparseRows([], [])]])
    assert run.weights[0][:, 0].tolist() == [1, 0.5, 1]


def test_coupled_decay_of_touched_rows_counts_towards_the_norm():
    optimizer = RowwiseAdagrad(
        1,
        1.0,
        weight_decay=1,
        weight_decay_mode="decay_then_clip",
        global_clipnorm=1,
    )
    run = Run(optimizer, [np.full((4, 2), 2.0)])
    run.step([SparseRows([2, 2, 2], [[1, 2], [0, 0], [0, 0]])])
    truth = -rules.rowwise_adagrad(np.array([[0.6, 0.8]]), {}, 1, epsilon=1)
    assert_close([run.updates[0][2:3]], [truth])


def test_max_norm_scales_touched_rows_only():
    run = Run(RowwiseAdagrad(0, max_norm=1), [[[3, 4], [6, 8], [0.3, 0.4]]])
    run.step([SparseRows([0, 2], np.ones((2, 2)))])
    assert_close(run.weights, [[[0.6, 0.8], [6, 8], [0.3, 0.4]]], 1e-6)


def test_row_wise_state_is_four_bytes_a_row():
    sizes = [
        sum(
            array(v).nbytes
            for v in Run(
                RowwiseAdagrad(), [np.ones((n, 8))]
            ).optimizer.variables
        )
        for n in (100, 200)
    ]
    assert sizes[1] - sizes[0] == 400


@pytest.mark.parametrize("make", [RowwiseAdagrad, SGD])
def test_an_index_out_of_range_changes_nothing(make):
    run = Run(make(skip_nonfinite=False), normal([(4, 2), (3,)], 0))
    before = run.snapshot()
    for index in (-1, 4):
        grads = [SparseRows([0, index], np.ones((2, 2))), np.ones(3)]
        with pytest.raises(ValueError, match="does not have.*w0: 4"):
            run.step(grads)
        if BACKEND != "torch":
            run.compiled_step(grads)
    wraps_to_zero = SparseRows(np.array([2**32]), np.ones((1, 2), "float32"))
    with pytest.raises(ValueError, match="does not have"):
        run.optimizer.apply([wraps_to_zero], run.variables[:1])
    assert run.snapshot() == before
    assert run.skipped == (0 if BACKEND == "torch" else 2)


@every_lazy
def test_a_sparse_nan_is_skipped(make):
    run = Run(make(), normal([(4, 2)], 0))
    before = run.snapshot()
    run.compiled_step([SparseRows([1, 3], [[1, 1], [np.nan, 1]])])
    assert run.snapshot() == before and run.skipped == 1


def test_malformed_rows_are_refused():
    run = Run(SGD(), [np.ones((4, 2))])
    with pytest.raises(ValueError, match="needs n integer indices and n rows"):
        run.step([SparseRows([0, 1], np.ones((3, 2)))])


@pytest.mark.backend("tensorflow", "torch")
@pytest.mark.parametrize("rule", ["Muon", "Adagrad", "RowwiseAdagrad"])
def test_the_backend_s_own_sparse_form(rule):
    from tests.cases import make

    rows = SparseRows([2, 0, 2], normal([(3, 3)], 1)[0])
    if BACKEND == "torch":
        import torch

        gradient = torch.sparse_coo_tensor(
            [rows.indices], rows.values, (4, 3), check_invariants=True
        )
        forms = [gradient, gradient.to_dense().to_sparse()]
    else:
        import tensorflow as tf

        forms = [
            tf.IndexedSlices(
                tf.constant(rows.values),
                tf.constant(rows.indices, "int64"),
                [4, 3],
            )
        ]
    truth = (
        Run(make(rule), normal([(4, 3)], 0))
        .step([densified(rows, (4, 3))])
        .updates
    )
    for form in forms:
        run = Run(make(rule), normal([(4, 3)], 0))
        run.optimizer.apply([form])
        assert_close(run.updates, truth)


@pytest.mark.parametrize(
    "options",
    [{}, {"lazy": True, "loss_scale_factor": 8.0, "clipnorm": 1.0}],
    ids=str,
)
def test_a_repeated_id_takes_one_step_through_fit(options):
    table = keras.layers.Embedding(10, 2, embeddings_initializer="zeros")
    model = keras.Sequential([keras.Input((), dtype="int32"), table])
    model.compile(AdamW(0.1, **options), "mse")
    model.fit(np.full(64, 3), np.ones((64, 2)), batch_size=64, verbose=0)
    assert_close(
        model.get_weights(), [np.outer(np.arange(10) == 3, [0.1, 0.1])]
    )


def test_a_dense_row_is_touched_unless_it_is_all_zero(fast_path):
    optimizer = RowwiseAdagrad(
        0.5, weight_decay=0.5, skip_nonfinite=False, fast_path=fast_path
    )
    gradient = np.zeros((5, 40))
    gradient[1:, 17] = [1, -1, -0.0, np.nan]
    gradient[1, 18] = -1  # This row adds up to zero.
    run = Run(optimizer, [np.ones((5, 40))]).compiled_step([gradient])
    # Decay alone moves the entries whose own gradient is zero.
    assert run.updates[0][:4, 0].tolist() == [0, -0.25, -0.25, 0]
    assert np.isnan(run.weights[0][4, 17])


@pytest.mark.parametrize("micro_batches", [None, 2])
def test_a_masked_id_is_not_touched_in_fit(micro_batches):
    table = keras.layers.Embedding(3, 1, "ones", mask_zero=True)
    pooling = keras.layers.GlobalAveragePooling1D()
    model = keras.Sequential([keras.Input((2,), dtype="int32"), table, pooling])
    optimizer = AdamW(
        0.1, 1.0, lazy=True, gradient_accumulation_steps=micro_batches
    )
    model.compile(optimizer, lambda _, output: output)
    x = np.array([[0, 1]] * (micro_batches or 1))
    model.fit(x, x[:, :1], batch_size=1, verbose=0)
    assert model.get_weights()[0].ravel() == pytest.approx([1, 0.8, 1], 1e-5)
