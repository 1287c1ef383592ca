"""Fast, exact optimizers for Keras 3 on JAX, TensorFlow and PyTorch."""

from keras_optim import callbacks
from keras_optim import rules
from keras_optim import sfp
from keras_optim._backends.registry import register_fast_path
from keras_optim._optimizers.adadelta import Adadelta
from keras_optim._optimizers.adagrad import Adagrad
from keras_optim._optimizers.adam import Adam
from keras_optim._optimizers.adam import AdamW
from keras_optim._optimizers.muon import Muon
from keras_optim._optimizers.rmsprop import RMSprop
from keras_optim._optimizers.rowwise_adagrad import RowwiseAdagrad
from keras_optim._optimizers.sgd import SGD
from keras_optim._optimizers.soap import SOAP
from keras_optim._routing.group import Group
from keras_optim._saving.weight_files import load_weights
from keras_optim._saving.weight_files import save_weights
from keras_optim._types import SparseRows

__version__ = "0.1.0"

__all__ = [
    "SGD",
    "SOAP",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Group",
    "Muon",
    "RMSprop",
    "RowwiseAdagrad",
    "SparseRows",
    "callbacks",
    "load_weights",
    "register_fast_path",
    "rules",
    "save_weights",
    "sfp",
]
