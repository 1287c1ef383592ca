"""One row per exported optimizer. The contract suite runs on all of them."""

import dataclasses
import os

import keras

import keras_optim
from tests.references import rules
from tests.references.auto_muon import auto_muon


@dataclasses.dataclass
class Case:
    """A reference, and the sets of options to try it with.

    The first set serves the tests that take only one, so it turns most on.
    """

    reference: object
    variants: list
    rate: float = 0.05
    shapes: tuple = ((12, 5), (4, 9), (4, 9), (7,), ())
    tolerance: float = 1e-4
    exact: dict = dataclasses.field(default_factory=dict)


CASES = {
    "SGD": Case(
        rules.sgd, [{"momentum": 0.9, "nesterov": True}, {}, {"momentum": 0.5}]
    ),
    "Adagrad": Case(rules.adagrad, [{}, {"initial_accumulator_value": 0.0}]),
    "Adadelta": Case(rules.adadelta, [{"epsilon": 1e-2}], rate=1.0),
    "RMSprop": Case(rules.rmsprop, [{"momentum": 0.8, "centered": True}, {}]),
    "Adam": Case(
        rules.adam, [{"amsgrad": True, "beta_2": 0.5, "epsilon": 0.1}]
    ),
    "AdamW": Case(
        rules.adam,
        [{}, {"epsilon_mode": "paper", "epsilon": 0.1}, {"beta_1": 0.0}],
    ),
    "Lion": Case(rules.lion, [{"beta_1": 0.5, "beta_2": 0.8}, {}]),
    "Lamb": Case(rules.lamb, [{"beta_2": 0.5, "epsilon": 0.1}, {}]),
    "Adamax": Case(rules.adamax, [{"beta_2": 0.5, "epsilon": 0.1}, {}]),
    "Nadam": Case(rules.nadam, [{"beta_2": 0.5, "epsilon": 0.1}, {}]),
    "Adafactor": Case(
        rules.adafactor,
        [
            {"beta_2_decay": -0.5, "epsilon_1": 0.1, "clip_threshold": 0.5},
            {"epsilon_2": 2.0, "relative_step": False},
        ],
        rate=0.5,
        shapes=((12, 5), (2, 4, 9), (7,), ()),
    ),
    "Ftrl": Case(
        rules.ftrl,
        [
            {
                "l1_regularization_strength": 0.25,
                "l2_regularization_strength": 0.5,
                "l2_shrinkage_regularization_strength": 0.125,
                "beta": 0.5,
            },
            {"learning_rate_power": -0.25, "initial_accumulator_value": 1.0},
        ],
    ),
    "ScheduleFreeAdamW": Case(
        rules.schedule_free,
        [{"beta_1": 0.5, "beta_2": 0.5, "epsilon": 0.1}, {"warmup_steps": 4}],
    ),
    "RowwiseAdagrad": Case(
        rules.rowwise_adagrad, [{}, {"initial_accumulator_value": 2.0}]
    ),
    "Muon": Case(
        rules.muon,
        [
            {},
            {"nesterov": False, "scale": "original"},
            {"normuon": True, "scale": "spectral"},
        ],
        exact={"ns_dtype": "float32"},
    ),
    # Its steps are small at first, and would drown in the weights' rounding.
    "AutoMuon": Case(
        auto_muon,
        [{"strip_width": 3}, {"total_steps": 4}],
        rate=0.032,
        exact={"ns_dtype": "float32"},
    ),
    # Only the eigenvectors of a factor of full rank are defined.
    "SOAP": Case(
        rules.soap,
        [{"precondition_frequency": 2, "max_precondition_dim": 6}],
        shapes=((5, 5), (4, 9), (12, 5), (7,)),
        tolerance=1e-3,
    ),
    "SOAPMuon": Case(
        rules.soap_muon,
        [
            {"precondition_frequency": 2, "max_precondition_dim": 6},
            {
                "precondition_beta": 0.5,
                "max_precondition_dim": 5,
                "normuon": True,
            },
        ],
        shapes=((5, 5), (4, 9), (12, 5), (7,)),
        tolerance=1e-3,
        exact={"ns_dtype": "float32"},
    ),
}

EXPORTED = [
    name
    for name in keras_optim.__all__
    if isinstance(cls := getattr(keras_optim, name), type)
    and issubclass(cls, keras_optim.rules.Optimizer)
]

ONE_OF_EACH_KIND = [
    "AdamW",
    "Muon",
    "RowwiseAdagrad",
    "SOAP",
    "ScheduleFreeAdamW",
]


def swept(on="torch", sample=ONE_OF_EACH_KIND):
    """The optimizers for a test of code that all rules share.

    XLA compiles a step for each, so only one backend takes them all, unless
    `ALL_RULES` is set. The rules' own arithmetic is tested on every backend.
    """
    takes_all = keras.backend.backend() == on or os.environ.get("ALL_RULES")
    return EXPORTED if takes_all else sample


OWN_THEIR_DECAY = ("AutoMuon", "Ftrl", "ScheduleFreeAdamW")


def make(name, variant=0, **options):
    case = CASES[name]
    defaults = {"learning_rate": case.rate, "weight_decay": 0.1}
    return getattr(keras_optim, name)(
        **defaults | case.exact | case.variants[variant] | options
    )
