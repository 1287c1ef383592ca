"""Compiles a handler, and makes it known to XLA."""

import ctypes
import functools
import hashlib
import os
import pathlib
import shlex
import shutil
import subprocess
import sys
import tempfile

import jax

from keras_optim._backends.loops.source import FLAGS
from keras_optim._step.kernels import Unsuited

_FLAGS = (
    *FLAGS,
    *("-std=c++17", "-shared", "-fPIC", "-O2", "-march=native"),
    *("-fopenmp-simd", "-ftree-vectorize", "-fno-trapping-math"),
    "-ffp-contract=off",  # So all CPUs round alike.
)


def find() -> tuple[str, ...]:
    """The command. Except on Linux, `g++` may be a stub that opens a dialog."""
    name, *words = shlex.split(os.environ.get("CXX", "g++")) or [""]
    if sys.platform != "linux" or not (path := shutil.which(name)):
        raise Unsuited("There is no compiler.")
    return path, *words


@functools.cache
def target(command: tuple[str, ...], task: str, prelude: str = "") -> str:
    """XLA's name for the handler in the file `task`, which needs `prelude`."""
    folder = pathlib.Path(__file__).parent
    files = ((folder / name).read_text() for name in ("handler.h", task))
    text = "".join((prelude, *files))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        path = pathlib.Path(scratch, "loops.so")
        include = f"-I{jax.ffi.include_dir()}"
        result = subprocess.run(
            [*command, *_FLAGS, include, "-o", path, "-xc++", "-"],
            input=text,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if result.returncode:
            raise RuntimeError(f"{command[0]} failed: {result.stderr[-500:]}")
        library = ctypes.CDLL(str(path))
    # JAX's cache of programs outlives the process, so the name is the text's.
    digest = hashlib.sha256(f"{command}\n{text}".encode()).hexdigest()
    name = f"keras_optim_{pathlib.Path(task).stem}_{digest[:32]}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library.handler))
    return name
