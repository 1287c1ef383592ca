"""LoRA on DistilGPT2. It needs KerasHub, `huggingface_hub` and the network."""

import functools

import huggingface_hub
import keras
import keras_hub
import numpy as np
import tokenizers

from benchmarks.quality.tasks import Task
from examples import finetune_gpt2
from examples.byte_model import Data

_MODEL, _RANK, _LENGTH, _BATCH_SIZE = "distilbert/distilgpt2", 8, 32, 4


def task() -> Task:
    """Python's language reference. The vocabulary is cut to its tokens."""
    file = huggingface_hub.hf_hub_download(_MODEL, "tokenizer.json")
    ids = tokenizers.Tokenizer.from_file(file).encode(finetune_gpt2.text()).ids
    vocabulary, tokens = np.unique(ids, return_inverse=True)
    windows = tokens[: len(tokens) - len(tokens) % (_LENGTH + 1)]
    windows = windows.reshape(-1, _LENGTH + 1).astype("int32")
    held_out, training = np.split(
        np.random.default_rng(0).permutation(windows), [64]
    )

    def examples(count: int, seed: int) -> Data:
        chosen = np.random.default_rng(seed).permutation(training)[:count]
        return chosen[:, :-1], chosen[:, 1:]

    @functools.cache
    def pretrained() -> tuple[dict, list[np.ndarray]]:
        backbone = keras_hub.models.GPT2Backbone.from_preset(f"hf://{_MODEL}")
        table, *rest = backbone.get_weights()
        changes = {"vocabulary_size": len(vocabulary), "dropout": 0.0}
        return backbone.get_config() | changes, [table[vocabulary], *rest]

    def model(seed: int) -> keras.Model:
        config, weights = pretrained()
        backbone = keras_hub.models.GPT2Backbone.from_config(dict(config))
        backbone.set_weights(weights)
        keras.utils.set_random_seed(seed)
        backbone.enable_lora(_RANK)
        x = keras.Input((_LENGTH,), dtype="int32")
        h = backbone({"token_ids": x, "padding_mask": keras.ops.ones_like(x)})
        return keras.Model(x, backbone.token_embedding(h, reverse=True))

    validation = held_out[:, :-1], held_out[:, 1:]
    return Task(model, examples, validation, _BATCH_SIZE, rate=0.008)
