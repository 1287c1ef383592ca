"""Adam on a CPU as torch's own fused kernel. Tests tie it to the rule."""

import itertools
import math
from collections.abc import Sequence

import torch

from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.rule import RULES
from keras_optim._contracts.rule import Hypers
from keras_optim._contracts.store import Store
from keras_optim._state.bucket import chunked
from keras_optim._state.keys import ACCUMULATOR
from keras_optim._state.keys import WEIGHT
from keras_optim._state.parameter import Parameter
from keras_optim._step.average import Average
from keras_optim._step.kernels import Kernel
from keras_optim._step.kernels import PassKernel
from keras_optim._step.passes import Pass
from keras_optim._step.paths import Bind
from keras_optim._step.paths import Path
from keras_optim._step.update import Update
from keras_optim._tensors import is_exactly
from keras_optim._types import State
from keras_optim._types import Tensor


class FusedAdam(Path):
    def bind(
        self, pass_: Pass, weights: Sequence[Parameter], fallback: Bind
    ) -> list[Kernel]:
        parameter, plan = pass_.parameter, pass_.plan
        if not (
            isinstance(pass_, Update)
            and type(parameter.rule) is RULES.get("adam")
            and pass_.scope == "entry"
            and parameter.dtype == parameter.compute_dtype
            and not (parameter.is_encoded or parameter.clock)
            and plan.weight_decay_mode == "decoupled"
            and plan.clip != "clipvalue"
        ):
            return []
        update = Update(parameter, plan)
        chunks = chunked(weights, self.kernels.chunk_size)
        eager = [PassKernel(update, [p]) for p in weights]
        adam = FusedAdamKernel(update, chunks, eager)
        return [
            adam,
            *fallback(
                Average(parameter, plan), weights if pass_.averages else []
            ),
        ]


class FusedAdamKernel(Kernel):
    """torch's fused AdamW, with our bias corrections folded into its inputs.

    Args:
        update: The pass that this kernel replaces.
        chunks: The weights. Gradients that have to be scaled are copied one
            chunk at a time.
        eager: The pass itself, for tensors that the kernel cannot read.
    """

    label = "torch's fused Adam"

    def __init__(
        self,
        update: Pass,
        chunks: Sequence[Sequence[Parameter]],
        eager: Sequence[Kernel],
    ) -> None:
        super().__init__(update, [p for chunk in chunks for p in chunk])
        self.variables = {
            key: [p.variable(key) for p in self.parameters]
            for key in update.keys
        }
        edges = itertools.accumulate(map(len, chunks), initial=0)
        self.chunks = [slice(*pair) for pair in itertools.pairwise(edges)]
        self.eager = eager
        # torch's kernel corrects the bias by beta ** step, which is 0 at an
        # infinite step. The rule's own correction is in the rate instead.
        self.step = torch.full((), math.inf, dtype=torch.float32, device="cpu")

    def __call__(
        self, store: Store, gradients: Gradients, scalars: Scalars
    ) -> State:
        stored = {k: store.read_all(v) for k, v in self.variables.items()}
        own = [gradients[p.index] for p in self.parameters]
        sums = stored.pop(ACCUMULATOR, None)
        values = sums or [gradient.values for gradient in own]
        # The kernel pairs entries by address, so all must be laid out alike.
        tensors = itertools.chain(values, *stored.values())
        if (
            store.is_sharded
            or not all(map(torch.Tensor.is_contiguous, tensors))
            or {x.dtype for x in values} != {stored[WEIGHT][0].dtype}
        ):
            for kernel in self.eager:
                kernel(store, gradients, scalars)
            return {}
        scale, clip = scalars.scale, scalars.clip_factor
        factors = [scale * (1.0 if clip is None else clip)] * len(own)
        if own[0].clip_factor is not None:
            factors = [scale * float(g.clip_factor) for g in own]
        hyper = Hypers({k: float(x) for k, x in scalars.hyper.items()})
        if all(is_exactly(factor, 1.0) for factor in set(factors)):
            self._update(stored, values, hyper)
        else:
            for chunk in self.chunks:
                scaled = torch._foreach_mul(values[chunk], factors[chunk])
                part = {key: x[chunk] for key, x in stored.items()}
                self._update(part, scaled, hyper)
        if sums:
            torch._foreach_zero_(sums)
        return {}

    def _update(
        self,
        stored: dict[str, list[Tensor]],
        gradients: Sequence[Tensor],
        hyper: Hypers,
    ) -> None:
        weights, rate = stored[WEIGHT], hyper.correction * hyper.learning_rate
        torch._fused_adamw_(
            weights,
            gradients,
            stored["momentum"],
            stored["velocity"],
            stored.get("max_velocity", []),
            [self.step] * len(weights),
            lr=rate,
            beta1=hyper.beta_1,
            beta2=hyper.beta_2,
            weight_decay=hyper.decay / rate if rate else 0.0,
            eps=hyper.epsilon_hat,
            amsgrad="max_velocity" in stored,
            maximize=False,
        )
