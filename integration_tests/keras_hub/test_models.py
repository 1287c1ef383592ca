"""Routing of models that others wrote. `make test` installs what it needs.

Routing reads only Keras's layers, names and shapes, which all backends share.
"""

import math
import re
import warnings

import keras
import keras_hub
import numpy as np
import pytest

from keras_optim import Muon

models = keras_hub.models
D, F, H, K, S = 24, 40, 4, 2, 6
TEXT = {
    "vocabulary_size": 50,
    "num_layers": 2,
    "hidden_dim": D,
    "intermediate_dim": F,
}
GROUPED = {"num_query_heads": H, "num_key_value_heads": K}


def attention(key_heads):
    return {
        "query/kernel": [(D, H * S)],
        "(key|value)/kernel": [(D, key_heads * S)],
        "attention_output/kernel": [(H * S, D)],
    }


def gemma(lora=False):
    model = models.GemmaBackbone(**TEXT, **GROUPED, head_dim=S)
    if lora:
        model.enable_lora(3)
    return model


GATED = {
    "(gate|intermediate)_dense/kernel": [(D, F)],
    "output_dense/kernel": [(F, D)],
}
BY_HEAD = attention(H) | GATED
# For each model, the matrices of every weight that gets Muon, by its path.
CASES = {
    "llama": (
        lambda: models.LlamaBackbone(**TEXT, **GROUPED),
        attention(K) | GATED,
    ),
    "gemma": (
        gemma,
        attention(K)
        | {
            "ffw_gating(_2)?/kernel": [(D, F // 2)],
            "ffw_linear/kernel": [(F // 2, D)],
        },
    ),
    "gemma with lora": (
        lambda: gemma(lora=True),
        {
            "query/lora_kernel_a": [(D, H * 3)],
            "value/lora_kernel_a": [(D, K * 3)],
            "lora_kernel_b": [(3, S)],
        },
    ),
    "gpt2": (lambda: models.GPT2Backbone(**TEXT, num_heads=H), BY_HEAD),
    "gpt2 with its tied head": (
        lambda: models.GPT2CausalLM(models.GPT2Backbone(**TEXT, num_heads=H)),
        BY_HEAD,
    ),
    "bert": (
        lambda: models.BertTextClassifier(
            models.BertBackbone(**TEXT, num_heads=H), 3
        ),
        BY_HEAD | {"pooled_dense/kernel": [(D, D)]},
    ),
    "mixtral": (
        lambda: models.MixtralBackbone(**TEXT, **GROUPED, num_experts=3),
        attention(K)
        | {
            "expert_feedforward_(gate|intermediate)_dense": [(D, F)] * 3,
            "expert_feedforward_output_dense": [(F, D)] * 3,
        },
    ),
    "vit": (
        lambda: models.ViTImageClassifier(
            models.ViTBackbone((8, 8, 3), 4, 2, H, D, F), 3
        ),
        attention(H)
        | {
            "patch_embedding/kernel": [(48, D)],
            "dense_1/kernel": [(D, F)],
            "dense_2/kernel": [(F, D)],
        },
    ),
}
CONVOLUTIONAL = {
    "resnet": lambda: models.ResNetImageClassifier(
        models.ResNetBackbone(
            [8],
            [7],
            [64, 16],
            [1, 1],
            [1, 2],
            "bottleneck_block",
            image_shape=(32, 32, 3),
        ),
        3,
    ),
    "mobilenet": lambda: keras.applications.MobileNetV2(
        (32, 32, 3), 0.35, weights=None, classes=3
    ),
    "convnext": lambda: keras.applications.ConvNeXtTiny(
        weights=None, input_shape=(32, 32, 3), classes=3
    ),
}


@pytest.fixture(autouse=True)
def no_random_weights(monkeypatch):
    """Routing never looks at values, and drawing them is slow."""
    for cls in (
        keras.initializers.VarianceScaling,
        keras.initializers.TruncatedNormal,
    ):
        monkeypatch.setattr(
            cls,
            "__call__",
            lambda self, shape, dtype=None: np.full(shape, 0.01, "float32"),
        )


def check(model, expected):
    """`expected(weight)` gives the matrices, or none for AdamW."""
    weights = model.trainable_variables
    told, untold = (Muon(model=x, state_dtype="sfp8") for x in (model, None))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        told.build(weights)
    with pytest.warns(UserWarning, match="Pass `model=`"):
        untold.build(weights)
    routings = told.routing, untold.routing
    for weight, exact, guessed in zip(weights, *routings, strict=True):
        matrices = expected(weight)
        truth = (weight.path, "muon" if matrices else "adamw", matrices)
        assert (exact.path, exact.rule, exact.matrices) == truth
        if "taken for the only output head" not in guessed.reason:
            assert (guessed.path, guessed.rule, guessed.matrices) == truth
    assert any(record.matrices for record in routings[0])


@pytest.mark.backend_neutral
@pytest.mark.parametrize("name", CASES)
def test_transformers(name):
    build, table = CASES[name]
    if name == "mixtral":
        assert any("sparse_feedforward_gate" in w.path for w in build().weights)

    def expected(weight):
        found = (
            m for path, m in table.items() if re.search(f"{path}$", weight.path)
        )
        return next(found, [])

    check(build(), expected)


@pytest.mark.backend_neutral
@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_convolutional_networks(name):
    def expected(weight):
        *inputs, outputs = weight.shape or [1]
        is_hidden = weight.name == "kernel" and outputs != 3
        if not is_hidden or "depthwise" in weight.path:
            return []
        return [(math.prod(inputs), outputs)]

    check(CONVOLUTIONAL[name](), expected)
