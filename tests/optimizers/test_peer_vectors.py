"""Replays outputs that were recorded from the real libraries."""

import numpy as np
import pytest
from keras import ops

import keras_optim
from keras_optim import AdamW
from keras_optim import Group
from keras_optim import Muon
from keras_optim import RowwiseAdagrad
from keras_optim import SparseRows
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import float64_enabled
from tests.helpers import relative_error
from tests.helpers import state_of
from tests.helpers import vectors

pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")
# A dense rule's conventions are written once, and the contract suite checks its
# arithmetic on each backend. Sparse rows go through each backend's own code.
convention = pytest.mark.backend_neutral


def cases(file, keep=lambda case: True, key="cases"):
    kept = [case for case in vectors(file)[key] if keep(case)]
    return pytest.mark.parametrize("case", kept, ids=lambda case: case["name"])


def replay(run, step, grads, expected, tolerance=1e-5, **kwargs):
    for name in ("learning_rate", "epsilon"):
        if name in step:
            setattr(run.optimizer, name, step[name])
    run.step(grads, **kwargs)
    for actual, truth in zip(run.weights, expected, strict=True):
        np.testing.assert_allclose(actual, truth, rtol=0, atol=tolerance)


def replay_sparse(run, case):
    for step in case["steps"]:
        gradient = SparseRows(step["indices"], step["values"])
        replay(run, step, [gradient], [step["weights"]])


def paddle_adamw(hyper, **options):
    return AdamW(
        hyper["learning_rate"],
        hyper["weight_decay"],
        hyper["beta1"],
        hyper["beta2"],
        hyper["epsilon"],
        hyper.get("amsgrad", False),
        global_clipnorm=hyper.get("global_clipnorm"),
        epsilon_mode="paper",
        use_global_beta_pow=hyper.get("use_global_beta_pow", False),
        **options,
    )


# With betas that change, Paddle's powers lag one update behind.
@cases("adamw_paddle", lambda case: not case["name"].startswith("tensor_betas"))
@convention
def test_paddle_adamw(case, fast_path):
    groups = [
        Group(
            f"w{i}",
            learning_rate_scale=p["lr_ratio"],
            weight_decay=None if p["decay"] else 0,
        )
        for i, p in enumerate(case["params"])
    ]
    optimizer = paddle_adamw(case["hyper"], groups=groups, fast_path=fast_path)
    is_wide = case["dtype"] == "float64"
    with float64_enabled() if is_wide else np.errstate():
        run = Run(optimizer, [p["init"] for p in case["params"]], case["dtype"])
        for step in case["steps"]:
            # Where Paddle's loss scaler raised the flag, our own check must.
            skip = step.get("skip", False) and case["name"] != "found_inf"
            replay(
                run,
                step,
                step["grads"],
                step["weights"],
                1e-12 if is_wide else 1e-5,
                skip=skip,
            )
    assert run.skipped == sum(step.get("skip", False) for step in case["steps"])


@cases("adamw_paddle", key="sparse_cases")
def test_paddle_sparse_adam(case, fast_path):
    lazy = case["hyper"]["lazy_mode"]
    run = Run(
        paddle_adamw(case["hyper"], lazy=lazy, fast_path=fast_path),
        [case["init"]],
    )
    replay_sparse(run, case)


@cases("order_mxnet")
@convention
def test_mxnet_order(case, fast_path):
    h = case["hyper"]
    name, options = {
        "SGD": lambda: ("SGD", {"momentum": h["momentum"]}),
        "Adam": lambda: (
            "Adam",
            {
                "beta_1": h["beta1"],
                "beta_2": h["beta2"],
                "epsilon": h["epsilon"],
            },
        ),
        "AdaGrad": lambda: (
            "Adagrad",
            {"epsilon": h["eps"], "initial_accumulator_value": 0},
        ),
        "AdaDelta": lambda: (
            "Adadelta",
            {"rho": h["rho"], "epsilon": h["epsilon"]},
        ),
        "RMSProp": lambda: (
            "RMSprop",
            {
                "rho": h["gamma1"],
                "epsilon": h["epsilon"],
                "centered": h["centered"],
                "momentum": h.get("gamma2", 0),
            },
        ),
    }[case["optimizer"]]()
    optimizer = getattr(keras_optim, name)(
        h.get("learning_rate", 1),
        weight_decay=h["wd"],
        weight_decay_mode=case["order"],
        gradient_scale=h["rescale_grad"],
        clipvalue=h["clip_gradient"],
        fast_path=fast_path,
        **options,
    )
    limit = h.get("clip_weights")
    constraint = limit and (lambda w: ops.clip(w, -limit, limit))
    run = Run(optimizer, [case["init"]], constraint=constraint)
    for step in case["steps"]:
        replay(run, step, [step["grad"]], [step["weights"]])


def fbgemm_run(case, **options):
    hyper = case["hyper"]
    mode = hyper["weight_decay_mode"]
    optimizer = RowwiseAdagrad(
        hyper["learning_rate"],
        hyper["eps"],
        weight_decay=None if mode == "NONE" else hyper["weight_decay"],
        weight_decay_mode="clip_then_decay" if mode == "L2" else "decoupled",
        **options,
    )
    return Run(optimizer, [case["init"]])


# FBGEMM's `max_gradient` clips before duplicates are added; we clip after.
@cases(
    "rowwise_fbgemm",
    lambda c: c["kind"] == "rowwise" and c["name"] != "max_gradient",
)
def test_fbgemm_rowwise(case, fast_path):
    run = fbgemm_run(case, fast_path=fast_path)
    replay_sparse(run, case)
    np.testing.assert_allclose(
        array(state_of(run.optimizer)[-1]),
        case["steps"][-1]["accumulator"],
        atol=1e-5,
    )


def never_averages_with_zeros(case):
    hyper = case["hyper"]
    return (
        case["kind"] == "ensemble"
        and hyper["step_mode"]
        and hyper["step_start"] >= hyper["step_ema"]
    )


@cases("rowwise_fbgemm", never_averages_with_zeros)
def test_fbgemm_ensemble(case, fast_path):
    hyper = case["hyper"]
    run = fbgemm_run(
        case,
        use_ema=True,
        ema_momentum=hyper["step_ema_coef"],
        ema_update_frequency=hyper["step_ema"],
        ema_start_step=hyper["step_start"],
        ema_overwrite_frequency=hyper["step_swap"],
        fast_path=fast_path,
    )
    # FBGEMM averages before the lookup, so it counts one update ahead.
    gradient = np.zeros_like(case["init"])
    for step in case["steps"]:
        replay(run, {}, [gradient], [step["weights_at_lookup"]])
        gradient = SparseRows(step["indices"], step["values"])


def has_our_form(case):
    hyper = case["hyper"]
    is_plain = not hyper["nesterov"] or hyper["nesterov_form"] == "plain"
    return is_plain and hyper["normalization"].startswith("frobenius")


@cases("muon_peers", has_our_form)
@convention
def test_torch_and_optax_muon(case, fast_path):
    hyper, shape = case["hyper"], case["shape"]
    batch = set(range(len(shape))) - {*hyper["in_axes"], *hyper["out_axes"]}
    optimizer = Muon(
        **{
            k: hyper[k]
            for k in (
                "learning_rate",
                "momentum",
                "weight_decay",
                "nesterov",
                "ns_coefficients",
            )
        },
        scale=hyper["scale"].removesuffix("_adamw"),
        ns_dtype="float32",
        fast_path=fast_path,
        groups=[
            Group("w0", input_axes=hyper["in_axes"], batch_axes=list(batch))
        ],
    )
    run = Run(optimizer, [np.reshape(case["w0"], shape)])
    for gradient, weights in zip(case["grads"], case["expected"]):
        (update,) = run.step([np.reshape(gradient, shape)]).updates
        error = relative_error(update.ravel(), np.subtract(weights, case["w0"]))
        assert error <= case["tolerance"]
