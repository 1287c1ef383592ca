"""How weights and state are stored. Rules see only the compute dtype."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any
from typing import Literal

from keras import ops

from keras_optim._compression import codes
from keras_optim._compression import dithering
from keras_optim._compression import halves
from keras_optim._compression import softsign
from keras_optim._contracts.rule import Slot
from keras_optim._state.keys import REMAINDER
from keras_optim._state.keys import SCALE
from keras_optim._state.keys import WEIGHT
from keras_optim._tensors import cast
from keras_optim._tensors import compute_dtype_of
from keras_optim._tensors import dtype_of
from keras_optim._tensors import per_row
from keras_optim._types import Shape
from keras_optim._types import State
from keras_optim._types import Tensor

CODES = ("uint8", "int8")
NEXT_SCALE = ".next_scale"
"""Appended to a slot's key, this names scales that were found in advance."""
MIN_CODED_SIZE = 1024
_MIN_SCALED_ROW = 32  # Keeps the scales within an eighth of a byte a value.


@dataclasses.dataclass(frozen=True)
class Format:
    """The stored form of one slot.

    Attributes:
        key: The key of the slot's variable.
        slot: What the rule asked for.
        dtype: The type of the variable. `"uint8"` means SFP codes, and
            `"int8"` softsign codes.
        scales: What one scale of such codes covers.
        widened_from: If the rule keeps the slot in float32, the low-bit type in
            which older checkpoints hold it. Such a slot still has its scales,
            so that no variable changes its place. They are 0, unless a store
            has just assigned codes and their scales.
    """

    key: str
    slot: Slot
    dtype: str
    scales: Literal["row", "tensor", None] = None
    widened_from: str | None = None

    @classmethod
    def choose(
        cls,
        key: str,
        slot: Slot,
        shape: Shape,
        state_dtype: str | None,
        compute_dtype: str,
        lazy: bool = False,
        is_orthogonalized: bool = False,
    ) -> "Format":
        """Picks the format of a slot for a weight of `shape`.

        Softsign codes serve only a slot that `is_orthogonalized`. Other rules
        divide by a second moment, or take signs, and so need small entries to
        be as exact as large ones.
        """
        if slot.kind == "exact" or state_dtype is None:
            return cls(key, slot, compute_dtype)
        if state_dtype not in ("sfp8", "softsign8"):
            return cls(key, slot, state_dtype)
        if math.prod(shape) < MIN_CODED_SIZE or (lazy and len(shape) < 2):
            return cls(key, slot, "float32")
        # A lazy rule rewrites single rows, so each needs a scale of its own.
        by_row = lazy or math.prod(shape[1:]) >= _MIN_SCALED_ROW
        is_soft = is_orthogonalized and state_dtype == "softsign8"
        dtype = "int8" if is_soft and slot.kind == "signed" else "uint8"
        return cls(key, slot, dtype, "row" if by_row else "tensor")

    def widened(self) -> "Format":
        """The same variables, with the values in float32."""
        if not self.is_dithered:
            return self
        return dataclasses.replace(
            self, dtype="float32", widened_from=self.dtype
        )

    @property
    def keys(self) -> list[str]:
        return [self.key, self.key + SCALE] if self.scales else [self.key]

    @property
    def is_dithered(self) -> bool:
        return self.dtype in (*CODES, "bfloat16")

    @property
    def is_root(self) -> bool:
        """Whether SFP holds the square root, which halves the range needed."""
        return self.slot.kind == "squared"

    def variables(self, shape: Shape) -> Iterator[tuple[str, Shape, str, Any]]:
        """Yields the key, shape, type and start of each variable."""
        is_filled_later = self.slot.initial in ("weight", "build")
        start: Any = 0.0 if is_filled_later else self.slot.initial
        if not self.scales:
            own = shape if self.slot.shape is None else self.slot.shape
            yield self.key, own, self.dtype, start
            return
        scales = shape[:1] if self.scales == "row" else ()
        if self.widened_from:
            yield self.key, shape, self.dtype, start
            yield self.key + SCALE, scales, "float32", 0
            return
        # The code of 1, times a scale, holds any constant exactly.
        scale = start**0.5 if self.is_root else start
        one = codes.ONE if self.dtype == "uint8" else softsign.ONE
        yield self.key, shape, self.dtype, one if start else 0
        yield self.key + SCALE, scales, "float32", scale or 1.0

    def decode(self, stored: State, compute_dtype: str) -> Tensor:
        x = stored[self.key]
        if self.dtype == "int8":
            x = softsign.decode(x, stored[self.key + SCALE])
        elif self.scales:
            scale = stored[self.key + SCALE]
            decoded = dithering.from_sfp(x, scale, self.is_root)
            if self.dtype != "uint8":
                decoded = ops.where(per_row(scale, x) > 0, decoded, x)
            x = decoded
        return cast(x, compute_dtype)

    def encode(
        self,
        x: Tensor,
        step: Tensor,
        stream: int,
        rows: Tensor | None = None,
        first_row: int = 0,
        scale: Tensor | None = None,
    ) -> State:
        """Returns the tensors that store `x`.

        `step`, `stream`, `rows` and `first_row` seed the random rounding.
        `scale` is that of SFP codes, if the caller has already found it.
        """
        if not self.is_dithered:
            return {self.key: cast(x, self.dtype)}
        x = cast(x, "float32")
        noise = dithering.Noise.like(x, step, stream, rows, first_row)
        if not self.scales:
            return {self.key: dithering.to_bfloat16(x, noise)}
        by_row = self.scales == "row"
        if self.dtype == "int8":
            pair = softsign.encode(x, noise, by_row)
        else:
            pair = dithering.to_sfp(x, noise, self.is_root, by_row, scale)
        return dict(zip(self.keys, pair))

    def cleared_scales(self, stored: State) -> State:
        """Zero scales, which mark a widened slot as holding plain values."""
        keys = self.keys[1:] if self.widened_from else []
        return {key: ops.zeros_like(stored[key]) for key in keys}


def sums_dtype(
    shape: Shape, state_dtype: str | None, compute_dtype: str
) -> str:
    """The type of accumulated gradients: bfloat16 beside low-bit state."""
    slot = Format.choose("", Slot(), shape, state_dtype, compute_dtype)
    is_low = slot.is_dithered and compute_dtype == "float32"
    return "bfloat16" if is_low else compute_dtype


def decode_weight(stored: State) -> Tensor:
    """A weight in the compute dtype, with its remainder if it has one.

    A weight that was set from outside keeps the remainder of its old value,
    which is too small to change it.
    """
    weight = stored[WEIGHT]
    if REMAINDER in stored:
        return halves.joined(weight, stored[REMAINDER])
    return cast(weight, compute_dtype_of(dtype_of(weight)))


def encode_weight(
    exact: Tensor,
    dtype: str,
    rounding: str | None,
    noise: dithering.Noise | None = None,
) -> State:
    """The inverse of `decode_weight`. Without `noise`, it takes the nearest."""
    if rounding is None:
        return {WEIGHT: exact}
    if rounding == "remainder":
        return dict(zip((WEIGHT, REMAINDER), halves.split(exact, dtype)))
    return {WEIGHT: halves.rounded(exact, dtype, noise)}
