"""The measurements behind `benchmarks.speed`, on the active backend."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

import keras_optim
from benchmarks import harness
from benchmarks import steppers
from benchmarks.steppers import Step
from benchmarks.steppers import shapes
from benchmarks.steppers import tensors

STATE_DTYPES = ("float32", "bfloat16", "sfp8")


def on(workload: str, optimizer: Any, **options: Any) -> Step:
    weights, gradients = (tensors(shapes(workload), seed) for seed in (0, 1))
    return steppers.keras_step(optimizer, weights, gradients, **options)


def cells(pairs: Sequence[tuple[str, str]]) -> list[dict[str, float]]:
    return [_cell(name, workload) for name, workload in pairs]


def _contenders(name: str, workload: str) -> dict[str, Step]:
    steps = {
        "ours": on(workload, getattr(keras_optim, name)()),
        "Keras": on(workload, getattr(keras.optimizers, name)()),
    }
    weights, gradients = (tensors(shapes(workload), seed) for seed in (0, 1))
    if own := steppers.native_step(name, weights, gradients):
        steps["own"] = own
    return steps


def _cell(name: str, workload: str) -> dict[str, float]:
    rounds = 7 if name == "Muon" else 15
    return harness.interleave(_contenders(name, workload), rounds, calls=2)


def first_calls(name: str) -> dict[str, float]:
    """Seconds on deep: the median of three new optimizers each."""
    _start_compiler()
    runs = [
        {k: harness.seconds(x) for k, x in _contenders(name, "deep").items()}
        for _ in range(3)
    ]
    return {k: statistics.median(run[k] for run in runs) for k in runs[0]}


def _start_compiler() -> None:
    """A process's first step loads code, which neither side is to pay for."""
    for package in (keras_optim, keras.optimizers):
        weights, gradients = (tensors([(8, 8)], seed) for seed in (0, 1))
        steppers.keras_step(package.Muon(), weights, gradients)()


def tenfold(name: str, is_ours: bool) -> list[float]:
    """How step time and first call grow with ten times the blocks."""
    _start_compiler()
    make = getattr(keras_optim if is_ours else keras.optimizers, name)
    steps = {x: on(x, make()) for x in ("deep", "deep x10")}
    first = [harness.seconds(step) for step in steps.values()]
    times = harness.interleave(steps, rounds=4, calls=2)
    return [times["deep x10"] / times["deep"], first[1] / first[0]]


def many_shapes(workload: str, is_ours: bool) -> list[float]:
    """Muon's seconds to the first step, and the memory that it took by then."""
    _start_compiler()
    step = on(workload, (keras_optim if is_ours else keras.optimizers).Muon())
    harness.reset_host_peak()
    rest = harness.host_bytes("VmRSS")
    first = harness.seconds(step)
    ms = harness.interleave({"step": step}, rounds=5)["step"]
    return [first, ms, (harness.host_bytes("VmHWM") - rest) / 2**20]


def storage_times() -> dict[str, float]:
    steps = {
        f"AdamW, {x}": on("large", keras_optim.AdamW(state_dtype=x))
        for x in STATE_DTYPES
    }
    return harness.interleave(steps, rounds=7, calls=2)


def memory() -> dict[str, list[int]]:
    """Bytes of state and of scratch memory, and the count of weights."""
    count, results = sum(map(math.prod, shapes("large"))), {}
    for name, dtypes in (("Muon", STATE_DTYPES[::2]), ("AdamW", STATE_DTYPES)):
        for dtype in dtypes:
            optimizer = getattr(keras_optim, name)(state_dtype=dtype)
            scratch = steppers.scratch_bytes(on("large", optimizer))
            state = sum(
                math.prod(v.shape) * np.dtype(v.dtype).itemsize
                for v in optimizer.variables
            )
            results[f"{name}, {dtype}"] = [state, scratch, count]
    return results


def micro_batches() -> dict[str, float]:
    never_updates = keras_optim.Muon(gradient_accumulation_steps=10**6)
    return harness.interleave(
        {
            "micro": on("wide", never_updates),
            "update": on("wide", keras_optim.Muon()),
        },
        5,
        2,
    )


def tables() -> tuple[dict[str, float], int]:
    """4,096 ids a step into rows of 32."""

    def inputs(rows: int) -> tuple[list[Any], keras_optim.SparseRows]:
        indices = np.random.default_rng(0).integers(
            rows, size=4096, dtype="int32"
        )
        gradient = keras_optim.SparseRows(
            ops.convert_to_tensor(indices), *tensors([(4096, 32)], 1)
        )
        return [ops.ones((rows, 32))], gradient

    steps = {}
    for key, rows in (("small", 50_000), ("ours", 5_000_000)):
        table, gradient = inputs(rows)
        steps[key] = steppers.keras_step(
            keras_optim.RowwiseAdagrad(), table, [gradient]
        )
    scratch = steppers.scratch_bytes(steps["ours"])
    table, gradient = inputs(5_000_000)
    for_keras, for_torch = steppers.peer_gradients(gradient, 5_000_000)
    peers = {
        "Keras": steppers.keras_step(
            keras.optimizers.Adagrad(), table, [for_keras]
        )
    }
    if for_torch is not None:
        steps["own"] = steppers.native_step(
            "Adagrad", inputs(5_000_000)[0], [for_torch]
        )
    # A dense step would empty the caches between the turns of the others.
    return harness.interleave(steps, 9, 5) | harness.interleave(
        peers, 2, 1
    ), scratch


def drop_in(name: str) -> list[float]:
    """Keras's time over ours, on large and on deep."""
    ratios = []
    for workload, rounds in (("large", 7), ("deep", 50)):
        steps = {
            key: on(workload, getattr(package, name)())
            for key, package in (
                ("ours", keras_optim),
                ("Keras", keras.optimizers),
            )
        }
        times = harness.interleave(steps, rounds, calls=2)
        ratios.append(times["Keras"] / times["ours"])
    return ratios


def drop_ins(names: Sequence[str]) -> list[list[float]]:
    return list(map(drop_in, names))


def sparse_fits() -> list[float]:
    """Milliseconds of a `fit` step on two tables, and the larger's scratch."""
    count, fits = 100, {}
    for rows in (100_000, 10_000_000):
        table = keras.layers.Embedding(rows, 32, embeddings_initializer="ones")
        top = [keras.layers.Dense(32, "relu"), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((), dtype="int32"), table, *top])
        keras_optim.use_sparse_gradients(model)
        model.compile(keras_optim.RowwiseAdagrad(), "mse")
        ids = np.random.default_rng(0).integers(
            rows, size=256 * count, dtype="int32"
        )
        fits[str(rows)] = functools.partial(
            model.fit, ids, ids % 2, 256, verbose=0
        )
    times = harness.interleave(fits, rounds=4, calls=1)
    scratch = steppers.scratch_bytes(Step(fits[str(rows)]))
    return [*(ms / count for ms in times.values()), scratch / 2**20]
