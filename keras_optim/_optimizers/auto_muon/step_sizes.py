"""The step size that AutoMuon gives each weight."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from keras_optim._optimizers.auto_muon import constants
from keras_optim._optimizers.auto_muon.pretrained_weights import layer_of
from keras_optim._optimizers.auto_muon.pretrained_weights import sample_of
from keras_optim.rules import Weight


def initial_state(
    weights: Sequence[Weight], are_pretrained: Sequence[bool], has_length: bool
) -> list[dict[str, float]]:
    """Each weight's scalar slots."""
    fine_tunes = any(
        w.role == "lora" or (is_pretrained and w.role == "hidden")
        for w, is_pretrained in zip(weights, are_pretrained)
    )
    # A weight counts once, however it is split, unless it is a stack.
    stacks = [w.view.blocks[:1] for w in weights if w.role == "hidden"]
    depth = max(sum(count for own in stacks for count, _, _ in own), 1)
    boost = max(constants.DEEP_FROM / depth, 1) ** constants.DEPTH_POWER
    if fine_tunes or not has_length:
        boost = 1.0
    outputs = {id(w) for w in weights if w.role == "head"}
    outputs |= {
        id(bias)
        for head, bias in itertools.pairwise(weights)
        if (head.role, bias.role) == ("head", "vector")
        and layer_of(head) == layer_of(bias)
    }
    return [
        {
            "step_size": _trained_step(w)
            if is_pretrained
            else _fresh_step(w, fine_tunes, boost),
            "is_pretrained": float(is_pretrained),
            "can_grow": float(id(w) in outputs and not is_pretrained),
        }
        for w, is_pretrained in zip(weights, are_pretrained)
    ]


def _unit(weight: Weight) -> float:
    """The root mean square of a fresh matrix that keeps its input's size."""
    return max(weight.fans[0], constants.SMALLEST_FAN_IN) ** -0.5


def _fresh_step(weight: Weight, fine_tunes: bool, boost: float) -> float:
    """It goes by shapes alone, so that any initialiser will do.

    `boost` is the factor that the hidden matrices of a shallow model get.
    """
    if weight.role == "vector":
        return constants.VECTOR
    if weight.role == "table":
        return constants.TABLE
    if weight.role == "head" and fine_tunes:
        return constants.HEAD_ON_TRAINED * _unit(weight)
    if weight.role in ("head", "other"):
        return constants.HEAD * _unit(weight)
    if weight.role == "lora" and weight.path.lower().endswith("b"):
        return constants.LORA_B
    if weight.view.is_per_example:
        return constants.HIDDEN * _unit(weight)
    return constants.HIDDEN * boost * _unit(weight)


def _trained_step(weight: Weight) -> float:
    if weight.role == "vector":
        return constants.TRAINED_VECTOR
    sample = sample_of(weight)
    size = math.sqrt(np.mean(sample**2)) if sample.size else 0.0
    return constants.TRAINED_MATRIX * (size if size > 1e-30 else _unit(weight))
