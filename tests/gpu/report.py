"""`make gpu`: checks and races on this machine's GPU, in at most 8 minutes.

The report is rewritten after each job. Without a GPU the stand-in runs, on tiny
models, and the times mean nothing.
"""

import os
import subprocess
import sys
import time
from concurrent import futures

from benchmarks import harness
from benchmarks import speed

REPORT = harness.OUTPUT / "gpu.md"
CHECKS = {
    "`fit` against the plain path": ["tests/gpu/test_fit.py", "-k", "plain"],
    "The same bits twice": ["tests/gpu/test_fit.py", "-k", "not plain"],
    "The tests": ["tests/gpu", "--ignore", "tests/gpu/test_fit.py"],
}
# Seconds from the start by which each part has to end.
CHECKS_END, RACES_END, WHOLE_STEP_END = 320, 420, 470
# Each process holds about half a gigabyte of the GPU.
MAX_PROCESSES = 8


def check(backend, arguments, deadline):
    """Runs pytest. Returns whether all passed, and the end of its output."""
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", *arguments]
    command += [
        "-p",
        "no:cacheprovider",
        "--show-capture=no",
        "--disable-warnings",
    ]
    settings = {
        "KERAS_BACKEND": backend,
        "OMP_NUM_THREADS": "1",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    try:
        result = subprocess.run(
            command,
            env=os.environ | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=deadline - time.monotonic(),
        )
    except subprocess.TimeoutExpired as error:
        # pytest never got to its summary, so its progress has to name failures.
        lines = (error.output or b"").decode().splitlines()
        failures = [x for x in lines if " FAILED" in x or " ERROR" in x]
        return False, "\n".join([*failures, *lines[-1:], "Out of time."])
    output = result.stdout.decode().strip()
    has_passed = result.returncode == 0
    totals = output.splitlines()[-1].strip("= ")
    return has_passed, totals if has_passed else output[-6000:]


def race(name, is_real):
    gpu = _benchmarks(is_real)
    variants = 2 if name == "AdamW" else 1
    return gpu.race(name, "gpt2" if is_real else "small", variants)


def generator_race(state_dtype, is_real):
    from benchmarks import generator

    assert is_real
    return generator.race("gpt2", state_dtype)


def whole_step(name, is_real):
    return _benchmarks(is_real).fit(name, *(() if is_real else (1, 16, 32)))


def _benchmarks(is_real):
    import pytest

    from benchmarks import gpu
    from tests.gpu import simulation

    if not is_real:
        simulation.start(pytest.MonkeyPatch())
        gpu._CALLS = gpu._ROUNDS = 2
    return gpu


class Report:
    def __init__(self, devices):
        self.devices = devices
        self.checks, self.races, self.fits, self.missing = {}, {}, {}, []

    def write(self):
        names = [
            f"{backend} on {'the stand-in' if name == 'CPU' else name}"
            for backend, name in self.devices.items()
        ]
        lines = [f"# {', '.join(names)}", harness.machine()]
        for title in CHECKS:
            lines.append(f"## {title}")
            for (own, backend), (has_passed, text) in self.checks.items():
                if own == title and has_passed:
                    lines.append(f"{backend}: {text}")
                elif own == title:
                    lines.append(f"{backend}: **FAILED**\n\n~~~~\n{text}\n~~~~")
        lines += [
            "## The races, and a whole step",
            speed.gpu_tables(self.races, self.fits),
        ]
        if "CPU" in self.devices.values():
            lines.append("The stand-in's times mean nothing.")
        harness.write_text(REPORT, "\n\n".join([*lines, *self.missing, ""]))


def devices():
    """By backend, those that see a GPU. If none does, torch's and JAX's CPU."""
    backends = harness.installed_backends()[::-1]
    with futures.ThreadPoolExecutor() as pool:
        names = pool.map(
            lambda x: harness.in_process(
                x, "benchmarks.steppers:device_name", timeout=60
            ),
            backends,
        )
    found = dict(zip(backends, names))
    real = {backend: name for backend, name in found.items() if name != "CPU"}
    return real or {k: name for k, name in found.items() if k != "tensorflow"}


def run_checks(report, deadline):
    # The slow ones would take too long under Triton's interpreter.
    quick = ["-m", "not slow"] if "CPU" in report.devices.values() else []
    with futures.ThreadPoolExecutor(min(os.cpu_count(), MAX_PROCESSES)) as pool:
        jobs = {
            (title, backend): pool.submit(
                check, backend, arguments + quick, deadline
            )
            for title, arguments in CHECKS.items()
            for backend in report.devices
        }
        for key, job in jobs.items():
            report.checks[key] = job.result()
            report.write()


def run_timed(report, job, name, backend, deadline):
    """Returns the job's figures, or notes in the report why there are none."""
    is_real = report.devices[backend] != "CPU"
    try:
        return harness.in_process(
            backend,
            f"tests.gpu.report:{job}",
            name,
            is_real,
            timeout=deadline - time.monotonic(),
            TRITON_INTERPRET=str(int(not is_real)),
        )
    except subprocess.TimeoutExpired:
        report.missing.append(
            f"No time was left for {name}'s {job} on {backend}."
        )
    except RuntimeError as error:
        report.missing.append(f"**FAILED**\n\n~~~~\n{str(error)[-3000:]}\n~~~~")
    return None


def main():
    start = time.monotonic()
    report = Report(devices())
    run_checks(report, start + CHECKS_END)
    for name in ("Muon", "AdamW"):
        for backend, device in report.devices.items():
            if x := run_timed(report, "race", name, backend, start + RACES_END):
                workload = "small" if device == "CPU" else "gpt2"
                report.races[backend, name, workload] = x
            report.write()
    # `torch.compile` cannot run under the stand-in.
    is_on_cuda = report.devices.get("torch", "CPU") != "CPU"
    for dtype in ("float32", "sfp8") if is_on_cuda else ():
        end = start + RACES_END
        if x := run_timed(report, "generator_race", dtype, "torch", end):
            report.races["torch", f"AdamW's update in {dtype}", "gpt2"] = x
        report.write()
    for name in ("AutoMuon", "Muon"):
        for backend in report.devices:
            end = start + WHOLE_STEP_END
            if x := run_timed(report, "whole_step", name, backend, end):
                report.fits[backend, name] = x
            report.write()
    print(text := REPORT.read_text("utf-8"))
    print(f"That took {time.monotonic() - start:.0f} s, and is in {REPORT}.")
    return "**FAILED**" in text


if __name__ == "__main__":
    sys.exit(main())
