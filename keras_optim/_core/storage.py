"""How weights and state are stored. Rules see working-type tensors only."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal

from keras import ops

from keras_optim._compression import codes
from keras_optim._core.rule import Slot
from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._tensors import floor_power_of_two
from keras_optim._tensors import per_row
from keras_optim._tensors import round_to
from keras_optim._tensors import shape_of
from keras_optim._tensors import view
from keras_optim._types import Shape
from keras_optim._types import Tensor

SCALE = ".scale"
"""Appended to a slot's name, this names the scales of its SFP codes."""

_MIN_SFP_SIZE = 1024
_MIN_SCALED_ROW = 32  # Keeps the scales within an eighth of a byte a value.

# Odd strides near irrational fractions of 2^20, for rows, columns and updates.
# The last is the golden ratio's, which spreads an entry's noise most evenly.
_ROW_STRIDE, _COLUMN_STRIDE, _TIME_STRIDE = 791_547, 597_521, 648_055
_STREAM_STRIDE = 434_335
_NOISE_MASK = 2**codes.FRACTION_BITS - 1


@dataclasses.dataclass(frozen=True)
class Codec:
    """The SFP primitives, which a fast path may replace."""

    dither: Callable[[Tensor, Tensor, bool], Tensor] = codes.dither
    unpack: Callable[[Tensor], Tensor] = codes.unpack


@dataclasses.dataclass(frozen=True)
class Format:
    """The stored form of one slot.

    Attributes:
        dtype: The type of the variable; `"uint8"` means SFP codes.
        root: Whether the square root is stored, which halves the range needed.
        scales: What one SFP scale covers.
    """

    dtype: str
    root: bool = False
    scales: Literal["row", "tensor", None] = None

    @classmethod
    def choose(
        cls,
        slot: Slot,
        shape: Shape,
        state_dtype: str | None,
        working: str,
        lazy: bool,
    ) -> "Format":
        if slot.kind == "exact" or state_dtype is None:
            return cls(working)
        if state_dtype != "sfp8":
            return cls(state_dtype)
        if math.prod(shape) < _MIN_SFP_SIZE or (lazy and len(shape) < 2):
            return cls("float32")
        # A lazy rule rewrites single rows, so each needs a scale of its own.
        by_row = lazy or math.prod(shape[1:]) >= _MIN_SCALED_ROW
        return cls(
            "uint8", slot.kind == "squared", "row" if by_row else "tensor"
        )

    @property
    def is_dithered(self) -> bool:
        return self.dtype in ("uint8", "bfloat16")

    def scale_shape(self, shape: Shape) -> Shape:
        return shape[:1] if self.scales == "row" else ()

    def decode(
        self, stored: Tensor, scale: Tensor | None, working: str, codec: Codec
    ) -> Tensor:
        if scale is None:
            return cast(stored, working)
        x = cast(codec.unpack(stored) * per_row(scale, stored), working)
        return x * x if self.root else x

    def encode(
        self, x: Tensor, noise: Tensor | None, codec: Codec
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the stored tensor and its scales, if it has any."""
        if not self.is_dithered:
            return cast(x, self.dtype), None
        x = cast(x, "float32")
        if self.dtype == "bfloat16":
            bits = view(x, "int32") + ops.right_shift(noise, 4)
            return cast(view(bits & -(2**16), "float32"), self.dtype), None
        x = ops.sqrt(x) if self.root else x
        axes = tuple(range(self.scales == "row", len(x.shape)))
        peak = ops.max(x if self.root else ops.abs(x), axis=axes)
        # A power of two moves no value off the grid, so entries that did not
        # change keep their value when the scale does.
        scale = floor_power_of_two(peak * (2 / codes.LARGEST))
        scale = ops.maximum(scale, 2.0**-100)
        x = x * per_row(1 / scale, x)
        return codec.dither(x, noise, self.root), scale


def noise_for(
    x: Tensor, update: Tensor, stream: int, rows: Tensor | None = None
) -> Tensor:
    """Rounding noise for `x`, or for those `rows` of a table that `x` holds.

    It depends on the entry's place, the update and the stream alone, so it
    needs no state and is the same on every replica and after a resume.
    """
    shape = shape_of(x)
    phase = cast(update, "int32") * _TIME_STRIDE + stream * _STREAM_STRIDE
    if not shape:
        return phase & _NOISE_MASK
    if rows is None:
        rows = ops.arange(shape[0], dtype="int32")
    columns = ops.arange(math.prod(shape[1:]), dtype="int32") * _COLUMN_STRIDE
    down = per_row(rows * _ROW_STRIDE + phase, x)
    return (down + ops.reshape(columns, (1, *shape[1:]))) & _NOISE_MASK


def master(weight: Tensor, remainder: Tensor | None) -> Tensor:
    """A weight in the working type, with what rounding to 16 bits took away."""
    if remainder is None:
        return weight
    wide = cast(weight, "float32")
    exact = wide + remainder
    # If the sum no longer rounds to the weight, the weight was set from
    # outside and the remainder belongs to a value that is gone.
    return ops.where(round_to(exact, dtype_of(weight)) == wide, exact, wide)


def split_master(exact: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    """The inverse of `master`: a 16-bit weight and its remainder."""
    rounded = round_to(exact, dtype)
    return cast(rounded, dtype), exact - rounded
