"""Finds the weights that have been trained, from the spectra of the matrices.

A bias or a scale alone is no evidence of training, as it may have been drawn at
random, or set to the classes' priors.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from keras_optim._optimizers.auto_muon import constants
from keras_optim.rules import Weight


@dataclasses.dataclass(frozen=True)
class _Layer:
    """What the trainable weights of one layer show.

    Attributes:
        weights: Those weights.
        score: The largest `_structure` among its matrices.
        is_small: Whether its matrices are too small to show training.
        is_varied: Whether a bias or a scale has moved from a constant.
        is_untouched: Whether a matrix is 0, or a bias is still constant.
    """

    weights: Sequence[Weight]
    score: float
    is_small: bool
    is_varied: bool
    is_untouched: bool

    @classmethod
    def of(cls, weights: Sequence[Weight]) -> "_Layer":
        vectors = [sample_of(w) for w in weights if w.role == "vector"]
        matrices = [sample_of(w) for w in weights if w.role != "vector"]
        # An LSTM's bias starts with two values.
        is_varied = any(len(np.unique(x)) > 2 for x in vectors)
        is_flat = any(x.size > 2 for x in vectors) and not is_varied
        score = max(map(_structure, matrices), default=0.0)
        if any(w.role == "lora" for w in weights):
            score = math.inf
        elif is_varied and not matrices and weights[0].frozen_input:
            # Only biases and scales are tuned, so the frozen matrices tell.
            score = _structure(sample_of(weights[0].frozen_input))
        return cls(
            weights,
            score,
            all(min(x.shape) < constants.TELLING_SIDE for x in matrices),
            is_varied,
            bool(matrices) and (is_flat or not all(x.any() for x in matrices)),
        )

    @property
    def verdict(self) -> bool | None:
        """Whether it is trained, or None if it does not show that by itself."""
        if self.score > constants.TRAINED_FROM:
            return True
        return False if self.is_untouched else None

    @property
    def goes_on(self) -> bool:
        """Whether it belongs to a trained body that it follows directly."""
        if self.score > constants.TRAINED_NEXT_FROM and not self.is_untouched:
            return True
        is_head = any(w.role == "head" for w in self.weights)
        return self.is_small and self.is_varied and not is_head


def detect(weights: Sequence[Weight]) -> list[bool]:
    """Judges each layer, and one that shows nothing by its neighbours."""
    groups = itertools.groupby(weights, layer_of)
    layers = [_Layer.of(list(members)) for _, members in groups]
    shown = [layer.verdict for layer in layers]
    for i in range(1, len(layers)):
        if shown[i] is None and shown[i - 1] and layers[i].goes_on:
            shown[i] = True
    flags = []
    for i, layer in enumerate(layers):
        earlier = [x for x in shown[: i + 1] if x is not None]
        later = [x for x in shown[i:] if x is not None]
        # New layers come last, so the model's end counts as fresh. Its start
        # counts as trained only for a layer that is too small to tell.
        before = earlier[-1] if earlier else layer.is_small
        is_trained = before and bool(later) and later[0]
        flags += [is_trained and w.role != "lora" for w in layer.weights]
    return flags


def layer_of(weight: Weight) -> str | int:
    """A variable outside any layer stands by itself."""
    return weight.path.rpartition("/")[0] or id(weight)


def sample_of(weight: Weight) -> np.ndarray:
    """Evenly spaced rows and columns, in float64."""
    values = weight.read()
    if not values.size:
        return np.zeros((0, 0))
    view = weight.view
    columns = weight.fans[1] if len(view.shape) > 1 else values.size
    matrix = values.transpose(view.order).reshape(-1, columns)
    rows, columns = (
        math.ceil(n / constants.SAMPLED_SIDE) for n in matrix.shape
    )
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
