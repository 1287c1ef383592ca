"""Beside Keras's, torch's and optax's optimizers, run for real."""

import inspect

import keras
import numpy as np
import pytest

import keras_optim
from tests.cases import CASES
from tests.cases import EXPORTED
from tests.helpers import BACKEND
from tests.helpers import Run
from tests.helpers import assert_close
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import python_branches
from tests.helpers import saved_state

SHAPES = [(12, 5), (4, 9)]
DROP_INS = [name for name in EXPORTED if hasattr(keras.optimizers, name)]


def pair(name, fast_path="auto", **options):
    case, weights = CASES[name], normal(SHAPES, 0)
    options = {"learning_rate": case.rate} | case.variants[0] | options
    ours = getattr(keras_optim, name)(
        fast_path=fast_path, **case.exact, **options
    )
    return Run(ours, weights), Run(keras_class(name)(**options), weights)


def keras_class(name):
    cls = getattr(keras.optimizers, name)
    if name != "ScheduleFreeAdamW" or BACKEND == "jax":
        return cls

    class Mended(cls):
        """Keras overwrites the old iterate, which it goes on to use."""

        def assign_sub(self, variable, value):
            self.__dict__["held"] = variable, variable._value
            variable.__dict__["_value"] = variable.value - value

        def update_step(self, *arguments):
            super().update_step(*arguments)
            variable, storage = self.held
            new, variable.__dict__["_value"] = variable._value, storage
            variable.assign(new)

    return Mended


@pytest.mark.parametrize("name", DROP_INS)
@pytest.mark.backend_neutral
def test_equals_keras_with_no_arguments(name):
    """This is about default values. `test_equals_keras` has the arithmetic."""
    shapes = SHAPES + [(2, 3, 4), (5,)] * (name != "Muon")
    weights, series = normal(shapes, 0, 0.1), gradient_series(shapes, 20)
    ours = Run(getattr(keras_optim, name)(**CASES[name].exact), weights)
    theirs = Run(keras_class(name)(), weights)
    assert_close(ours.steps(series).updates, theirs.steps(series).updates)


@pytest.mark.parametrize("name", DROP_INS)
def test_signature_starts_with_keras_s(name):
    def positional(module):
        parameters = inspect.signature(
            getattr(module, name)
        ).parameters.values()
        return [
            (p.name, p.default)
            for p in parameters
            if p.kind is p.POSITIONAL_OR_KEYWORD
        ]

    theirs = [
        (key, "auto" if key == "adam_weight_decay" else default)
        for key, default in positional(keras.optimizers)
    ]
    assert positional(keras_optim) == theirs


@pytest.mark.parametrize("name", DROP_INS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "learning_rate": keras.optimizers.schedules.ExponentialDecay(
                0.5, 2, 0.5
            ),
            "weight_decay": 0.2,
            "clipnorm": 1.0,
            "loss_scale_factor": 4.0,
            "gradient_accumulation_steps": 2,
        },
    ],
    ids=["defaults", "base_arguments"],
)
def test_equals_keras(name, options):
    if name == "ScheduleFreeAdamW":
        # Keras's ignores the rate in its average, and decays the model alone.
        options = {
            k: x
            for k, x in options.items()
            if k not in ("learning_rate", "weight_decay")
        }
    series = gradient_series(SHAPES, 20)
    (fast, theirs), (plain, _) = (
        pair(name, x, **options) for x in (True, False)
    )
    with python_branches():
        theirs.steps(series)
    for ours in (fast, plain):
        assert_close(ours.steps(series).updates, theirs.updates)


@pytest.mark.parametrize("name", [x for x in DROP_INS if x != "Muon"])
def test_resumes_from_the_state_of_keras_s_class(name):
    series = gradient_series(SHAPES, 6)
    ours, theirs = pair(name, False, use_ema=True, ema_momentum=0.5)
    theirs.steps(series[:3])
    for variable, value in zip(ours.variables, theirs.weights):
        variable.assign(value)
    with pytest.warns(UserWarning, match="does not name its optimizer"):
        ours.optimizer.load_own_variables(saved_state(theirs.optimizer))
    for run in (ours, theirs):
        run.steps(series[3:]).optimizer.finalize_variable_values(run.variables)
    assert_close(ours.updates, theirs.updates)


def test_foreign_state_that_does_not_fit_is_reported():
    (ours, _), (_, theirs) = pair("SGD"), pair("Adam")
    with pytest.warns(UserWarning, match="another optimizer"):
        ours.optimizer.load_own_variables(saved_state(theirs.optimizer))


def paper_adamw(weights, series, **options):
    optimizer = keras_optim.AdamW(
        0.05, 0.1, epsilon=1e-2, epsilon_mode="paper", **options
    )
    return Run(optimizer, weights).steps(series).updates


@pytest.mark.parametrize("amsgrad", [False, True])
def test_equals_torch_adamw(amsgrad, fast_path):
    import torch

    weights, series = normal(SHAPES, 0), gradient_series(SHAPES, 8, 0.05)
    parameters = [torch.tensor(w, requires_grad=True) for w in weights]
    peer = torch.optim.AdamW(parameters, 0.05, (0.9, 0.7), 1e-2, 0.1, amsgrad)
    for grads in series:
        for parameter, gradient in zip(parameters, grads):
            parameter.grad = torch.tensor(gradient)
        peer.step()
    truth = [p.detach().numpy() - w for p, w in zip(parameters, weights)]
    assert_close(
        paper_adamw(
            weights, series, beta_2=0.7, amsgrad=amsgrad, fast_path=fast_path
        ),
        truth,
    )


def test_equals_optax_adamw(fast_path):
    import optax

    weights, series = normal(SHAPES, 0), gradient_series(SHAPES, 8, 0.05)
    peer = optax.adamw(0.05, eps=1e-2, weight_decay=0.1)
    parameters, state = weights, peer.init(weights)
    for grads in series:
        updates, state = peer.update(grads, state, parameters)
        parameters = optax.apply_updates(parameters, updates)
    truth = [np.asarray(p) - w for p, w in zip(parameters, weights)]
    assert_close(paper_adamw(weights, series, fast_path=fast_path), truth)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        (
            {
                "beta_1": 0.7,
                "beta_2": 0.9,
                "weight_decay": 0.5,
                "warmup_steps": 6,
            },
            {"betas": (0.7, 0.9), "weight_decay": 0.5, "warmup_steps": 6},
        ),
    ],
)
def test_equals_the_schedulefree_package(ours, theirs, fast_path):
    import schedulefree
    import torch

    weights = normal(SHAPES, 0)
    run = Run(
        keras_optim.ScheduleFreeAdamW(fast_path=fast_path, **ours), weights
    )
    parameters = [torch.tensor(w, dtype=torch.float64) for w in weights]
    peer = schedulefree.AdamWScheduleFree(parameters, **theirs)
    peer.train()
    for t, grads in enumerate(gradient_series(SHAPES, 20)):
        rate = 0.05 if t < 10 else 0.1 if t < 15 else 0.02
        run.optimizer.learning_rate = peer.param_groups[0]["lr"] = rate
        for parameter, gradient in zip(parameters, grads):
            parameter.grad = torch.tensor(gradient, dtype=torch.float64)
        peer.step()
        run.step(grads)

    def moved():
        return [p.numpy() - w for p, w in zip(parameters, weights)]

    assert_close(run.updates, moved())
    peer.eval()
    with run.optimizer.averaged_weights():
        assert_close(run.updates, moved())
