"""Fast, exact optimizers for Keras 3 on JAX, TensorFlow and PyTorch."""

import keras as _keras
from keras.optimizers import Optimizer
from keras.optimizers import deserialize
from keras.optimizers import serialize

from keras_optim import callbacks
from keras_optim import rules
from keras_optim import schedules
from keras_optim import sfp
from keras_optim._addons import model_hooks as _model_hooks
from keras_optim._addons.sparse_fit import use_sparse_gradients
from keras_optim._addons.weight_files.safetensors_file import load_weights
from keras_optim._addons.weight_files.safetensors_file import save_weights
from keras_optim._addons.weight_files.together import save_checkpoint
from keras_optim._addons.wrapper import LossScaleOptimizer
from keras_optim._base.registration import get
from keras_optim._optimizers.adadelta import Adadelta
from keras_optim._optimizers.adafactor import Adafactor
from keras_optim._optimizers.adagrad import Adagrad
from keras_optim._optimizers.adam import Adam
from keras_optim._optimizers.adam import AdamW
from keras_optim._optimizers.adamax import Adamax
from keras_optim._optimizers.auto_muon.optimizer import AutoMuon
from keras_optim._optimizers.ftrl import Ftrl
from keras_optim._optimizers.lamb import Lamb
from keras_optim._optimizers.lion import Lion
from keras_optim._optimizers.muon import Muon
from keras_optim._optimizers.nadam import Nadam
from keras_optim._optimizers.rmsprop import RMSprop
from keras_optim._optimizers.rowwise_adagrad import RowwiseAdagrad
from keras_optim._optimizers.schedule_free import ScheduleFreeAdamW
from keras_optim._optimizers.sgd import SGD
from keras_optim._optimizers.soap import SOAP
from keras_optim._optimizers.soap_muon import SOAPMuon
from keras_optim._routing.group import Group
from keras_optim._step.registry import register_fast_path
from keras_optim._types import SparseRows

__version__ = "0.4.0"

_model_hooks.install()

__all__ = [
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "AutoMuon",
    "Ftrl",
    "Group",
    "Lamb",
    "Lion",
    "LossScaleOptimizer",
    "Muon",
    "Nadam",
    "Optimizer",
    "RMSprop",
    "RowwiseAdagrad",
    "SGD",
    "SOAP",
    "SOAPMuon",
    "ScheduleFreeAdamW",
    "SparseRows",
    "callbacks",
    "deserialize",
    "get",
    "load_weights",
    "register_fast_path",
    "rules",
    "save_checkpoint",
    "save_weights",
    "schedules",
    "serialize",
    "sfp",
    "use_sparse_gradients",
]

if hasattr(_keras.optimizers, "MultiOptimizer"):
    from keras.optimizers import MultiOptimizer
    from keras.optimizers import OptimizerMap

    __all__ += ["MultiOptimizer", "OptimizerMap"]
