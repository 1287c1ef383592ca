"""Checks of the Triton kernel that need no GPU. A test runs each."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from keras_optim._backends.torch import kernels as torch_kernels
from keras_optim._backends.torch import products as torch_symmetric
from keras_optim._backends.torch import symmetric_kernel as triton_kernel
from keras_optim._linalg import newton_schulz
from tests.helpers import relative_error
from tests.references.rules import CLASSIC


def interpreted():
    """In float16: the interpreter's bfloat16 product is wrong."""
    torch.manual_seed(0)
    for n, m in [(1, 5), (33, 70), (128, 128), (129, 65), (300, 77)]:
        x = torch.randn(2, m, n).half().mT
        gram = (x.double() @ x.double().mT / m).half()
        wide = gram.double()
        for args, truth in [
            ((x, None, None, 1.0, 1.0), x.double() @ x.double().mT),
            ((gram, gram, gram, 2.0, -3.0), 2 * wide @ wide - 3 * wide),
        ]:
            assert (
                relative_error(triton_kernel.symmetric_product(*args), truth)
                < 5e-4
            )

    torch_symmetric.MIN_SIZE = 1
    product = torch_symmetric.SymmetricProducts(torch_kernels.product)
    for shape in [(2, 130, 150), (1, 140, 300)]:
        stack = newton_schulz.normalize(torch.randn(shape))
        actual = newton_schulz.fast(stack, CLASSIC, "float16", product)
        assert (
            relative_error(
                actual, newton_schulz.plain(stack, CLASSIC, "float32")
            )
            < 0.01
        )
    assert product.is_usable and len(product.proven) == 2


def compiled():
    kernel = triton_kernel.kernel
    for capability in (80, 90):
        for dtype, adds in [("fp16", True), ("bf16", False)]:
            constants = {
                "ADDS": adds,
                "TILE": triton_kernel.TILE,
                "DEPTH": triton_kernel.DEPTH,
            }
            signature = (
                dict.fromkeys(kernel.arg_names, "i32")
                | dict.fromkeys(["x", "y", "z", "out"], f"*{dtype}")
                | dict.fromkeys(["alpha", "beta"], "fp32")
                | dict.fromkeys(constants, "constexpr")
            )
            binary = triton.compile(
                triton.compiler.ASTSource(kernel, signature, constants),
                GPUTarget("cuda", capability, 32),
                triton_kernel.OPTIONS,
            )
            assert binary.asm["cubin"] and "mma" in binary.asm["ptx"]


if __name__ == "__main__":
    {"interpreted": interpreted, "compiled": compiled}[sys.argv[1]]()
