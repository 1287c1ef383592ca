"""Builds each kind of Triton kernel for sm_80 and sm_90, with no GPU."""

import contextlib
import re

from tests import overheads  # noqa: F401

# isort: split

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from keras_optim import AdamW
from keras_optim import Group
from keras_optim import Muon
from keras_optim._backends import BACKEND
from keras_optim._backends.torch import on_device
from keras_optim._backends.torch import sizes
from keras_optim._backends.torch.triton import orthogonal
from keras_optim._backends.torch.triton import proofs
from keras_optim._backends.torch.triton import symmetric
from tests.helpers import Run
from tests.helpers import normal

TYPES = {
    torch.bool: "u1",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
built = {}


def type_of(x):
    if isinstance(x, torch.Tensor):
        return f"*{TYPES[x.dtype]}"
    if isinstance(x, int | float):
        return "fp32" if isinstance(x, float) else "i32"
    return f"tensordesc<{TYPES[x.base.dtype]}{list(x.block_shape)}>"


def build(kernel, *args, grid, warmup, **options):
    """Takes the place of a launch."""
    for x in args:
        if type_of(x) == "*fp64":  # Sums left unwritten could skip the step.
            x.zero_()
    constants = {k: options.pop(k) for k in kernel.arg_names[len(args) :]}
    signature = dict(zip(kernel.arg_names, map(type_of, args)))
    signature |= dict.fromkeys(constants, "constexpr")
    aligned = {
        (i,): [["tt.divisibility", 16]]
        for i, x in enumerate(args)
        if isinstance(x, torch.Tensor) or (isinstance(x, int) and x % 16 == 0)
    }
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    for capability in (90,) if constants.get("BY_DESCRIPTOR") else (80, 90):
        target = GPUTarget("cuda", capability, 32)
        binary = triton.compile(source, target, options)
        assert binary.asm["cubin"]
        built[binary.hash] = binary.asm["ptx"]


def build_products():
    for by_descriptor in (False, True):
        kernel = symmetric.SymmetricKernel(by_descriptor)
        tall = torch.zeros(1, 256, 128, dtype=torch.bfloat16).mT
        square = torch.zeros(1, 128, 128, dtype=torch.float16)
        kernel(tall, None, None, 1.0, 1.0, 0.0)
        kernel(square, square, square, 1.0, 1.0, 1.0)
    assert len(built) == 6 and all("mma" in ptx for ptx in built.values())


def build_wide_loads():
    """A side of 8 mod 16 has to be loaded 16 bytes at a time, as others are."""
    counts = []
    for side in (256, 136):
        built.clear()
        x = torch.zeros(1, side, side, dtype=torch.float16)
        symmetric.SymmetricKernel(by_descriptor=False)(
            x, None, None, 1.0, 1.0, 0.0
        )
        counts.append(
            [len(re.findall(r"cp\.async\.cg.*0x10", x)) for x in built.values()]
        )
    assert counts[0] == counts[1] and all(counts[0]), counts


def build_tables():
    BACKEND.device = lambda weight: "gpu"
    on_device.current = contextlib.nullcontext
    sizes.LARGE_MODEL = 0
    proofs.prove = orthogonal.prove = lambda program: program
    splits = [Group("w0", splits=3)]
    lean = {"state_dtype": "softsign8", "weight_rounding": "stochastic"}
    for optimizer, dtype in (
        (AdamW(state_dtype="sfp8", use_ema=True, fast_path=True), "bfloat16"),
        (Muon(groups=splits, ns_dtype="bfloat16", fast_path=True), "float32"),
        (Muon(ns_dtype="bfloat16", fast_path=True, **lean), "bfloat16"),
        (Muon(ns_dtype="bfloat16", fast_path=True, strip_width=48), "float32"),
    ):
        built.clear()
        weights = normal([(128, 768)], 0)
        Run(optimizer, weights, dtype).step(weights, skip=False)
        # Entries must be read several at a time.
        wide = ["ld.global.v4" in ptx for ptx in built.values()]
        assert sum(wide) >= 4, wide


if __name__ == "__main__":
    JITFunction.run = build
    build_products()
    build_wide_loads()
    build_tables()
