import gc
import warnings
import weakref

import keras
import numpy as np
import pytest
from keras import layers
from keras import ops

from keras_optim import SOAP
from keras_optim import AdamW
from keras_optim import Group
from keras_optim import Muon
from tests.helpers import array

with_and_without_model = pytest.mark.parametrize(
    "given", [None, False, True], ids=["names", "compiled", "given"]
)


def routing(model, given=False, cls=Muon, **options):
    """The matrices of each weight that gets the optimizer's own rule.

    If `given` is None, the weights are copies that belong to no layer.
    """
    optimizer = cls(model=model if given else None, **options)
    weights = model.trainable_variables
    if given is False:
        model.compile(optimizer)
    with warnings.catch_warnings():
        if given is None:
            warnings.filterwarnings("ignore", "This optimizer does not know")
        optimizer.build(list(map(bare, weights)) if given is None else weights)
    records = optimizer.routing
    assert [r.path for r in records] == [
        v.path for v in model.trainable_variables
    ]
    assert all(
        r.reason and (r.rule == "adamw") == (not r.matrices) for r in records
    )
    return {r.path: r.matrices for r in records if r.matrices}


def bare(weight):
    copy = keras.Variable("zeros", weight.shape, name=weight.name)
    copy._path = weight.path
    return copy


def around(layer, shape, calls=1, dtype="float32"):
    x = keras.Input(shape, dtype=dtype)
    return keras.Model(x, layers.Dense(1, name="head")(layer(*[x] * calls)))


def mlp(*names):
    x = inputs = keras.Input((4,))
    for name in names:
        x = layers.Dense(4, name=name)(x)
    return keras.Model(inputs, x)


class Weights(layers.Layer):
    def __init__(self, name, **shapes):
        super().__init__(name=name)
        self.shapes = shapes

    def build(self, _):
        self.held = [self.add_weight(s, name=n) for n, s in self.shapes.items()]

    def call(self, x):
        return x


class Mixture(layers.Layer):
    def __init__(self):
        super().__init__(name="moe")
        self.gate = layers.Dense(3, name="gate")
        self.experts = Weights("experts", expert_up=(3, 8, 5))

    def call(self, x):
        return self.experts(x) * ops.sum(self.gate(x))


def attention(*projections, out):
    names = ("query", "key", "value", "attention_output")
    return {f"a/{n}/kernel": [m] for n, m in zip(names, [*projections, out])}


IMAGE, SEQUENCE = (8, 8, 4), (5, 8)
LAYERS = {
    "attention": (
        lambda: layers.MultiHeadAttention(2, 3, name="a"),
        SEQUENCE,
        attention(*[(8, 6)] * 3, out=(6, 8)),
    ),
    "attention without bias": (
        lambda: layers.MultiHeadAttention(
            2, 3, use_bias=False, output_shape=(2, 5), name="a"
        ),
        SEQUENCE,
        attention(*[(8, 6)] * 3, out=(6, 10)),
    ),
    "grouped attention": (
        lambda: layers.GroupQueryAttention(3, 4, 2, use_bias=False, name="a"),
        SEQUENCE,
        attention((8, 12), (8, 6), (8, 6), out=(12, 8)),
    ),
    "conv1d": (
        lambda: layers.Conv1D(6, 3, name="a"),
        SEQUENCE,
        {"a/kernel": [(24, 6)]},
    ),
    "conv2d": (
        lambda: layers.Conv2D(6, 3, use_bias=False, name="a"),
        IMAGE,
        {"a/kernel": [(36, 6)]},
    ),
    "transposed": (
        lambda: layers.Conv2DTranspose(6, 3, name="a"),
        IMAGE,
        {"a/kernel": [(36, 6)]},
    ),
    "depthwise": (
        lambda: layers.DepthwiseConv2D(3, depth_multiplier=2, name="a"),
        IMAGE,
        {},
    ),
    "depthwise without bias": (
        lambda: layers.DepthwiseConv2D(3, use_bias=False),
        IMAGE,
        {},
    ),
    "separable": (
        lambda: layers.SeparableConv2D(6, 3, name="a"),
        IMAGE,
        {"a/pointwise_kernel": [(4, 6)]},
    ),
    "gru": (
        lambda: layers.GRU(2, name="a"),
        SEQUENCE,
        {
            "a/gru_cell/kernel": [(8, 6)],
            "a/gru_cell/recurrent_kernel": [(2, 6)],
        },
    ),
    "two-axis norm": (
        lambda: layers.LayerNormalization(axis=(1, 2)),
        SEQUENCE,
        {},
    ),
    "prelu": (layers.PReLU, IMAGE, {}),
    "embedding": (lambda: layers.Embedding(9, 4), (5,), {}),
    "named like a table": (
        lambda: layers.Dense(3, name="embedding_projection"),
        (8,),
        {"embedding_projection/kernel": [(8, 3)]},
    ),
    "experts": (Mixture, (8,), {"moe/experts/expert_up": [(8, 5)] * 3}),
    "custom": (
        lambda: Weights(
            "a", w=(3, 5), pos_embedding=(1, 4, 5), token=(1, 1, 5)
        ),
        (8,),
        {"a/w": [(3, 5)]},
    ),
}


@with_and_without_model
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.backend_neutral
def test_keras_s_layers_need_no_help(name, given):
    """Routing reads Keras's layers, names and shapes, and takes no step."""
    make, shape, expected = LAYERS[name]
    assert (
        routing(around(make(), shape, 1 + ("attention" in name)), given)
        == expected
    )


@with_and_without_model
def test_lora_factors_share_one_rule(given):
    layer = layers.MultiHeadAttention(2, 3, name="a")
    model = around(layer, SEQUENCE, 2)
    for dense in (layer.query_dense, layer.output_dense):
        dense.enable_lora(4)
    factors = [m for path, m in routing(model, given).items() if "lora" in path]
    assert factors == [[(8, 8)], [(4, 3)], [(6, 4)], [(4, 8)]]


def test_equations_settle_what_names_cannot():
    model = around(layers.EinsumDense("ad,hds->ahs", (2, 3), name="mix"), (8,))
    with pytest.warns(
        UserWarning, match=r"mix/kernel \(2, 8, 3\).*`input_axes`"
    ) as caught:
        assert routing(model, None) == {}
    assert [w.category for w in caught].count(UserWarning) == 1
    assert routing(model) == {"mix/kernel": [(8, 6)]}
    assert routing(model, None, groups=[Group("mix", input_axes=1)]) == {
        "mix/kernel": [(8, 6)]
    }
    assert routing(model, None, groups=[Group("mix", rule="adamw")]) == {}
    experts = around(
        layers.EinsumDense("aed,edf->aef", (5, 3), name="mix"), SEQUENCE
    )
    assert routing(experts, True) == {"mix/kernel": [(8, 3)] * 5}


def test_the_guess_at_the_head_says_that_it_is_one():
    model, optimizer = mlp("a", "b"), Muon()
    with pytest.warns(UserWarning, match="Pass `model=`") as caught:
        optimizer.build(model.trainable_variables)
    assert [w.category for w in caught].count(UserWarning) == 1
    assert [r.rule for r in optimizer.routing] == [
        "muon",
        "adamw",
        "adamw",
        "adamw",
    ]
    assert "taken for the only output head" in optimizer.routing[2].reason


class TwoHeads(keras.Model):
    def __init__(self):
        super().__init__(name="m")
        self.x, self.y, self.body = (
            layers.Dense(4, name=n) for n in ("x", "y", "body")
        )

    def call(self, inputs):
        hidden = self.body(inputs)
        return {"x": ops.softmax(self.x(hidden)), "y": self.y(hidden) / 2}


@pytest.mark.parametrize("cls", [Muon, SOAP])
def test_the_model_reveals_its_heads(cls):
    def hidden(outputs):
        return {
            p.split("/")[-2]
            for p in routing(keras.Model(x, outputs), True, cls)
        }

    x = keras.Input((4,))
    a = layers.Dense(4, name="a")(x)
    b, c = (layers.Dense(4, name=name)(a) for name in "bc")
    assert hidden([layers.Softmax()(b), c]) == {"a"}
    assert hidden(layers.Concatenate()([b, c])) == {"a"}
    assert hidden(layers.LayerNormalization()(b)) == {"a", "b"}
    assert hidden(a + b) == {"a", "b"}
    assert hidden(mlp("d", "e")(a)) == {"a", "d"}
    assert hidden(TwoHeads()(a)) == {"a", "body"}
    subclassed = TwoHeads()
    subclassed(np.ones((1, 4)))
    assert list(routing(subclassed, True, cls)) == ["m/body/kernel"]
    assert not subclassed.body._inbound_nodes


def test_patterns_match_whole_segments():
    model = mlp("dense_1", "dense_10", "head", "out")
    kept = {"dense_10/kernel", "head/kernel"}
    assert routing(model, exclude_layers=["dense_1"]).keys() == kept
    assert routing(model, exclude_layers="dense_1/kernel").keys() == kept
    assert list(routing(model, exclude_layers="dense_*")) == ["head/kernel"]
    with pytest.raises(
        ValueError, match=r"'haed' matches no.*closest.*\['head/"
    ):
        routing(model, exclude_layers="haed")
    with pytest.raises(
        ValueError, match=r"such as 'dense_\*'.*regular expression"
    ):
        Muon(exclude_layers=[r"^dense_\d+"])


def test_exclude_embeddings_false():
    model = around(layers.Embedding(9, 4, name="a"), (5,))
    assert routing(model, exclude_embeddings=False) == {
        "a/embeddings": [(9, 4)]
    }


def test_later_groups_override_field_by_field():
    model = mlp("a", "b", "c")
    frozen = model.layers[2]
    frozen.trainable = False
    optimizer = Muon(
        adam_lr_ratio=2,
        model=model,
        groups=[
            Group(model, learning_rate_scale=0.5, rule="sgd"),
            Group([model.layers[1].kernel, "c/kernel", frozen], rule="muon"),
            Group("c/bias", rule="adamw"),
            Group("a", learning_rate_scale=3),
        ],
    )
    optimizer.build(model.trainable_variables)
    actual = [(r.rule, r.learning_rate_scale) for r in optimizer.routing]
    assert actual == [("muon", 3), ("sgd", 3), ("muon", 0.5), ("adamw", 1)]
    assert not {id(v) for v in optimizer.variables} & {
        id(w) for w in model.weights
    }


def test_references_are_dropped_at_build():
    model = mlp("a", "b")
    optimizer = Muon(model=model, groups=[Group(model, weight_decay=0)])
    optimizer.build(model.trainable_variables)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            lambda: {"groups": [Group("a", splits=3)]},
            "`splits` must cut the last axis, of 4",
        ),
        (
            lambda: {"groups": [Group("a", input_axes=2)]},
            r"must lie in \[-2, 2\)",
        ),
        (
            lambda: {"groups": [Group("a", input_axes=[0, 1])]},
            "leave an output axis",
        ),
        (lambda: {"groups": [Group("bias", rule="muon")]}, "only biases"),
        (lambda: {"groups": [Group(mlp("z"), rule="sgd")]}, "holds none"),
        (lambda: {"model": mlp("z")}, "holds none"),
    ],
)
def test_a_failed_build_names_the_cause_and_creates_nothing(options, message):
    optimizer = Muon(**options())
    count = len(optimizer.variables)
    with pytest.raises(ValueError, match=message):
        optimizer.build(mlp("a", "b").trainable_variables)
    assert not optimizer.built and len(optimizer.variables) == count


def test_exclusions_from_decay_add_up_and_are_saved():
    model, optimizer = mlp("a", "b", "c"), AdamW(1, 0.5)
    optimizer.exclude_from_weight_decay(var_names=["^bi"])
    optimizer.exclude_from_weight_decay(
        var_names=["a", "typo"], var_list=[model.layers[2].kernel]
    )
    copy = AdamW.from_config(optimizer.get_config())
    for candidate in (optimizer, copy):
        model.set_weights([np.ones(w.shape) for w in model.weights])
        with pytest.warns(UserWarning, match="'typo', which matches no"):
            candidate.apply(
                [ops.zeros(w.shape) for w in model.weights], model.weights
            )
        assert [array(w).mean() for w in model.weights] == [1, 1, 1, 1, 0.5, 1]


def test_excluding_everything_from_decay():
    model, optimizer = mlp("a"), AdamW(1, 0.5)
    before = model.get_weights()
    optimizer.exclude_from_weight_decay(model.weights)
    optimizer.apply([ops.zeros(w.shape) for w in model.weights], model.weights)
    np.testing.assert_array_equal(model.get_weights()[0], before[0])


def test_summary(capsys):
    model = mlp("a", "b")
    optimizer = Muon(model=model)
    with pytest.raises(ValueError, match="needs a built optimizer"):
        optimizer.summary()
    optimizer.build(model.trainable_variables)
    optimizer.summary()
    text = capsys.readouterr().out
    for part in (
        "a/kernel",
        "muon: 16 params, 64 bytes",
        "adamw: 24 params, 192 bytes",
        "Newton-Schulz in",
    ):
        assert part in text
    assert "plain" not in text


@pytest.mark.backend("torch")
@pytest.mark.parametrize("model_is", ["wrapper", "compiled", "given"])
def test_torch_modules_go_by_their_types(model_is):
    from torch import nn

    module = nn.Sequential(
        nn.Embedding(50, 6),
        nn.Conv1d(4, 8, 3),
        nn.Conv1d(8, 8, 1, groups=8),
        nn.ConvTranspose1d(8, 5, 2),
        nn.Linear(5, 7),
        nn.LayerNorm((5, 7)),
        nn.Linear(7, 2),
    )
    wrapper = keras.layers.TorchModuleWrapper(module, output_shape=(None, 5, 2))
    inputs = keras.Input((4,), dtype="int32")
    is_wrapper = model_is == "wrapper"
    model = wrapper if is_wrapper else keras.Model(inputs, wrapper(inputs))
    optimizer = Muon(model=None if model_is == "compiled" else model)
    if model_is == "compiled":
        model.compile(optimizer)
    optimizer.build(model.trainable_variables)
    pairs = zip(model.trainable_variables, optimizer.routing)
    assert [r.matrices for v, r in pairs if len(v.shape) > 1] == [
        *([], [(12, 8)], [], [(16, 5)], [(5, 7)]),
        *([], [], []),
    ]
