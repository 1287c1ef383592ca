"""Coefficient tables: a row (a, b, c) maps x to ax + bx^3 + cx^5."""

from typing import Any

import numpy as np

from keras_optim.rules import Coefficients
from keras_optim.rules import checks

# Amsel et al., "The Polar Express", arXiv:2505.16932. The last row repeats.
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
    (1.875, -1.25, 0.375),
)
# Unscaled, that table diverges as soon as rounding lifts a value above 1.
# The paper's safety factor of 1.01 leaves bfloat16 too little room.
_SAFETY = 1.05


def polar_express(steps: int) -> Coefficients:
    rows = [
        (a / _SAFETY, b / _SAFETY**3, c / _SAFETY**5)
        for a, b, c in _POLAR_EXPRESS[:-1]
    ]
    return tuple((rows + [_POLAR_EXPRESS[-1]] * steps)[:steps])


def chosen(options: Any) -> Coefficients:
    """The table that Muon's arguments name. It raises if that diverges."""
    table, name = options.ns_coefficients, "ns_coefficients"
    given = table
    if table == "classic":
        given = (options.muon_a, options.muon_b, options.muon_c)
        table, name = (given,) * options.ns_steps, "muon_a, muon_b, muon_c"
    elif table == "polar_express":
        table = polar_express(options.ns_steps)
    if checks.diverges(table):
        raise checks.invalid(
            name, "such that singular values in [0, 1] stay below 10", given
        )
    return table


def check(name: str, value: Any) -> str | Coefficients:
    """Accepts a table's name or a list of triples."""
    if isinstance(value, str) and value in ("classic", "polar_express"):
        return value
    try:
        table = np.asarray(value, "float64")
    except (TypeError, ValueError):
        table = np.empty(0)
    if table.shape[1:] == (3,) and table.size and np.isfinite(table).all():
        return tuple((a, b, c) for a, b, c in table.tolist())
    raise checks.invalid(
        name, "'classic', 'polar_express' or a list of (a, b, c) numbers", value
    )
