"""What AutoMuon makes of the weights: which are pretrained, and their steps."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from keras_optim.rules import Weight

# The root mean square of a weight's largest step is one of these, times ...
_HIDDEN, _HEAD, _HEAD_ON_TRAINED = 0.057, 0.12, 0.07  # ... 1 / sqrt(fan_in)
_TRAINED_MATRIX = 0.005  # ... the weight's own root mean square
_TABLE, _VECTOR, _TRAINED_VECTOR, _LORA_B = 0.018, 0.02, 0.001, 0.0035  # ... 1
_SMALLEST_FAN_IN = 32

_SAMPLE = 256
"""The rows and columns of a matrix that are looked at."""
_TRAINED_FROM = 8.0
"""In standard deviations of `_structure` among random matrices."""
_TELLING_SIDE = 32
_CONSTANT_AT_FIRST = ("bias", "beta", "gamma", "scale")


def initial_state(
    weights: Sequence[Weight], detects: bool, chosen: Sequence[bool]
) -> list[dict[str, float]]:
    """Each weight's slots. `chosen` are pretrained, unless it `detects`."""
    samples = [_sample(weight) for weight in weights]
    found = _detect(weights, samples) if detects else chosen
    flags = [x and w.role != "lora" for w, x in zip(weights, found)]
    fine_tunes = any(
        w.role == "lora" or (x and w.role == "hidden")
        for w, x in zip(weights, flags)
    )
    outputs = {id(w) for w in weights if w.role == "head"}
    outputs |= {
        id(bias)
        for head, bias in itertools.pairwise(weights)
        if (head.role, bias.role) == ("head", "vector")
        and _layer(head) == _layer(bias)
    }
    return [
        {
            "step_size": _trained_step(w, sample)
            if is_trained
            else _fresh_step(w, fine_tunes),
            "is_pretrained": _sign(is_trained),
            "can_grow": _sign(id(w) in outputs and not is_trained),
        }
        for w, sample, is_trained in zip(weights, samples, flags)
    ]


def _sign(flag: bool) -> float:
    """A slot that is 0 has not been filled."""
    return 1.0 if flag else -1.0


def _layer(weight: Weight) -> str | int:
    """A variable outside any layer stands by itself."""
    return weight.path.rpartition("/")[0] or id(weight)


def _unit(weight: Weight) -> float:
    """The root mean square of a fresh matrix that keeps its input's size."""
    return max(weight.fans[0], _SMALLEST_FAN_IN) ** -0.5


def _fresh_step(weight: Weight, fine_tunes: bool) -> float:
    """It goes by the shape alone, so that any initialiser will do."""
    if weight.role == "vector":
        return _VECTOR
    if weight.role == "table":
        return _TABLE
    if weight.role == "head":
        return (_HEAD_ON_TRAINED if fine_tunes else _HEAD) * _unit(weight)
    if weight.role == "other":
        return _HEAD * _unit(weight)
    if weight.role == "lora" and weight.path.lower().endswith("b"):
        return _LORA_B
    return _HIDDEN * _unit(weight)


def _trained_step(weight: Weight, sample: np.ndarray) -> float:
    if weight.role == "vector":
        return _TRAINED_VECTOR
    size = math.sqrt(np.mean(sample**2)) if sample.size else 0.0
    return _TRAINED_MATRIX * (size if size > 1e-30 else _unit(weight))


def _sample(weight: Weight) -> np.ndarray:
    """Evenly spaced rows and columns, in float64."""
    values = weight.read()
    if not values.size:
        return np.zeros((0, 0))
    view = weight.view
    columns = weight.fans[1] if len(view.shape) > 1 else values.size
    matrix = values.transpose(view.order).reshape(-1, columns)
    rows, columns = (math.ceil(n / _SAMPLE) for n in matrix.shape)
    sample = matrix[::rows, ::columns].astype("float64")
    return np.where(np.isfinite(sample), sample, 0.0)


def _structure(matrix: np.ndarray) -> float:
    """How far the singular values spread beyond those of independent entries.

    This is John's test of sphericity (Ledoit and Wolf, 2002). Any random
    initialiser gives a score near N(0, 1), and an orthogonal one less.
    """
    if min(matrix.shape) < 2 or not np.ptp(matrix):
        return 0.0
    x = matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T
    x = (x - x.mean()) / np.ptp(x)
    x /= x.std()
    p, n = x.shape
    spread = np.sum((x @ x.T / n) ** 2) / p - 1
    heavy_tails = max(np.mean(x**4) - 3, 0.0)
    return float(n * spread - p - 1 - heavy_tails) / 2


def _evidence(layer: Sequence[tuple[Weight, np.ndarray]]) -> str | None:
    """What the weights of one layer show: "trained", "moved" or "fresh"."""
    vectors = [(w, x) for w, x in layer if w.role == "vector"]
    matrices = [x for w, x in layer if w.role != "vector"]
    # An LSTM's bias starts with two values.
    varied = [len(np.unique(x)) > 2 for _, x in vectors]
    if any(w.role == "lora" for w, _ in layer):
        return "trained"
    if any(_structure(x) > _TRAINED_FROM for x in matrices):
        return "trained"
    if not matrices and all(varied):
        names = (w.path.rpartition("/") for w, _ in vectors)
        if all(x[0] and x[2] in _CONSTANT_AT_FIRST for x in names):
            return "trained"
    if any(varied):
        return "moved"
    is_blank = any(not x.any() for x in matrices)
    has_flat_vector = any(x.size > 2 for _, x in vectors)
    return "fresh" if matrices and (is_blank or has_flat_vector) else None


def _detect(
    weights: Sequence[Weight], samples: Sequence[np.ndarray]
) -> list[bool]:
    """Judges each layer, and one that shows nothing by its neighbours."""
    groups = itertools.groupby(zip(weights, samples), lambda x: _layer(x[0]))
    layers = [list(members) for _, members in groups]
    shown = [_evidence(layer) for layer in layers]
    if "trained" not in shown:
        return [False] * len(weights)

    flags = []
    for i, layer in enumerate(layers):
        # A new head comes last. A first layer may just be too small to tell.
        is_small = all(min(x.shape) < _TELLING_SIDE for _, x in layer)
        before = next(filter(None, shown[i::-1]), None if is_small else "fresh")
        after = next(filter(None, shown[i:]), "fresh")
        flags += ["fresh" not in (before, after)] * len(layer)
    return flags
