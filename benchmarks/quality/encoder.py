"""Text classifiers on MiniLM's first blocks. They need `huggingface_hub`."""

import functools
from collections.abc import Sequence
from typing import Any

import huggingface_hub
import keras
import numpy as np
import safetensors.numpy
import tokenizers
from keras import layers

_MODEL, _WIDTH, _HEADS = "sentence-transformers/all-MiniLM-L6-v2", 384, 12


def tokenize(texts: Sequence[str], length: int) -> tuple[np.ndarray, ...]:
    """The tokens that occur, and each text as places among them. 0 pads."""
    file = huggingface_hub.hf_hub_download(_MODEL, "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(file)
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length)
    ids = np.array([x.ids for x in tokenizer.encode_batch(list(texts))])
    vocabulary, places = np.unique(ids, return_inverse=True)
    return vocabulary, places.reshape(ids.shape).astype("int32")


@functools.cache
def _weights() -> dict[str, np.ndarray]:
    file = huggingface_hub.hf_hub_download(_MODEL, "model.safetensors")
    return safetensors.numpy.load_file(file)


def _pretrained(layer: layers.Layer, name: str, x: Any) -> Any:
    y = layer(x)
    saved = _weights()
    layer.set_weights([saved[f"{name}.weight"].T, saved[f"{name}.bias"]])
    return y


def _dense(name: str, x: Any, units: int = _WIDTH) -> Any:
    return _pretrained(
        layers.Dense(units, name=name.replace(".", "_")), name, x
    )


def _norm(name: str, x: Any) -> Any:
    name += ".LayerNorm"
    norm = layers.LayerNormalization(epsilon=1e-12, name=name.replace(".", "_"))
    return _pretrained(norm, name, x)


def _block(name: str, x: Any, is_token: Any) -> Any:
    heads = layers.Reshape((-1, _HEADS, _WIDTH // _HEADS))
    q, k, v = (
        heads(_dense(f"{name}.attention.self.{part}", x))
        for part in ("query", "key", "value")
    )
    scores = keras.ops.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    padding = 1e4 * (1 - is_token[:, None, None, :])
    h = keras.ops.einsum(
        "bhqk,bkhd->bqhd", keras.ops.softmax(scores - padding), v
    )
    h = layers.Reshape((-1, _WIDTH))(h)
    h = _dense(f"{name}.attention.output.dense", h)
    x = _norm(f"{name}.attention.output", x + h)
    h = _dense(f"{name}.intermediate.dense", x, 4 * _WIDTH)
    h = _dense(f"{name}.output.dense", keras.ops.gelu(h, approximate=False))
    return _norm(f"{name}.output", x + h)


def classifier(
    vocabulary: np.ndarray,
    length: int,
    classes: int,
    seed: int,
    blocks: int = 2,
    lora_rank: int | None = None,
) -> keras.Model:
    """A new head on the mean of the tokens. LoRA adapts queries and values."""
    keras.utils.set_random_seed(seed)
    saved, tokens = _weights(), keras.Input((length,), dtype="int32")
    words = saved["embeddings.word_embeddings.weight"][vocabulary]
    table = layers.Embedding(*words.shape, weights=[words], name="words")
    fixed = saved["embeddings.position_embeddings.weight"][:length]
    fixed = fixed + saved["embeddings.token_type_embeddings.weight"][0]
    x = _norm("embeddings", table(tokens) + fixed[None])
    is_token = keras.ops.cast(tokens > 0, x.dtype)
    for i in range(blocks):
        x = _block(f"encoder.layer.{i}", x, is_token)
    shares = is_token / keras.ops.sum(is_token, axis=1, keepdims=True)
    x = keras.ops.sum(x * shares[..., None], axis=1)
    model = keras.Model(tokens, layers.Dense(classes, name="head")(x))
    for layer in model.layers[:-1] if lora_rank else ():
        if layer.name.endswith(("query", "value")):
            layer.enable_lora(lora_rank)
            layer.bias.trainable = False
        else:
            layer.trainable = False
    return model
