"""The fastest safe type for matrix products, by the hardware."""

import functools
import pathlib


@functools.cache
def cpu_product_dtype() -> str:
    """bfloat16 if the CPU has instructions for it. Emulation is slower."""
    try:
        flags = pathlib.Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return "float32"
    return "bfloat16" if {"avx512_bf16", "amx_bf16"} & set(flags) else "float32"


def gpu_product_dtype(compute_capability: float) -> str:
    """Tensor cores take float16, which is 8 times as accurate as bfloat16.

    The small range of float16 is no risk, as the matrices are normalised.
    """
    return "float16" if compute_capability >= 7 else "float32"
