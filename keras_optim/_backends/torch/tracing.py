"""Turns a pass into a graph of torch's own operations."""

import dataclasses
import threading
from collections.abc import Iterable
from typing import Any
from typing import NamedTuple

import torch

from keras_optim._backends.torch import on_device
from keras_optim._contracts.kernel import Gradient
from keras_optim._contracts.kernel import Scalars
from keras_optim._step import scalars as step_scalars
from keras_optim._step.decide import is_flag
from keras_optim._step.kernels import Function
from keras_optim._step.passes import Pass
from keras_optim._step.paths import Unsuited
from keras_optim._tensors import is_exactly
from keras_optim._types import Scalar
from keras_optim._types import Shape
from keras_optim._types import State
from keras_optim._types import Tensor

GRADIENT, CLIP_FACTOR = "gradient.values", "gradient.clip_factor"
LOCK = threading.RLock()
"""Held while tracing. FX patches torch, and two threads would not undo it."""

_HYPER, _SCALAR = "hyper.", "scalars."


class Spec(NamedTuple):
    shape: Shape
    dtype: torch.dtype


@dataclasses.dataclass(frozen=True)
class Traced:
    """A graph, with the names of its inputs and outputs in their order."""

    module: Any
    inputs: dict[str, Spec]
    outputs: list[str]

    def placeholders(self) -> dict[str, Any]:
        nodes = self.module.graph.find_nodes(op="placeholder")
        return dict(zip(self.inputs, nodes))

    def results(self) -> dict[str, Any]:
        (output,) = self.module.graph.find_nodes(op="output")
        return dict(zip(self.outputs, output.args[0]))

    def arguments(self, tensors: State, scalars: Scalars) -> list[Tensor]:
        """The graph's arguments, with Python numbers made into tensors."""
        values = tensors | named_scalars(scalars)
        device = scalars.step.device
        return [
            as_tensor(values[name], spec.dtype, device)
            for name, spec in self.inputs.items()
        ]


def specs_of(pass_: Pass) -> dict[str, Spec]:
    """The tensors of one weight that `pass_` is called with."""
    parameter, plan = pass_.parameter, pass_.plan
    variables = {key: parameter.variable(key) for key in pass_.keys}
    specs = {
        key: Spec(tuple(v.shape), _dtype(v.dtype))
        for key, v in variables.items()
    }
    if pass_.takes_gradient:
        specs[GRADIENT] = Spec(parameter.shape, _dtype(parameter.dtype))
        if plan.clip == "clipnorm" and pass_.clips:
            specs[CLIP_FACTOR] = Spec((), _dtype(parameter.compute_dtype))
    return specs


def trace(
    function: Function,
    pass_: Pass,
    specs: dict[str, Spec],
    device: torch.device,
) -> Traced:
    """Traces `function` on tensors of `specs`, and on the scalars of `pass_`.

    Scalars become inputs, so that no value of theirs is compiled in. Inputs
    that the function does not use are left out.
    """
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    example = step_scalars.example(pass_.parameter, pass_.plan)
    if not pass_.clips:
        example = example._replace(clip_factor=None)
    if any(map(is_flag, example.hyper.values())):
        raise Unsuited("The rule branches.")
    compute_dtype = _dtype(pass_.parameter.compute_dtype)
    inputs = specs | {
        name: Spec((), x.dtype if torch.is_tensor(x) else compute_dtype)
        for name, x in named_scalars(example).items()
        if torch.is_tensor(x) or (isinstance(x, float) and not is_exactly(x, 0))
    }
    outputs: list[str] = []

    def by_name(named: State) -> State:
        gradient = Gradient(
            named.get(GRADIENT), clip_factor=named.get(CLIP_FACTOR)
        )
        hyper = {k: named.get(_HYPER + k, x) for k, x in example.hyper.items()}
        others = {k: named.get(_SCALAR + k) for k in Scalars._fields[1:]}
        return function(named, gradient, Scalars(hyper, **others))

    def flat(*tensors: Tensor) -> list[Tensor]:
        with on_device.NumbersOnDevice():
            results = by_name(dict(zip(inputs, tensors)))
        outputs[:] = results
        return list(results.values())

    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = empty(inputs.values(), device)
    with LOCK:
        module = make_fx(flat, tracing_mode="fake")(*fakes)
    module.graph.eliminate_dead_code()
    for name, node in Traced(module, inputs, outputs).placeholders().items():
        if not node.users:
            module.graph.erase_node(node)
            del inputs[name]
    module.recompile()
    return Traced(module, inputs, outputs)


def empty(specs: Iterable[Spec], device: torch.device) -> list[Tensor]:
    return [torch.empty(s.shape, dtype=s.dtype, device=device) for s in specs]


def named_scalars(scalars: Scalars) -> dict[str, Scalar]:
    named = {_HYPER + name: x for name, x in scalars.hyper.items()}
    others = zip(Scalars._fields[1:], scalars[1:])
    return named | {_SCALAR + name: x for name, x in others}


def as_tensor(
    value: Scalar, dtype: torch.dtype, device: torch.device
) -> Tensor:
    if isinstance(value, torch.Tensor):
        return value if value.dtype is dtype else value.to(dtype)
    return torch.full((), value, dtype=dtype, device=device)


def _dtype(dtype: Any) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, dtype)
