"""Write an optimizer of your own. The package's own use only these names."""

from keras_optim import _checks as checks
from keras_optim._addons.contract import check
from keras_optim._arguments.arguments import Hyper
from keras_optim._arguments.arguments import Option
from keras_optim._arguments.arguments import passed
from keras_optim._arguments.match import Match
from keras_optim._backends.operations import matmul
from keras_optim._backends.operations import once
from keras_optim._base.optimizer import Optimizer
from keras_optim._base.registration import register
from keras_optim._contracts.rule import Hypers
from keras_optim._contracts.rule import Options
from keras_optim._contracts.rule import OrthogonalRule
from keras_optim._contracts.rule import Rule
from keras_optim._contracts.rule import Slot
from keras_optim._contracts.rule import beta_powers
from keras_optim._contracts.view import MatrixView
from keras_optim._routing.weight import Weight
from keras_optim._tensors import branch
from keras_optim._tensors import maximum
from keras_optim._tensors import norm
from keras_optim._tensors import saturate
from keras_optim._types import Coefficients
from keras_optim._types import Hyperparameter
from keras_optim._types import Scalar
from keras_optim._types import Shape
from keras_optim._types import State
from keras_optim._types import Tensor

__all__ = [
    "Coefficients",
    "Hyper",
    "Hyperparameter",
    "Hypers",
    "Match",
    "MatrixView",
    "Optimizer",
    "Option",
    "Options",
    "OrthogonalRule",
    "Rule",
    "Scalar",
    "Shape",
    "Slot",
    "State",
    "Tensor",
    "Weight",
    "beta_powers",
    "branch",
    "check",
    "checks",
    "matmul",
    "maximum",
    "norm",
    "once",
    "passed",
    "register",
    "saturate",
]
