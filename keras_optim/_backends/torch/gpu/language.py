"""How Triton spells torch's operations."""

import torch

from keras_optim._backends.torch.operations import Language

TRITON = Language(
    types={
        torch.bool: "tl.int1",
        torch.uint8: "tl.uint8",
        torch.int32: "tl.int32",
        torch.int64: "tl.int64",
        torch.float16: "tl.float16",
        torch.bfloat16: "tl.bfloat16",
        torch.float32: "tl.float32",
    },
    functions={
        "abs": "tl.abs({})",
        "reciprocal": "1.0 / {}",
        "sqrt": "tl.sqrt({})",
        "rsqrt": "tl.rsqrt({})",
        "exp": "tl.exp({})",
        "log": "tl.log({})",
        "sigmoid": "1.0 / (1.0 + tl.exp(-{}))",
        "sign": "tl.where({0} > 0, 1, tl.where({0} < 0, -1, 0))",
        # Past 2^23, float32 holds integers alone, so the sum goes to the even.
        "round": "tl.where(tl.abs({0}) < 8388608.0, tl.where({0} < 0, -1.0, "
        "1.0) * (tl.abs({0}) + 8388608.0 - 8388608.0), {0})",
        "maximum": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
        "minimum": "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
        "logical_not": "~{}",
        "where": "tl.where({}, {}, {})",
    },
    cast="{}.to({})",
    bitcast="{}.to({}, bitcast=True)",
    constant="tl.full((), {}, {})",
    nonfinite="float('{}')",
)
