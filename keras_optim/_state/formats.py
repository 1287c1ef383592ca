"""How weights and state are stored. Rules see working-type tensors only."""

import dataclasses
import math
from typing import Literal

from keras import ops

from keras_optim._backends.registry import FastPaths
from keras_optim._compression import dithering
from keras_optim._contracts.rule import Slot
from keras_optim._tensors import cast
from keras_optim._tensors import dtype_of
from keras_optim._tensors import round_to
from keras_optim._types import Shape
from keras_optim._types import Tensor

SCALE = ".scale"
"""Appended to a slot's name, this names the scales of its SFP codes."""

_MIN_SFP_SIZE = 1024
_MIN_SCALED_ROW = 32  # Keeps the scales within an eighth of a byte a value.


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

    def scale_shape(self, shape: Shape) -> Shape:
        return shape[:1] if self.scales == "row" else ()

    def decode(
        self,
        stored: Tensor,
        scale: Tensor | None,
        working: str,
        paths: FastPaths,
    ) -> Tensor:
        if scale is not None:
            stored = paths.pick("_from_sfp", dithering.from_sfp)(
                stored, scale, self.root
            )
        return cast(stored, working)

    def encode(
        self, x: Tensor, noise: dithering.Noise, paths: FastPaths
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the stored tensor and its scales, if it has any."""
        if self.dtype == "bfloat16":
            to_bfloat16 = paths.pick("_to_bfloat16", dithering.to_bfloat16)
            return to_bfloat16(cast(x, "float32"), noise), None
        if self.dtype == "uint8":
            to_sfp = paths.pick("_to_sfp", dithering.to_sfp)
            return to_sfp(
                cast(x, "float32"), noise, self.root, self.scales == "row"
            )
        return cast(x, self.dtype), None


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
