"""Who is in the race, and which arguments the four searched numbers become."""

import functools
from collections.abc import Callable
from typing import Any
from typing import NamedTuple

from benchmarks.quality import candidates
from keras_optim import SOAP
from keras_optim import AdamW
from keras_optim import Muon
from keras_optim import SOAPMuon


class Setting(NamedTuple):
    rate: float
    momentum: float
    beta_2: float
    decay: float


def _as_adam(setting: Setting, steps: int) -> dict[str, float]:
    _, momentum, beta_2, decay = setting
    return {"beta_1": momentum, "beta_2": beta_2, "weight_decay": decay}


def _as_muon(setting: Setting, steps: int) -> dict[str, float]:
    _, momentum, beta_2, decay = setting
    adam = {"adam_beta_1": momentum, "adam_beta_2": beta_2}
    return {"momentum": momentum, **adam, "weight_decay": decay}


def _as_ademamix(setting: Setting, steps: int) -> dict[str, float]:
    return _as_adam(setting, steps) | {"steps": steps}


class Contender(NamedTuple):
    """`arguments` has all but the rate, whose range `boldness` shifts."""

    make: Callable[..., Any]
    arguments: Callable[[Setting, int], dict[str, float]]
    boldness: float = 3


CONTENDERS = {
    "AdamW": Contender(AdamW, _as_adam, 1),
    "Muon": Contender(Muon, _as_muon),
    "SOAP": Contender(SOAP, _as_adam, 1),
    "Muon, Hyperball": Contender(candidates.MuonHyperball, _as_muon, 6),
    "SOAP, Hyperball": Contender(candidates.SOAPHyperball, _as_adam, 3),
    "SOAPMuon": Contender(SOAPMuon, _as_muon),
    "SOAPMuon, every 10th": Contender(
        functools.partial(SOAPMuon, precondition_frequency=10), _as_muon
    ),
    "SOAPMuon, sides to 256": Contender(
        functools.partial(SOAPMuon, max_precondition_dim=256), _as_muon
    ),
    "SOAPMuon, sides to 64": Contender(
        functools.partial(SOAPMuon, max_precondition_dim=64), _as_muon
    ),
    "KL-Shampoo": Contender(candidates.KLShampoo, _as_adam, 1.5),
    "Muown": Contender(candidates.Muown, _as_muon),
    "AdEMAMix": Contender(candidates.AdEMAMix, _as_ademamix, 0.3),
    "Muon, four steps": Contender(
        functools.partial(Muon, ns_coefficients="polar_express", ns_steps=4),
        _as_muon,
    ),
}
