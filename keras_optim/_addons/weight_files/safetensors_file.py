"""Weights in one safetensors file. `docs/eight-bits.md` has the format."""

import json
import math
import os
import pathlib
import re
import struct
import zlib
from collections.abc import Iterable
from collections.abc import Sequence
from typing import Any
from typing import NamedTuple

import keras
import numpy as np
import safetensors

from keras_optim import _checks as checks
from keras_optim._addons.weight_files import atomic
from keras_optim._backends import BACKEND
from keras_optim._compression import codec
from keras_optim._compression.codes import LARGEST
from keras_optim._tensors import dtype_of
from keras_optim._tensors import shape_of
from keras_optim._tensors import to_numpy
from keras_optim._types import Shape
from keras_optim._types import Variable

FORMAT, VERSION = "keras_optim.weights", 1

_TYPE_NAMES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{n}": f"F{n}" for n in (16, 32, 64)},
    **{f"int{n}": f"I{n}" for n in (8, 16, 32, 64)},
    **{f"uint{n}": f"U{n}" for n in (8, 16, 32, 64)},
}
_SLICE = 2**22  # Values that are encoded or decoded at a time.
_PROGRESS_FROM = 50_000_000  # From this many values on, a progress bar shows.


class _Part(NamedTuple):
    """One tensor of the file."""

    key: str
    dtype: str
    shape: Shape


def save_weights(
    model: keras.Layer, path: str | os.PathLike[str], dtype: str = "sfp8"
) -> None:
    """Saves the weights of `model` to one safetensors file, atomically.

    Floating weights of rank 2 or more are stored in `dtype`. Vectors and
    integer weights are kept exactly. If weights are sharded across processes,
    every process has to call this, and each writes the whole file.

    Args:
        model: A built model or layer.
        path: The file. An earlier one stays whole if saving fails.
        dtype: `"sfp8"`, `"bfloat16"`, or `"float32"` to keep every weight
            exactly. `"sfp8"` refuses weights that are not finite.

    Example:

    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> save_weights(model, "model.safetensors", dtype="sfp8")
    """
    checks.one_of("sfp8", "bfloat16", "float32")("dtype", dtype)
    weights = _weights_of(model)
    layout = [_parts(i, weight, dtype) for i, weight in enumerate(weights)]
    checksums = [0] * len(weights)
    with atomic.replacing(pathlib.Path(path)) as file:
        start = file.write(_header(layout, dtype, checksums))
        offsets = _offsets(layout)
        for i in _progress(weights):
            arrays = _encode(weights[i], layout[i], dtype)
            for part, array in zip(layout[i], arrays):
                data = _bytes_of(array)
                file.seek(start + offsets[part.key][0])
                file.write(data)
                checksums[i] = zlib.crc32(data, checksums[i])
        file.seek(0)
        file.write(_header(layout, dtype, checksums))


def load_weights(model: keras.Layer, path: str | os.PathLike[str]) -> None:
    """Loads a file from `save_weights` into a model of the same architecture.

    Weights are matched by their order, so layer names may differ. The whole
    file is checked before the first weight is changed.

    Example:

    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    >>> save_weights(model, "model.safetensors")
    >>> load_weights(model, "model.safetensors")
    """
    weights, path = _weights_of(model), pathlib.Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"There is no weight file at '{path}'.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            keys = _verify(file, weights)
            for i in _progress(weights):
                weights[i].assign(_decode(*map(file.get_tensor, keys[i])))
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"Cannot load '{path}': it is truncated, or is not a safetensors "
            f"file ({error})."
        ) from error
    except _Unfit as error:
        raise ValueError(f"Cannot load '{path}': {error}.") from None


class _Unfit(Exception):
    """Why a readable file cannot be loaded."""


def _weights_of(model: Any) -> list[Variable]:
    if not isinstance(model, keras.Layer):
        raise checks.invalid("model", "a Keras model or layer", model)
    if not model.weights:
        raise checks.invalid("model", "built, and have weights", model)
    return model.weights


def _parts(index: int, weight: Variable, dtype: str) -> list[_Part]:
    key, own, shape = (
        f"{index:05}:{weight.path}",
        dtype_of(weight),
        shape_of(weight),
    )
    if own not in _TYPE_NAMES:
        raise ValueError(
            f"Weight '{weight.path}' is {own}, which cannot be saved."
        )
    if dtype == "float32" or len(shape) < 2 or "float" not in own:
        return [_Part(key, own, shape)]
    if dtype == "bfloat16":
        return [_Part(key, dtype, shape)]
    return [_Part(key, "uint8", shape), _Part(f"{key}:scale", "float32", ())]


def _offsets(layout: Sequence[Sequence[_Part]]) -> dict[str, tuple[int, int]]:
    """Each tensor's range of bytes. Wide types come first, for alignment."""
    sizes = {p: np.dtype(p.dtype).itemsize for parts in layout for p in parts}
    offsets, end = {}, 0
    for part in sorted(sizes, key=lambda part: -sizes[part]):
        start, end = end, end + math.prod(part.shape) * sizes[part]
        offsets[part.key] = start, end
    return offsets


def _header(
    layout: Sequence[Sequence[_Part]], dtype: str, checksums: Sequence[int]
) -> bytes:
    """The safetensors header. Its length does not depend on the checksums.

    It is written here because the library's own writer needs all tensors in
    memory at once.
    """
    metadata = {
        "format": FORMAT,
        "format_version": str(VERSION),
        "dtype": dtype,
        "crc32": " ".join(f"{checksum:08x}" for checksum in checksums),
    }
    header: dict[str, Any] = {"__metadata__": metadata}
    offsets = _offsets(layout)
    for part in (part for parts in layout for part in parts):
        header[part.key] = {
            "dtype": _TYPE_NAMES[part.dtype],
            "shape": part.shape,
            "data_offsets": offsets[part.key],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _encode(
    weight: Variable, parts: Sequence[_Part], dtype: str
) -> list[np.ndarray]:
    values = BACKEND.to_host(weight)
    if dtype == "sfp8" and not np.isfinite(values).all():
        raise ValueError(
            f"Weight '{weight.path}' holds NaN or infinity, which 'sfp8' "
            "cannot store. Nothing was saved."
        )
    stored = "float32" if len(parts) == 2 else parts[0].dtype
    if _overflows(values, stored):
        raise ValueError(
            f"Weight '{weight.path}' holds values too large for {dtype!r}. "
            "Nothing was saved."
        )
    if len(parts) == 1:
        return [values.astype(parts[0].dtype, copy=False)]
    flat = values.astype("float32", copy=False).reshape(-1)
    peak = max(flat.max(initial=0), -flat.min(initial=0))
    # The floor keeps the scale's reciprocal finite.
    scale = np.float32(max(peak / LARGEST, 2.0**-100))
    codes = np.empty(flat.shape, "uint8")
    for i in range(0, flat.size, _SLICE):
        codes[i : i + _SLICE] = to_numpy(
            codec.encode(flat[i : i + _SLICE], scale)[0]
        )
    return [codes, np.asarray(scale)]


def _decode(stored: np.ndarray, scale: np.ndarray | None = None) -> np.ndarray:
    if scale is None:
        return stored
    return to_numpy(codec.decode(np.arange(256, dtype="uint8"), scale))[stored]


def _verify(file: Any, weights: Sequence[Variable]) -> list[list[str]]:
    """Reads the whole file once. Returns each weight's keys."""
    metadata = file.metadata() or {}
    if metadata.get("format") != FORMAT:
        raise _Unfit("it was not written by `keras_optim.save_weights`")
    if metadata.get("format_version") != str(VERSION):
        raise _Unfit(
            f"its format version is {metadata.get('format_version')}, and this "
            f"keras_optim reads version {VERSION}. Upgrade keras_optim"
        )
    by_index: dict[str, list[str]] = {}
    for key in sorted(file.keys(), key=len):
        by_index.setdefault(key.partition(":")[0], []).append(key)
    keys = [by_index.get(f"{i:05}", []) for i in range(len(by_index))]
    checksums = metadata.get("crc32", "").split()
    if len(checksums) != len(keys) or not all(
        1 <= len(own) <= 2 for own in keys
    ):
        raise _Unfit("it is damaged: tensors are missing")
    if len(keys) != len(weights):
        raise _Unfit(
            f"it holds {len(keys)} weights, and the model has {len(weights)}"
        )
    for weight, own, expected in zip(weights, keys, checksums):
        arrays = [file.get_tensor(key) for key in own]
        _check_fits(weight, own[0].partition(":")[2], arrays)
        checksum = 0
        for array in arrays:
            checksum = zlib.crc32(_bytes_of(array), checksum)
        if f"{checksum:08x}" != expected:
            raise _Unfit(f"it is damaged: the checksum of '{own[0]}' is wrong")
        # For codes, the largest value follows from the scale alone.
        values = arrays[0] if len(arrays) == 1 else arrays[1] * LARGEST
        if _overflows(np.asarray(values), dtype_of(weight)):
            raise _Unfit(
                f"'{weight.path}' is {dtype_of(weight)} in the model, and the "
                "file has values too large for that"
            )
    return keys


def _overflows(values: np.ndarray, dtype: str) -> bool:
    """Whether a finite value would be infinite in `dtype`."""
    if "float" not in dtype or values.dtype.name == dtype:
        return False
    with np.errstate(over="ignore"):
        return bool(
            (np.isinf(values.astype(dtype)) & np.isfinite(values)).any()
        )


def _check_fits(
    weight: Variable, path: str, arrays: Sequence[np.ndarray]
) -> None:
    def role(path: str) -> str:
        return re.sub(r"_\d+$", "", path.rpartition("/")[2])

    def kind(dtype: str) -> str:
        return "floating" if "float" in dtype else dtype

    stored = "float32" if len(arrays) == 2 else arrays[0].dtype.name
    for what, theirs, ours in (
        ("shape", arrays[0].shape, shape_of(weight)),
        ("name", role(path), role(weight.path)),
        ("type", kind(stored), kind(dtype_of(weight))),
    ):
        if theirs != ours:
            raise _Unfit(
                f"'{path}' has the {what} {theirs!r} in the file, but "
                f"'{weight.path}' has the {what} {ours!r} in the model"
            )


def _bytes_of(array: np.ndarray) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view("uint8").data


def _progress(weights: Sequence[Variable]) -> Iterable[int]:
    """Yields the indices of `weights`, with a progress bar if it is due."""
    is_large = sum(math.prod(w.shape) for w in weights) >= _PROGRESS_FROM
    bar = keras.utils.Progbar(
        len(weights), verbose=int(is_large), unit_name="weight"
    )
    for i in range(len(weights)):
        yield i
        bar.update(i + 1)
