"""Fine-tunes GPT-2 with Muon and 8-bit state, resumes, and exports SFP weights.

It needs KerasHub, `huggingface_hub`, `tokenizers<1` and the network: run it by
`make finetune`. The text is the language reference that ships with Python.
"""

import argparse
import math
import pathlib
import resource
import sys
from pydoc_data.topics import topics

import keras
import keras_hub
import numpy as np

import keras_optim

LENGTH, BATCH_SIZE = 128, 2


def text() -> str:
    """Topics share paragraphs. One of each stays, so none is seen twice."""
    paragraphs = "\n\n".join(topics.values()).split("\n\n")
    return "\n\n".join(dict.fromkeys(paragraphs))


def pretrained(name: str, text: str) -> tuple[keras.Model, list[int]]:
    import huggingface_hub
    import tokenizers

    file = huggingface_hub.hf_hub_download(name, "tokenizer.json")
    tokens = tokenizers.Tokenizer.from_file(file).encode(text).ids
    return keras_hub.models.GPT2Backbone.from_preset(f"hf://{name}"), tokens


def tiny(text: str) -> tuple[keras.Model, list[int]]:
    backbone = keras_hub.models.GPT2Backbone(
        256, 1, 2, 32, 64, max_sequence_length=LENGTH
    )
    return backbone, list(text.encode())


def examples(tokens: list[int]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    count = len(tokens) // (LENGTH + 1)
    windows = np.reshape(tokens[: count * (LENGTH + 1)], (count, -1)).astype(
        "int32"
    )
    inputs = {
        "token_ids": windows[:, :-1],
        "padding_mask": np.ones((count, LENGTH), "int32"),
    }
    return inputs, windows[:, 1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="or 'tiny'"
    )
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", type=pathlib.Path, default="output")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    keras.utils.set_random_seed(0)

    backbone, tokens = (
        tiny(text()) if args.model == "tiny" else pretrained(args.model, text())
    )
    data = examples(tokens)
    order = np.random.default_rng(0).permutation(len(data[1]))
    held_out, first, second = (
        keras.tree.map_structure(lambda x, rows=rows: x[rows], data)
        for rows in (
            order[:32],
            *np.array_split(order[32:][: args.steps * BATCH_SIZE], 2),
        )
    )
    logits = backbone.token_embedding(backbone.output, reverse=True)
    model = keras.Model(backbone.input, logits)
    optimizer = keras_optim.Muon(2e-4, state_dtype="sfp8")
    model.compile(
        optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    )

    def report(stage: str) -> None:
        loss = model.evaluate(*held_out, batch_size=BATCH_SIZE, verbose=0)
        print(f"{stage}: loss {loss:.3f}, perplexity {math.exp(loss):.2f}")

    def round_trip(name: str, dtype: str) -> pathlib.Path:
        path = args.output / f"{name}.{dtype}.safetensors"
        keras_optim.save_weights(model, path, dtype)
        keras_optim.load_weights(model, path)
        report(f"{name}, from {path.stat().st_size / 1e6:.1f} MB of {dtype}")
        return path

    exact = round_trip("pretrained", "float32")
    round_trip("pretrained", "sfp8")
    keras_optim.load_weights(model, exact)

    model.fit(*first, batch_size=BATCH_SIZE)
    optimizer.summary()
    model.save(args.output / "checkpoint.keras")
    model = keras.saving.load_model(args.output / "checkpoint.keras")
    model.fit(*second, batch_size=BATCH_SIZE)
    report(f"fine-tuned for {int(model.optimizer.iterations)} steps")
    round_trip("finetuned", "sfp8")

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    unit = 2**30 if sys.platform == "darwin" else 2**20
    print(f"Peak memory: {peak / unit:.1f} GiB")


if __name__ == "__main__":
    main()
