"""`diagnose()`, and the warnings of a loop of one's own."""

import contextlib
import io
import re

import keras
import numpy as np
import pytest

from keras_optim import SGD
from keras_optim import AdamW
from keras_optim import Muon
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import state_of

SHAPES = [(4, 3), (3,), (3, 2), (2,)]


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("step", [Run.step, Run.compiled_step])
def test_diagnose_equals_norms_computed_by_hand(step, fast_path):
    optimizer = Muon(loss_scale_factor=4, clipnorm=0.1, fast_path=fast_path)
    run, (grads,) = (
        Run(optimizer, normal(SHAPES, 0)),
        gradient_series(SHAPES, 1),
    )
    step(run, [grads[0] * np.nan, grads[1] * np.inf, *grads[2:]])
    first = [x.gradient_norm for x in optimizer.diagnose()]
    assert np.isnan(first[0]) and np.isinf(first[1]) and np.isfinite(first[2])
    step(run, [grads[0], None, *grads[2:]])
    records = optimizer.diagnose()
    assert [(x.path, x.rule, x.nonfinite_steps) for x in records] == [
        *(("w0", "muon", 1), ("w1", "adamw", 1)),
        *(("w2", "muon", 0), ("w3", "adamw", 0)),
    ]
    norms = [np.linalg.norm(g) / 4 * (i != 1) for i, g in enumerate(grads)]
    assert [x.gradient_norm for x in records] == pytest.approx(norms, 1e-6)
    sizes = list(map(np.linalg.norm, run.weights))
    assert [x.weight_norm for x in records] == pytest.approx(sizes)
    order = re.findall(r"w(\d)", str(records))
    assert order == ["1", "0", *("23" if norms[2] > norms[3] else "32")]


def test_a_nan_does_not_put_blame_on_a_large_gradient(fast_path):
    optimizer = SGD(fast_path=fast_path)
    run, (grads,) = (
        Run(optimizer, normal(SHAPES, 0)),
        gradient_series(SHAPES, 1),
    )
    run.step([grads[0] * np.nan, grads[1] * 1e25, *grads[2:]])
    records = optimizer.diagnose()
    assert [x.nonfinite_steps for x in records] == [1, 0, 0, 0]
    norm = np.linalg.norm(grads[1]) * 1e25
    assert records[1].gradient_norm == pytest.approx(norm, 1e-6)


@pytest.mark.backend("jax", "torch")  # TensorFlow refuses such names.
def test_names_stay_text():
    name, optimizer = "[bold]a[0]$x$:smile:", SGD()
    optimizer.build([keras.Variable([1.0], name=name)])
    assert name in str(optimizer.diagnose())
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        optimizer.summary()
    assert name in printed.getvalue()


def bad_step(run):
    grads = normal(SHAPES, 1)
    run.step([grads[0] * np.nan, grads[1] * np.nan, *grads[2:]])
    array(run.optimizer.skipped_steps)  # The device has finished.


@pytest.mark.cpu
@pytest.mark.parametrize(("sound", "patience"), [(0, 3), (2, 10)])
def test_an_eager_loop_warns_once_of_a_streak_of_skips(sound, patience):
    run = Run(AdamW(), normal(SHAPES, 0)).steps(gradient_series(SHAPES, sound))
    for _ in range(patience - 1):
        bad_step(run)
    with pytest.warns(
        UserWarning, match="output first: 'w1', 'w0'\\."
    ) as caught:
        for _ in range(2):  # JAX may see it one call late.
            bad_step(run)
    for _ in range(12):
        bad_step(run)
    assert [w.category for w in caught].count(UserWarning) == 1


def test_a_report_says_when_no_gradient_was_at_fault():
    run = Run(SGD(), [np.ones(1)]).step([[1.0]], skip=True)
    with pytest.warns(UserWarning, match="skipped 1 step.*No gradient was at"):
        run.optimizer.finalize_variable_values(run.variables)


@pytest.mark.backend("jax", "torch")
def test_stateless_apply_takes_a_list_without_the_statistics():
    run = Run(SGD(0.5), [np.ones(1)])
    state = [v.value for v in state_of(run.optimizer)]
    (weight,), new = run.optimizer.stateless_apply(
        state, [run.tensor([1.0])], [run.variables[0].value]
    )
    assert array(weight) == 0.5 and len(new) == len(state)


@pytest.mark.backend("tensorflow")
def test_a_training_function_can_be_exported(tmp_path):
    import tensorflow as tf

    run, module = Run(SGD(0.5), [np.ones(1)]), tf.Module()
    module.optimizer, module.weight = run.optimizer, run.variables[0]

    @tf.function(input_signature=[tf.TensorSpec((1,))])
    def train(gradient):
        run.optimizer.apply([gradient], run.variables)
        return run.variables[0].value.read_value()

    module.train = train
    tf.saved_model.save(module, tmp_path)
    assert tf.saved_model.load(tmp_path).train(tf.ones(1)) == 0.5
