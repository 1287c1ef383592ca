"""Any pass of a large weight on a CPU, under Inductor."""

from collections.abc import Callable
from collections.abc import Sequence
from typing import Any

import torch

from keras_optim._backends.torch import tracing
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Scalars
from keras_optim._step.orthogonalize import After
from keras_optim._step.orthogonalize import block_key
from keras_optim._step.passes import Pass
from keras_optim._types import State
from keras_optim._types import Tensor

# Working a value out twice costs less than a temporary of the weight's size.
_OPTIONS = {
    "realize_reads_threshold": 99,
    "realize_acc_reads_threshold": 99,
    "realize_opcount_threshold": 999,
}


class Program:
    """A pass for one shape that writes in place, compiled when it is created.

    Args:
        pass_: The pass.
        block_dtype: The type of the blocks that an `After` is given.
    """

    label = "compiled by Inductor"

    def __init__(self, pass_: Pass, block_dtype: torch.dtype) -> None:
        specs = tracing.specs_of(pass_)
        if isinstance(pass_, After):
            for i, block in enumerate(pass_.parameter.view.blocks):
                specs[block_key(i)] = tracing.Spec(block, block_dtype)

        def in_place(stored: State, gradient: Gradient, s: Scalars) -> State:
            # A result may be one of the inputs. Inductor drops the copies.
            new = {k: x.clone() for k, x in pass_(stored, gradient, s).items()}
            for key in pass_.keys:
                if key in new:
                    stored[key].copy_(new.pop(key))
            return {key: x.contiguous() for key, x in new.items()}

        self.traced = tracing.trace(in_place, pass_, specs, torch.device("cpu"))
        self.function = compiled(self.traced)

    def run(self, inputs: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
        for own in zip(*inputs):
            outputs = self.function(*map(torch.Tensor.detach, own))
        return outputs


def compiled(traced: tracing.Traced) -> Callable[..., Any]:
    """Compiles for exactly the traced shapes, types and strides."""
    from torch import _inductor

    # Inductor tests for NaN entry by entry, and compares whole vectors.
    graph, aten = traced.module.graph, torch.ops.aten
    for node in graph.find_nodes(op="call_function", target=aten.isnan.default):
        node.target, node.args = aten.ne.Tensor, node.args * 2
    traced.module.recompile()
    examples = [node.meta["val"] for node in traced.placeholders().values()]
    return _inductor.compile(traced.module, examples, options=_OPTIONS)
