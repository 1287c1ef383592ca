"""Running, timing and reporting, with no backend loaded."""

import ctypes
import importlib.metadata
import importlib.util
import json
import os
import pathlib
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from collections.abc import Iterable
from collections.abc import Sequence
from typing import Any

BACKENDS = ("jax", "tensorflow", "torch")
OUTPUT = pathlib.Path("output")
# `torch.optim.Muon` insists on bfloat16, even on a CPU that has to emulate it.
_SECONDS_EACH = 30


def installed_backends() -> list[str]:
    return [name for name in BACKENDS if importlib.util.find_spec(name)]


def in_process(
    backend: str,
    function: str,
    *args: Any,
    timeout: float | None = None,
    **environment: str,
) -> Any:
    """Calls `"module:name"` in a new process, since Keras picks one backend."""
    module, name = function.split(":")
    code = (
        f"import json, sys, {module}; "
        f"print(); print(json.dumps({module}.{name}(*json.loads(sys.argv[1]))))"
    )
    settings = {"KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
    result = subprocess.run(
        [sys.executable, "-c", code, json.dumps(args)],
        env=os.environ | settings | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    if result.returncode:
        raise RuntimeError(
            f"{function}{args} failed on {backend}:\n{result.stderr}"
        )
    return json.loads(result.stdout.splitlines()[-1])


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def interleave(
    steps: dict[str, Callable[[], Any]], rounds: int = 9, calls: int = 3
) -> dict[str, float]:
    """The median milliseconds per call. Turns are taken, so noise hits all.

    Each turn starts with a call that is not timed: the previous turn has
    emptied the caches, and its threads may still be spinning. A contender
    that has used up its time sits out the remaining rounds.
    """
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            if sum(times[name]) < _SECONDS_EACH:
                step()
                times[name] += [seconds(step) for _ in range(calls)]
    return {name: 1e3 * statistics.median(x) for name, x in times.items()}


def host_bytes(field: str) -> int:
    """`VmRSS` or `VmHWM` of this process. Linux only."""
    lines = pathlib.Path("/proc/self/status").read_text().splitlines()
    return next(int(x.split()[1]) * 1024 for x in lines if x.startswith(field))


def reset_host_peak() -> None:
    ctypes.CDLL(None).malloc_trim(0)  # Or freed pages would hide new use.
    pathlib.Path("/proc/self/clear_refs").write_text("5")


def machine() -> str:
    cpu = platform.processor() or platform.machine()
    info = pathlib.Path("/proc/cpuinfo")
    if info.exists():
        lines = info.read_text().splitlines()
        names = (x.split(": ")[1] for x in lines if x.startswith("model name"))
        cpu = next(names, cpu)
    versions = []
    for name in (
        "keras",
        "jax",
        "optax",
        "tensorflow",
        "tensorflow-cpu",
        "torch",
    ):
        try:
            versions.append(f"{name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            continue
    return f"{cpu}, {os.cpu_count()} cores; {', '.join(versions)}"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """A Markdown table. Floats get three significant digits."""

    def cell(x: Any) -> str:
        if isinstance(x, float):
            return f"{x:.0f}" if x >= 100 else f"{x:.3g}"
        return "" if x is None else str(x)

    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)


def write_text(path: pathlib.Path, text: str) -> None:
    """Replaces the file in one move, so an interrupted run leaves it whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".tmp")
    draft.write_text(text, "utf-8")
    draft.replace(path)


def write_json(path: pathlib.Path, data: Any) -> None:
    write_text(path, json.dumps(data, indent=1))
