"""The measurements of `benchmarks.speed` that need a GPU."""

import functools
import importlib.util
import itertools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

import keras_optim
from benchmarks import harness
from benchmarks import steppers
from benchmarks.steppers import BACKEND
from benchmarks.steppers import Step
from benchmarks.steppers import shapes

_CALLS, _ROUNDS = 10, 7
_VARIANTS = {
    "Muon": {
        "ours": {},
        "ours, sfp8": {"state_dtype": "sfp8"},
        "ours, NorMuon": {"normuon": True},
        "ours, clipped": {"global_clipnorm": 1.0},
    },
    "AdamW": {
        "ours": {},
        "ours, sfp8": {"state_dtype": "sfp8"},
        "ours, clipped": {"global_clipnorm": 1.0},
    },
}


def has_gpu() -> bool:
    return steppers.device_name() != "CPU"


def race(
    name: str, workload: str, variants: int | None = None
) -> dict[str, Any]:
    """The first `variants` of ours, or all of them, against the peers."""
    return timed(*warmed_up(name, workload, variants))


def warmed_up(
    name: str, workload: str, variants: int | None
) -> tuple[dict[str, Step], dict[str, dict[str, float]]]:
    """The contenders, and for each what can be measured on its own."""
    steps, facts = {}, {}
    for label, make in contenders(name, workload, variants).items():
        step = steps[label] = make()
        first = harness.seconds(step)
        facts[label] = {"first": first}
        if label.startswith("ours"):
            step()
            reserved = steppers.reserved_bytes()
            step()  # A CUDA graph keeps its scratch memory.
            kept = steppers.reserved_bytes() - reserved
            facts[label]["scratch"] = steppers.scratch_bytes(step) + kept
            facts[label]["limit"] = _limit(name, workload, label)
        else:
            facts[label]["scratch"] = steppers.scratch_bytes(step)
    return steps, facts


def timed(
    steps: dict[str, Step], facts: dict[str, dict[str, float]]
) -> dict[str, Any]:
    """Milliseconds a step, and how many of them the host takes to launch it."""
    times: dict[str, list[tuple[float, float]]] = {label: [] for label in steps}
    for _, (label, step) in itertools.product(range(_ROUNDS), steps.items()):
        step()
        start = time.perf_counter()
        for _ in range(_CALLS):
            result = step.launch()
        launched = time.perf_counter()
        steppers.wait(result)
        times[label].append((time.perf_counter() - start, launched - start))
    for label, pairs in times.items():
        for key, column in zip(("ms", "host"), zip(*pairs)):
            facts[label][key] = 1e3 * statistics.median(column) / _CALLS
    return {"device": steppers.device_name(), "contenders": facts}


def contenders(
    name: str, workload: str, variants: int | None
) -> dict[str, Callable[[], Step]]:
    def tensors(seed: int) -> list[Any]:
        seeds = keras.random.SeedGenerator(seed)
        return [
            keras.random.normal(s, 0, 0.02, seed=seeds)
            for s in shapes(workload)
        ]

    # On torch, gradients move from step to step, and that has a cost for us.
    gradients, others = tensors(1), tensors(2) if BACKEND == "torch" else None

    def of_keras(make: Any, **options: Any) -> Callable[[], Step]:
        return lambda: steppers.keras_step(
            make(**options), tensors(0), gradients, other_gradients=others
        )

    def native(which: str) -> Callable[[], Any]:
        return lambda: steppers.native_step(which, tensors(0), gradients)

    makers = {
        label: of_keras(getattr(keras_optim, name), **options)
        for label, options in list(_VARIANTS[name].items())[:variants]
    }
    makers["Keras"] = of_keras(getattr(keras.optimizers, name))
    if BACKEND == "jax" and importlib.util.find_spec("optax"):
        makers["optax"] = native(name)
    if BACKEND == "torch":
        makers["torch.optim"] = native(name)
        leader, module = steppers.TORCH_LEADERS[name]
        if importlib.util.find_spec(module):
            makers[leader] = native(leader)
    return makers


def _limit(name: str, workload: str, label: str) -> float:
    """Milliseconds on an H100, at 3 TB/s and 600 TFLOP/s in 16 bits."""
    count = sum(map(math.prod, shapes(workload)))
    traffic = count * (20 if "sfp8" in label else 32) / 3e9
    if name == "AdamW":
        return traffic

    def flops(n: int, m: int) -> int:
        """Five steps with half of each symmetric product, in the best form."""
        return min(15 * m + 5 * n, 6 * m + 14 * n) * n * n

    return traffic + sum(flops(*sorted(s)) for s in shapes(workload)) / 6e11


def fit(
    name: str, blocks: int = 12, width: int = 768, vocabulary: int = 50304
) -> dict[str, float]:
    """Milliseconds of a `fit` step on 8 windows of 512 tokens, in bfloat16."""
    keras.config.set_dtype_policy("mixed_bfloat16")
    tokens = np.random.default_rng(0).integers(
        vocabulary, size=(8 * _CALLS, 513)
    )
    x, y = tokens[:, :-1].astype("int32"), tokens[:, 1:].astype("int32")
    fits = {}
    # Keras's Muon would take the head for a hidden matrix.
    options = {"exclude_layers": ["head"]} if name == "Muon" else {}
    # Keras has no AutoMuon, which therefore races the usual choice.
    peer = "AdamW" if name == "AutoMuon" else name
    for label, optimizer in (
        ("ours", getattr(keras_optim, name)(**options)),
        ("Keras", getattr(keras.optimizers, peer)(**options)),
    ):
        model = _gpt2(blocks, width, vocabulary)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(optimizer, loss)
        fits[label] = functools.partial(model.fit, x, y, 8, verbose=0)
    times = harness.interleave(fits, rounds=2, calls=1)
    return {label: ms / _CALLS for label, ms in times.items()}


def _gpt2(blocks: int, width: int, vocabulary: int) -> keras.Model:
    """With an untied head, the default size has 162 million weights."""
    tokens = keras.Input((512,), dtype="int32")
    h = layers.Embedding(vocabulary, width)(tokens)
    for _ in range(blocks):
        normed = layers.LayerNormalization()(h)
        attention = layers.MultiHeadAttention(
            max(width // 64, 1), min(width, 64)
        )
        h = h + attention(normed, normed, use_causal_mask=True)
        wide = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(h))
        h = h + layers.Dense(width)(wide)
    head = layers.Dense(vocabulary, use_bias=False, name="head")
    return keras.Model(tokens, head(layers.LayerNormalization()(h)))
