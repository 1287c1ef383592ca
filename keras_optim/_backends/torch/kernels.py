"""torch's fast paths: fused and foreach kernels, in place.

Eager torch fuses nothing by itself, and pays for every call and every pass
over memory. Parity tests tie each function here to the one it replaces.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

import torch

from keras_optim._backends.registry import register_fast_path
from keras_optim._backends.torch.products import SymmetricProducts
from keras_optim._linalg import newton_schulz
from keras_optim._tensors import is_exactly
from keras_optim._types import Coefficients
from keras_optim._types import Columns
from keras_optim._types import Scalar
from keras_optim._types import Tensor

Result = tuple[list[Tensor], Columns]

_SMALL = 2**16


def product(
    x: Tensor,
    y: Tensor | None = None,
    z: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    symmetric: bool = True,
) -> Tensor:
    if y is None:
        return torch.bmm(x, x.mT)
    # Stay in the memory order of a tall stack, so that nothing is copied.
    is_tall = not symmetric and y.mT.is_contiguous() and not y.is_contiguous()
    if is_tall:
        x, y, z = y.mT, x.mT, None if z is None else z.mT
    if z is None:
        result = torch.bmm(x, y)
    else:
        result = torch.baddbmm(z, x, y, alpha=alpha, beta=beta)
    return result.mT if is_tall else result


@register_fast_path("orthogonalize", backend="torch")
def orthogonalize(
    stack: Tensor, coefficients: Coefficients, dtype: str
) -> Tensor:
    return newton_schulz.fast(stack, coefficients, dtype, product)


_GPU_PRODUCT = SymmetricProducts(product)


@register_fast_path("orthogonalize", backend="torch", device="gpu")
def orthogonalize_on_gpu(
    stack: Tensor, coefficients: Coefficients, dtype: str
) -> Tensor:
    return newton_schulz.fast(stack, coefficients, dtype, _GPU_PRODUCT)


@register_fast_path("_norms", backend="torch", device="gpu")
def norms_in_float64(
    tensors: Sequence[Tensor], dtype: str, cond: Callable[..., Any]
) -> Tensor:
    """No square overflows in float64, and the pass is bound by memory."""
    norms = torch._foreach_norm(tensors, 2, dtype=torch.float64)
    return torch.stack(norms).to(getattr(torch, dtype))


@register_fast_path("_norms", backend="torch", device="cpu")
def norms_on_cpu(
    tensors: Sequence[Tensor], dtype: str, cond: Callable[..., Any]
) -> Tensor:
    """torch's own norm loses digits on a large tensor. BLAS's dot does not."""
    kind = getattr(torch, dtype)
    if any(x.dtype is not kind for x in tensors):
        each = [norms_on_cpu([x.to(kind)], dtype, cond) for x in tensors]
        return torch.cat(each)
    small = [x for x in tensors if x.numel() <= _SMALL]
    done = iter(torch._foreach_norm(small) if small else ())
    norms = torch.stack(
        [
            next(done)
            if x.numel() <= _SMALL
            else x.ravel().dot(x.ravel()).sqrt_()
            for x in tensors
        ]
    )
    if math.isinf(norms.sum().item()):
        return norms_in_float64(tensors, dtype, cond)
    return norms


@register_fast_path("_elementwise", backend="torch")
def elementwise(job: Any) -> Result:
    """Runs the rule once, on the chunk's tensors laid end to end."""
    sizes = [weight.numel() for weight in job.weights]

    def flat(tensors: list[Tensor]) -> Tensor:
        vectors = [x.reshape(-1) for x in tensors]
        return torch.cat(vectors) if len(vectors) > 1 else vectors[0]

    def parts(vector: Tensor) -> list[Tensor]:
        return [
            x.view(w.shape) for x, w in zip(vector.split(sizes), job.weights)
        ]

    state = {key: flat(tensors) for key, tensors in job.state.items()}
    step, state = job.rule.update(flat(job.gradients), state, job.hyper, None)
    weights = flat(job.weights)
    if not is_exactly(job.hyper.decay, 0.0):
        step = step + job.hyper.decay * weights
    return parts(weights - step), {key: parts(x) for key, x in state.items()}


@register_fast_path("_adam", backend="torch")
def adam(job: Any) -> Result:
    """`adam_in_place`, on contiguous copies where it needs them."""
    job = dataclasses.replace(
        job,
        weights=_contiguous(job.weights),
        gradients=_contiguous(job.gradients),
        state={key: _contiguous(x) for key, x in job.state.items()},
    )
    return (job.weights, job.state) if adam_in_place(job) else elementwise(job)


@register_fast_path("_adam_in_place", backend="torch")
def adam_in_place(job: Any) -> bool:
    """torch's fused AdamW, with our bias corrections folded into its inputs."""
    hyper, weights, state = job.hyper, job.weights, job.state
    device = weights[0].device
    numbers = (hyper.beta_1, hyper.beta_2, hyper.epsilon)
    # The kernel pairs entries by address, so all must be laid out alike.
    tensors = itertools.chain(weights, job.gradients, *state.values())
    if not (
        device.type in ("cpu", "cuda")
        and all(isinstance(x, float) and x > 0 for x in numbers)
        and all(map(torch.Tensor.is_contiguous, tensors))
        and {g.dtype for g in job.gradients} == {weights[0].dtype}
    ):
        return False
    # The kernel corrects by beta ** step. Choose the step that makes this our
    # running product, or that turns the correction off, and mend the rate.
    rate = hyper.correction * hyper.learning_rate
    if job.rule.corrects_epsilon:
        step = (
            hyper.beta_2_power.double().log() / math.log(hyper.beta_2)
        ).float()
        first, second = (1 - beta ** step.double() for beta in numbers[:2])
        rate = rate * first / second.sqrt()
    else:
        step = torch.full((), math.inf, device=device)

    if weights[0].is_cpu and job.gate is None and (rate := float(rate)):
        decay = float(hyper.decay) / rate
    else:
        decay, rate = 0.0, torch.as_tensor(rate, dtype=torch.float32)
        _decay(weights, hyper.decay, job.gate)
    torch._fused_adamw_(
        weights,
        job.gradients,
        state["momentum"],
        state["velocity"],
        state.get("max_velocity", []),
        [step] * len(weights),
        lr=rate,
        beta1=hyper.beta_1,
        beta2=hyper.beta_2,
        weight_decay=decay,
        eps=hyper.epsilon,
        amsgrad="max_velocity" in state,
        maximize=False,
        grad_scale=None,
        found_inf=None if job.gate is None else (~job.gate).float(),
    )
    return True


@register_fast_path("_muon", backend="torch")
def muon(job: Any) -> Result | None:
    """Muon on one stack. Layouts that need more than a view use the rule."""
    rule, hyper, layout, gate = job.rule, job.hyper, job.layouts[0], job.gate
    if rule.normuon or not layout.in_order or layout.splits:
        return None
    _, fan_in, fan_out = layout.blocks[0]
    momenta, gradients = job.state["momentum"], job.gradients
    beta, rate = (
        hyper.momentum,
        hyper.learning_rate * rule.scale(fan_in, fan_out),
    )
    if gate is not None:
        one = gradients[0].new_ones(())
        gradients = torch.stack(gradients).masked_fill_(~gate, 0).unbind()
        beta, rate = (
            torch.where(gate, one * beta, 1),
            torch.where(gate, one * rate, 0),
        )

    # The direction is a mix of the gradient and the old momentum, and its
    # size does not matter. So nothing is written before the foreign call.
    share = beta / (1 + beta)
    if rule.nesterov:
        share = beta * beta / (1 + beta + beta * beta)
    stack = gradients[0].new_empty((len(gradients), *layout.shape))
    directions = stack.unbind()
    for g, m, direction in zip(gradients, momenta, directions):
        torch.lerp(g, m, share, out=direction)
    matrices = stack.view(-1, fan_in, fan_out)
    _normalize(matrices)
    wide = matrices.mT if fan_in > fan_out else matrices
    wide.copy_(
        job.orthogonalize(wide, rule.coefficients, rule.dtype_for(stack))
    )

    for g, m in zip(gradients, momenta):
        if isinstance(beta, float):
            torch.add(g, m, alpha=beta, out=m)
        else:
            torch.addcmul(g, m, beta, out=m)
    _decay(job.weights, hyper.decay, gate)
    if isinstance(rate, float):
        torch._foreach_add_(job.weights, directions, alpha=-rate)
    else:
        stack.mul_(rate)
        torch._foreach_sub_(job.weights, directions)
    return job.weights, job.state


def _normalize(stack: Tensor) -> None:
    """`newton_schulz.normalize`, in place."""
    flat, floor = stack.flatten(1), newton_schulz.NEGLIGIBLE
    if stack.is_cpu:
        norms = torch.linalg.vector_norm(flat, dim=1, keepdim=True)
        low, high = torch.aminmax(norms)
        if 1e-12 < low and high < 1e18:  # No square that matters was lost.
            flat.mul_(norms.reciprocal_())
            return
    peak = torch.linalg.vector_norm(flat, math.inf, dim=1, keepdim=True)
    flat.div_(peak.clamp_(floor, 1 / floor))
    flat.div_(torch.linalg.vector_norm(flat, dim=1, keepdim=True).clamp_(min=1))


def _decay(weights: list[Tensor], decay: Scalar, gate: Tensor | None) -> None:
    if is_exactly(decay, 0.0):
        return
    factor = 1 - decay
    if gate is not None:
        factor = torch.where(gate, weights[0].new_ones(()) * factor, 1)
    torch._foreach_mul_(weights, factor)


def _contiguous(tensors: list[Tensor]) -> list[Tensor]:
    return [x.contiguous() for x in tensors]
