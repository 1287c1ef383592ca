"""Low-bit state on torch: the same bits as `dithering`, in place."""

import functools
from typing import Any

import torch

from keras_optim._backends.registry import register_fast_path
from keras_optim._compression import codes
from keras_optim._compression import dithering
from keras_optim._tensors import per_row
from keras_optim._types import Tensor

# Positions are not shifted down here, so code 0 is this. Its last byte is 128.
_ZERO = 2 * codes.FINE_ORIGIN >> codes.FRACTION_BITS


@register_fast_path("_to_sfp", backend="torch")
def to_sfp(
    x: Tensor, noise: dithering.Noise, root: bool, by_row: bool
) -> tuple[Tensor, Tensor]:
    size = x.sqrt() if root else x.abs()
    scale = dithering.scale_for(size.amax(tuple(range(by_row, x.dim()))))
    bits = size.mul_(per_row(1 / scale, x)).view(torch.int32)
    is_positive = bits.bool() if root else None
    index = bits.clamp(min=codes.KINK).add_(bits)
    torch.add(noise.down, noise.across, out=bits)
    index.add_(bits.bitwise_and_(dithering.NOISE_MASK))
    index.bitwise_right_shift_(codes.FRACTION_BITS).clamp_(_ZERO, _ZERO + 127)
    stored = index.to(torch.uint8).sub_(128)
    if is_positive is not None:
        return torch.maximum(stored, is_positive.view(torch.uint8)), scale
    sign = x.signbit().view(torch.uint8)
    return stored.add_(torch.minimum(sign, stored), alpha=128), scale


@register_fast_path("_to_bfloat16", backend="torch")
def to_bfloat16(x: Tensor, noise: dithering.Noise) -> Tensor:
    bits = (noise.down + noise.across).bitwise_and_(dithering.NOISE_MASK)
    bits.bitwise_right_shift_(codes.FRACTION_BITS - 16).add_(
        x.view(torch.int32)
    )
    return bits.bitwise_right_shift_(16).to(torch.int16).view(torch.bfloat16)


@register_fast_path("_from_sfp", backend="torch")
def from_sfp(stored: Tensor, scale: Tensor, root: bool) -> Tensor:
    x = _values(stored.device).index_select(0, stored.reshape(-1).int())
    x = x.view(stored.shape).mul_(per_row(scale, stored))
    return x.square_() if root else x


@functools.cache
def _values(device: Any) -> Tensor:
    return codes.unpack(torch.arange(256)).to(device)
