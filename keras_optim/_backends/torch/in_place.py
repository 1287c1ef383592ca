"""Muon's two passes on small weights on a CPU, without copies.

Plain Muon is linear on both sides of the iteration. So the rule is asked for
its coefficients, and its arithmetic still stands once.
"""

import torch

from keras_optim._backends.torch.batches import Stacked
from keras_optim._backends.torch.store import TorchStore
from keras_optim._contracts.kernel import Gradients
from keras_optim._contracts.kernel import Scalars
from keras_optim._contracts.rule import RULES
from keras_optim._contracts.rule import Hypers
from keras_optim._contracts.rule import OrthogonalRule
from keras_optim._contracts.store import Store
from keras_optim._step.orthogonalize import After
from keras_optim._step.orthogonalize import Before
from keras_optim._step.orthogonalize import block_key
from keras_optim._step.passes import Pass
from keras_optim._types import State
from keras_optim._types import Tensor


def serves(pass_: Pass) -> bool:
    parameter, config = pass_.parameter, pass_.config
    view = parameter.view
    return (
        type(parameter.rule) is RULES.get("muon")
        and list(parameter.state) == ["momentum"]
        and parameter.dtype == parameter.working
        and not (parameter.is_encoded or view.splits)
        and view.order == tuple(range(len(view.shape)))
        and config.weight_decay_mode == "decoupled"
        and config.clip in (None, "global_clipnorm")
    )


class InPlace(Stacked):
    """`Before` or `After`. Tensors that it cannot reach get the pass itself."""

    label = "torch's foreach kernels"

    def __call__(
        self,
        store: Store,
        gradients: Gradients,
        scalars: Scalars,
        given: State | None = None,
    ) -> State:
        assert isinstance(store, TorchStore) and isinstance(
            self.pass_, Before | After
        )
        if not store.is_sharded and store.gate is None:
            (variables,) = self.variables.values()
            tensors = store.read_all(variables)
            hyper = Hypers({k: float(x) for k, x in scalars.hyper.items()})
            if given:
                return self._after(self.pass_.rule, tensors, given, hyper)
            values = [gradients[p.index].values for p in self.parameters]
            if hyper.momentum > 1e-3 and all(
                x.dtype is tensors[0].dtype for x in values
            ):
                clip = (
                    1.0 if scalars.clip_factor is None else scalars.clip_factor
                )
                return self._before(
                    self.pass_.rule,
                    tensors,
                    values,
                    scalars.scale * clip,
                    hyper,
                )
        return super().__call__(store, gradients, scalars, given)

    def _before(
        self,
        rule: OrthogonalRule,
        momenta: list[Tensor],
        gradients: list[Tensor],
        factor: float,
        hyper: Hypers,
    ) -> State:
        view = self.parameters[0].view
        of_gradient, new = rule.before(factor, {"momentum": 0.0}, hyper, view)
        of_momentum, kept = rule.before(0.0, {"momentum": 1.0}, hyper, view)
        # The direction is normalised next, so only the ratio counts.
        stack = momenta[0].new_empty((len(momenta), *view.shape))
        for m, g, out in zip(momenta, gradients, stack.unbind()):
            torch.add(m, g, alpha=of_gradient / of_momentum, out=out)
        torch._foreach_mul_(momenta, kept["momentum"])
        torch._foreach_add_(momenta, gradients, alpha=new["momentum"])
        return {block_key(0): stack.view(-1, *view.blocks[0][1:])}

    def _after(
        self,
        rule: OrthogonalRule,
        weights: list[Tensor],
        given: State,
        hyper: Hypers,
    ) -> State:
        view, blocks = self.parameters[0].view, given[block_key(0)]
        (gain,), _ = rule.after([blocks], {}, hyper, view)
        steps = blocks.to(weights[0].dtype).reshape(-1, *view.shape).unbind()
        if hyper.decay:
            torch._foreach_add_(weights, weights, alpha=-hyper.decay)
        torch._foreach_add_(weights, steps, alpha=-gain)
        return {}
