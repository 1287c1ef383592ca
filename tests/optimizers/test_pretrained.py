"""Which weights AutoMuon takes for pretrained, and how that is kept."""

import contextlib
import gc
import io
import weakref

import keras
import numpy as np
import pytest
from keras import layers

from keras_optim import AdamW
from keras_optim import AutoMuon
from keras_optim import Group
from tests.helpers import array
from tests.helpers import normal

BODY = ["first", "norm", "second"]


def network(*top, seed=0):
    keras.utils.set_random_seed(seed)
    return keras.Sequential(
        [
            keras.Input((48,)),
            layers.Dense(48, name="first"),
            layers.LayerNormalization(name="norm"),
            layers.Dense(48, name="second"),
            *(top or [layers.Dense(3, name="head")]),
        ]
    )


def learned(model, names=BODY):
    """Gives layers what training leaves: a few strong directions."""
    for seed, name in enumerate(names):
        for weight in model.get_layer(name).weights:
            shapes = [weight.shape[:-1] + (2,), (2, weight.shape[-1])]
            left, right = normal(shapes, seed)
            weight.assign(array(weight) + 0.1 * left @ right)
    return model


def built(model, **options):
    model.compile(AutoMuon(**options), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def step(model):
    weights = model.trainable_variables
    grads = normal([w.shape for w in weights], 0)
    model.optimizer.apply(list(map(keras.ops.array, grads)), weights)
    return model


def pretrained(model):
    """The names of the layers whose weights count so. All of one agree."""
    flags = [v for v in model.optimizer.variables if "is_pretrained" in v.name]
    by_layer = {}
    for weight, flag in zip(model.trainable_variables, flags, strict=True):
        name = weight.path.split("/")[-2]
        assert by_layer.setdefault(name, float(array(flag))) == array(flag)
    return [name for name, flag in by_layer.items() if flag > 0]


@pytest.mark.parametrize(
    "initializer",
    [
        "glorot_uniform",
        "he_normal",
        "truncated_normal",
        "orthogonal",
        "identity",
        "zeros",
        "ones",
        keras.initializers.RandomUniform(5, 6),
    ],
)
def test_no_initializer_looks_pretrained(initializer):
    stack = [
        layers.Dense(n, kernel_initializer=initializer, use_bias=n > 2)
        for n in (300, 2, 40, 1)
    ]
    assert pretrained(built(network(*stack))) == []


def test_fresh_layers_of_each_kind_are_fresh():
    x = tokens = keras.Input((4,), dtype="int32")
    x = layers.Conv1D(8, 3)(layers.Embedding(50, 8)(x))
    x = layers.BatchNormalization()(layers.DepthwiseConv1D(2)(x))
    x = layers.LSTM(8)(layers.MultiHeadAttention(2, 4)(x, x))
    assert pretrained(built(keras.Model(tokens, x))) == []


@pytest.mark.parametrize("use_bias", [True, False])
def test_a_new_head_on_a_trained_body(use_bias):
    top = [layers.Dense(48, use_bias=use_bias), layers.LayerNormalization()]
    model = learned(network(*top, layers.Dense(3, use_bias=use_bias)))
    assert pretrained(built(model)) == BODY


def test_a_layer_that_shows_nothing_goes_with_its_neighbours():
    assert pretrained(built(learned(network(), ["first", "second"]))) == BODY


def test_the_norm_that_ends_a_trained_body():
    top = layers.LayerNormalization(name="last"), layers.Dense(3)
    model = learned(network(*top), [*BODY, "last"])
    assert pretrained(built(model)) == [*BODY, "last"]


def test_a_new_head_with_the_classes_priors_as_its_bias():
    model = learned(network())
    model.get_layer("head").bias.assign(np.log([0.1, 0.2, 0.7]))
    assert pretrained(built(model)) == BODY


def test_new_layers_with_random_biases():
    top = [layers.Dense(n, bias_initializer="uniform") for n in (48, 3)]
    assert pretrained(built(learned(network(*top)))) == BODY


@pytest.mark.backend("torch")
def test_a_new_torch_module():
    import torch

    head = layers.TorchModuleWrapper(torch.nn.Linear(48, 3), name="head")
    flags = [
        array(v)
        for v in built(learned(network(head))).optimizer.variables
        if "is_pretrained" in v.name
    ]
    assert flags == [1] * 6 + [0] * 2


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_random_scale_is_no_evidence(is_frozen):
    stack = [
        layers.Dense(48, use_bias=False, trainable=not is_frozen),
        layers.BatchNormalization(gamma_initializer="uniform", center=False),
        layers.Dense(48, use_bias=False),
        layers.BatchNormalization(gamma_initializer="uniform", center=False),
    ]
    model = keras.Sequential([keras.Input((8,)), *stack, layers.Dense(1)])
    assert pretrained(built(model)) == []


def test_a_table_of_constants_in_a_model_that_fit_builds():
    left, right = normal([(60, 2), (2, 40)], 0)
    vectors = keras.initializers.Constant(left @ right)
    table = layers.Embedding(60, 40, vectors, name="table")
    model = keras.Sequential([table, layers.Dense(1, name="head")])
    model.compile(AutoMuon(), "mse")
    model.fit(np.arange(60), np.ones((60, 1)), batch_size=60, verbose=0)
    assert pretrained(model) == ["table"]
    # The first of 15 updates of warm-up moves each entry by the step size.
    moved = np.abs(array(table.embeddings) - left @ right).max()
    assert moved == pytest.approx(0.005 * np.std(left @ right) / 15, 0.05)


@pytest.mark.parametrize(("inputs", "expected"), [(3, ["stem"]), (40, [])])
def test_a_first_layer_is_new_if_its_size_would_show_training(inputs, expected):
    stem = layers.Dense(48, use_bias=False, name="stem")
    body = learned(network()).layers
    model = keras.Sequential([keras.Input((inputs,)), stem, *body])
    assert pretrained(built(model)) == expected + BODY


def test_trained_norms_between_frozen_kernels():
    model = learned(network())
    for name in ("first", "second"):
        model.get_layer(name).trainable = False
    assert pretrained(built(model)) == ["norm"]


def test_lora_s_factors_are_new_and_the_biases_beside_them_are_not():
    model = learned(network())
    model.get_layer("norm").trainable = False
    for name in ("first", "second"):
        model.get_layer(name).enable_lora(2)
    sizes = [
        float(array(v))
        for v in built(model).optimizer.variables
        if v.name.endswith("step_size")
    ]
    adapted = [0.001, 0.057 / 48**0.5, 0.0035]
    assert sizes == pytest.approx([*adapted * 2, 0.07 / 48**0.5, 0.02])


@pytest.mark.parametrize(
    ("choose", "expected"),
    [
        (lambda model: True, [*BODY, "head"]),
        (lambda model: False, []),
        (lambda model: "head", ["head"]),
        (lambda model: ["fir*", model.layers[1]], ["first", "norm"]),
        (lambda model: lambda weight: "second" in weight.path, ["second"]),
    ],
)
def test_the_argument_overrules_the_look(choose, expected, tmp_path):
    model = learned(network())
    assert pretrained(built(model, pretrained=choose(model))) == expected
    model.save(tmp_path / "model.keras")
    assert (
        pretrained(keras.saving.load_model(tmp_path / "model.keras"))
        == expected
    )


def test_a_group_may_overrule_it_with_a_boolean():
    groups = [Group("norm", options={"pretrained": False})]
    model = built(learned(network()), groups=groups)
    assert pretrained(model) == ["first", "second"]
    with pytest.raises(ValueError, match="`pretrained`.*in a `Group`"):
        built(model, groups=[Group("*", options={"pretrained": "norm"})])


def test_a_pattern_that_matches_nothing_is_refused_and_leaves_no_state():
    model = network()
    message = (
        "`pretrained` must be 'auto', True, False, or.*'imagenet' matches no"
    )
    with pytest.raises(ValueError, match=message):
        AutoMuon(pretrained="imagenet", model=model)
    with pytest.raises(ValueError, match=message):
        model.compile(AutoMuon(pretrained="imagenet"), "mse")
    assert not model.compiled
    optimizer = AutoMuon(pretrained="imagenet")
    with pytest.raises(ValueError, match=message):
        optimizer.build([keras.Variable(1.0)])
    assert not optimizer.built


def test_the_optimizer_keeps_no_layer_alive():
    model = network()
    optimizer = built(model, pretrained=model.layers[0]).optimizer
    layer, model = weakref.ref(model.layers[0]), None
    keras.backend.clear_session()
    gc.collect()
    assert layer() is None and optimizer.built


def test_summary_shows_the_step_and_the_decision():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        built(learned(network())).optimizer.summary()
    rows = [x.replace("│", " ").split() for x in printed.getvalue().split("\n")]
    cells = {row[0].partition("/")[2]: " ".join(row) for row in rows if row}
    assert "0.001 yes" in cells["norm/gamma"]
    assert "0.02 no" in cells["head/bias"]


def test_only_the_head_and_its_bias_may_grow():
    """The two layers have the same path, each in a model of its own."""
    starts = [keras.Input((4,)) for _ in range(2)]
    inner = [keras.Model(x, layers.Dense(4, name="x")(x)) for x in starts]
    x = keras.Input((4,))
    optimizer = built(keras.Model(x, inner[1](inner[0](x)))).optimizer
    flags = [array(v) for v in optimizer.variables if "can_grow" in v.name]
    assert flags == [0, 1, 1]


def test_weights_that_come_after_build_count():
    model = built(network())
    assert pretrained(model) == []
    assert pretrained(step(learned(model))) == BODY


@pytest.mark.parametrize(("batches", "expected"), [(1, BODY), (12, [])])
def test_weights_that_are_set_after_a_trial_step_count(batches, expected):
    """Later, they are taken for an earlier point of the same run."""
    model, (x, y) = built(network()), normal([(4, 48), (4, 3)], 0)
    for _ in range(batches):
        model.train_on_batch(x, y)
    model.set_weights(learned(network(seed=1)).get_weights())
    model.train_on_batch(x, y)
    assert pretrained(model) == expected


@pytest.mark.backend("tensorflow", "torch")
def test_so_do_those_that_the_framework_loads(tmp_path):
    source, model = learned(network()), built(network(seed=1))
    for theirs, ours in zip(source.weights, model.weights):
        if keras.backend.backend() == "torch":
            ours.value.data.copy_(theirs.value.data)
        else:
            ours.value.assign(theirs.value)
    assert pretrained(step(model)) == BODY


def test_a_model_that_was_saved_before_its_optimizer_was_built(tmp_path):
    model = learned(network())
    model.compile(AutoMuon(), "mse")
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.fit(np.ones((2, 48)), np.ones((2, 3)), verbose=0)
    assert pretrained(model) == BODY


def test_a_file_of_another_optimizer(tmp_path):
    source, model = learned(network()), built(network(seed=1))
    source.compile(AdamW(), "mse")
    step(source).save_weights(tmp_path / "adamw.weights.h5")
    with pytest.warns(UserWarning):
        model.load_weights(tmp_path / "adamw.weights.h5")
    assert pretrained(step(model)) == BODY


def by_file(source, model, folder):
    source.save_weights(folder / "run.weights.h5")
    model.load_weights(folder / "run.weights.h5")


def by_list(source, model, folder):
    model.set_weights(source.get_weights())
    model.optimizer.set_weights(list(map(array, source.optimizer.variables)))


def by_name(source, model, folder):
    model.set_weights(source.get_weights())
    for i, theirs in enumerate(source.optimizer.variables):
        model.optimizer.variables[i].assign(array(theirs))


def from_scratch():
    model = built(network())
    for _ in range(11):
        step(model)
    return step(learned(model))


@pytest.mark.parametrize("load", [by_file, by_list])
def test_the_argument_overrules_a_loaded_run(load, tmp_path):
    model = built(network(seed=1), pretrained=True)
    load(from_scratch(), model, tmp_path)
    assert pretrained(step(model)) == [*BODY, "head"]
    state = {v.name.split("_", 1)[-1]: v for v in model.optimizer.variables}
    size = 0.005 * np.sqrt(np.mean(array(model.layers[0].kernel) ** 2))
    ours = next(v for k, v in state.items() if "first_kernel_step_size" in k)
    assert array(ours) == pytest.approx(size, 0.01)


@pytest.mark.parametrize("load", [by_file, by_list, by_name])
def test_a_run_from_scratch_stays_one_when_it_resumes(load, tmp_path):
    source, model = from_scratch(), built(network(seed=1))
    load(source, model, tmp_path)
    assert pretrained(step(source)) == pretrained(step(model)) == []
    for ours, theirs in zip(model.get_weights(), source.get_weights()):
        np.testing.assert_array_equal(ours, theirs)


def test_the_decision_outlasts_a_reset():
    model = step(built(learned(network())))
    model.optimizer.reset_state()
    assert pretrained(model) == BODY


@pytest.mark.backend("tensorflow")
def test_layers_that_are_built_inside_the_first_traced_step():
    import tensorflow as tf

    class Classifier(keras.Model):
        def __init__(self):
            super().__init__()
            self.body = learned(network(layers.Identity()))
            self.head = layers.Dense(3, name="head")

        def call(self, x):
            return self.head(self.body(x))

    model = Classifier()
    model.compile(AutoMuon(), "mse")

    @tf.function
    def train(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x))
        weights = model.trainable_variables
        model.optimizer.apply(tape.gradient(loss, weights), weights)

    train(tf.ones((2, 48)))
    assert pretrained(model) == BODY
