"""Step time beside the peers: `python -m benchmarks.speed [section ...]`.

Each figure comes from one process in which the contenders take turns. A ratio
is the peer's time over ours, so above 1 we are faster.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

from benchmarks import harness
from benchmarks.harness import table

FITS = [
    ("mlp", "Muon", {}),
    ("mlp", "Muon", {"ns_dtype": "float32"}),
    ("mlp", "Adam", {}),
    ("embedding", "Adam", {}),
]
_OVER_ADAM = "benchmarks.fits:over_adam"
STRIPS = {str(x): {"strip_width": x} for x in (32, 64, 128)} | {
    "64, in float32": {"strip_width": 64, "ns_dtype": "float32"}
}
CELLS = [
    ("Muon", "wide"),
    ("Muon", "deep"),
    ("AdamW", "large"),
    ("AdamW", "deep"),
]
MB = 2**20


def measure(backend: str, name: str, *args: Any, **environment: str) -> Any:
    print(f"  {backend}: {name}{args}", flush=True)
    return harness.in_process(
        backend, f"benchmarks.measures:{name}", *args, **environment
    )


def ratio(
    times: dict[str, float], peer: str, ours: str = "ours"
) -> float | None:
    return (
        times[peer] / times[ours] if peer in times and ours in times else None
    )


def fit(backends: list[str]) -> str:
    results = [
        harness.in_process(backend, "benchmarks.fits:races", FITS)
        for backend in backends
    ]
    rows = [
        [task, name + ", in float32" * bool(options), *map(beside_peers, cells)]
        for (task, name, options), *cells in zip(FITS, *results)
    ]
    return table(["Model", "Optimizer", *backends], rows)


def strips(backends: list[str]) -> str:
    """Here a ratio is our time over that of Keras's Adam."""
    cases = [("Muon", options) for options in STRIPS.values()]
    results = [
        harness.in_process(x, _OVER_ADAM, "mlp", cases) for x in backends
    ]
    rows = [list(row) for row in zip(STRIPS, *results)]
    return table(["`strip_width`", *backends], rows)


def auto(backends: list[str]) -> str:
    """AutoMuon's time over Keras's Adam's, without and with `total_steps`."""
    cases = [("AutoMuon", {}), ("AutoMuon", {"total_steps": 10_000})]

    def cell(task: str, backend: str) -> str:
        ratios = harness.in_process(backend, _OVER_ADAM, task, cases)
        return "; ".join(f"{x:.2f}" for x in ratios)

    rows = [
        [task, *(cell(task, x) for x in backends)]
        for task in ("mlp", "transformer", "wide transformer")
    ]
    return table(["Model", *backends], rows)


def steps(backends: list[str]) -> str:
    results = [measure(backend, "cells", CELLS) for backend in backends]
    rows = [
        [f"{name}, {workload}", *map(beside_peers, cells)]
        for (name, workload), *cells in zip(CELLS, *results)
    ]
    return table(["Step", *backends], rows)


def beside_peers(times: dict[str, float]) -> str:
    """Our milliseconds, and the ratios to Keras's and to the backend's own."""
    ratios = [ratio(times, peer) for peer in ("Keras", "own") if peer in times]
    return f"{times['ours']:.3g} ({' / '.join(f'{x:.2f}' for x in ratios)})"


def first_call(backends: list[str]) -> str:
    rows = []
    for backend in backends:
        for name in ("Muon", "AdamW"):
            times = measure(backend, "first_calls", name)
            rows.append(
                [backend, name, *map(times.get, ("ours", "Keras", "own"))]
            )
    return table(["Backend", "On deep (s)", "Ours", "Keras", "Own"], rows)


def scaling(backends: list[str]) -> str:
    # Keras's AdamW shows what leaving the caches costs by itself.
    contenders = {
        "Muon": ("Muon", True),
        "AdamW": ("AdamW", True),
        "Keras's AdamW": ("AdamW", False),
    }
    rows = [
        [backend, label, *measure(backend, "tenfold", *arguments)]
        for backend in backends
        for label, arguments in contenders.items()
    ]
    return table(
        ["Backend", "deep x10 over deep", "Step time", "First call"], rows
    )


def many_shapes(backends: list[str]) -> str:
    # XLA compiles Keras's Muon tensor by tensor, so it gets fewer.
    rows = []
    for backend in backends:
        workload = "2,000 tiny" if backend == "torch" else "100 tiny"
        for label in ("Ours", "Keras"):
            figures = measure(backend, "many_shapes", workload, label == "Ours")
            rows.append([backend, workload, label, *figures])
    header = [
        "Backend",
        "Tensors",
        "Muon",
        "First step (s)",
        "Step (ms)",
        "MiB",
    ]
    return table(header, rows)


def gpu(backends: list[str]) -> str:
    races, fits = {}, {}
    for backend in backends:
        run = functools.partial(harness.in_process, backend)
        for name in ("Muon", "AdamW") if run("benchmarks.gpu:has_gpu") else ():
            for workload in ("gpt2", "llama"):
                races[backend, name, workload] = run(
                    "benchmarks.gpu:race", name, workload
                )
            fits[backend, name] = run("benchmarks.gpu:fit", name)
        if (backend, "Muon") in fits:
            fits[backend, "AutoMuon"] = run("benchmarks.gpu:fit", "AutoMuon")
    for dtype in ("float32", "sfp8") if ("torch", "Muon") in fits else ():
        races["torch", f"AdamW's update in {dtype}", "gpt2"] = (
            harness.in_process(
                "torch", "benchmarks.generator:race", "gpt2", dtype
            )
        )
    return gpu_tables(races, fits) if races else "No backend sees a GPU."


def gpu_tables(races: dict[Any, Any], fits: dict[Any, dict[str, float]]) -> str:
    rows = []
    for (backend, name, workload), race in races.items():
        ours = race["contenders"]["ours"]["ms"]
        for label, x in race["contenders"].items():
            share = f"{x['limit'] / x['ms']:.0%}" if "limit" in x else None
            scratch = x["scratch"] / MB if "scratch" in x else None
            rows.append(
                [backend, f"{name}, {workload}", label, x["ms"], x["ms"] / ours]
                + [share, x["host"], x["first"], scratch]
            )
    header = ["Backend", "Workload", "Optimizer", "ms", "Over ours"]
    header += ["Share of limit", "Host (ms)", "First (s)", "Scratch, MiB"]
    whole = [
        [*key, x["ours"], x["Keras"], ratio(x, "Keras")]
        for key, x in fits.items()
    ]
    return "\n\n".join(
        [
            ", ".join({race["device"] for race in races.values()}),
            table(header, rows),
            table(
                ["Backend", "`fit`", "Ours (ms)", "Keras (ms)", "vs Keras"],
                whole,
            ),
        ]
    )


def predicted(backends: list[str]) -> str:
    """The rows of `make compiled` for its transformer, timed on a GPU."""
    from benchmarks.compiled import models

    job, rows = "benchmarks.compiled.times:measure", []
    for backend in backends:
        if not harness.in_process(backend, "benchmarks.gpu:has_gpu"):
            continue
        for name, (_, make) in models.OPTIMIZERS.items():
            if make or backend == "jax":
                x = harness.in_process(backend, job, "transformer", name)
                keys = ("ms", "peak", "traffic", "launches")
                rows.append([backend, name, *map(x.get, keys)])
    header = ["Backend", "Optimizer", "ms", "Peak", "Traffic", "Launches"]
    return table(header, rows) if rows else "No backend sees a GPU."


def memory(backends: list[str]) -> str:
    # No allocator then keeps freed blocks, so the peak is a step's own.
    prompt_free = {
        "MALLOC_MMAP_THRESHOLD_": "65536",
        "MALLOC_TRIM_THRESHOLD_": "0",
        "TF_ENABLE_ONEDNN_OPTS": "0",
    }
    rows = []
    for backend in backends:
        times = measure(backend, "storage_times")
        for label, sizes in measure(backend, "memory", **prompt_free).items():
            state, scratch, count = sizes
            rows.append(
                [
                    backend,
                    label,
                    state / count,
                    scratch / MB,
                    times.get(label),
                ]
            )
    header = [
        "Backend",
        "On large",
        "State, bytes a weight",
        "Scratch, MiB",
        "ms",
    ]
    return table(header, rows)


def accumulation(backends: list[str]) -> str:
    rows = []
    for backend in backends:
        times = measure(backend, "micro_batches")
        rows.append(
            [
                backend,
                times["micro"],
                times["update"],
                ratio(times, "micro", "update"),
            ]
        )
    return table(
        ["Backend", "Micro-batch (ms)", "Muon update (ms)", "Share"], rows
    )


def sparse(backends: list[str]) -> str:
    rows = []
    for backend in backends:
        times, scratch = measure(backend, "tables")
        growth = ratio(times, "ours", "small")
        peers = [times.get("Keras"), times.get("own")]
        rows.append(
            [
                backend,
                times["small"],
                times["ours"],
                growth,
                scratch / MB,
                *peers,
            ]
        )
    header = [
        "Backend",
        "50,000 rows (ms)",
        "5,000,000 rows (ms)",
        "Ratio",
        "Scratch, MiB",
        "Keras Adagrad (ms)",
        "torch Adagrad (ms)",
    ]
    return table(header, rows)


def sparse_fit(backends: list[str]) -> str:
    rows = []
    for backend in backends:
        small, large, scratch = measure(backend, "sparse_fits")
        rows.append([backend, small, large, large / small, scratch])
    sizes = ["100,000 rows (ms)", "10,000,000 rows (ms)"]
    return table(["Backend", *sizes, "Ratio", "Scratch, MiB"], rows)


def drop_ins(backends: list[str]) -> str:
    names = ["Adafactor", "Adamax", "Ftrl", "Lamb", "Lion", "Nadam"]
    names.append("ScheduleFreeAdamW")
    results = [measure(backend, "drop_ins", names) for backend in backends]
    rows = [
        [name, *(x for pair in pairs for x in pair)]
        for name, *pairs in zip(names, *results)
    ]
    header = [f"{b}, {x}" for b in backends for x in ("large", "deep")]
    return table(["vs Keras", *header], rows)


SECTIONS: dict[str, Callable[[list[str]], str]] = {
    section.__name__: section
    for section in (
        fit,
        strips,
        auto,
        gpu,
        predicted,
        steps,
        memory,
        first_call,
        many_shapes,
        accumulation,
        sparse,
        sparse_fit,
        drop_ins,
        scaling,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}")
    parser.add_argument(
        "--backends",
        nargs="+",
        choices=harness.BACKENDS,
        default=harness.installed_backends(),
    )
    args = parser.parse_args()
    if unknown := set(args.sections) - SECTIONS.keys():
        parser.error(f"unknown sections: {sorted(unknown)}")
    print(harness.machine())
    for name in args.sections or SECTIONS:
        print(f"\n## {name}\n", flush=True)
        print(f"\n{SECTIONS[name](args.backends)}", flush=True)


if __name__ == "__main__":
    main()
