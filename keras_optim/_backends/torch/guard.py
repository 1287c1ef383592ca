"""Keeps statistics finite, in Keras's batch normalisation and in torch's."""

import math
from typing import Any

import torch

from keras_optim._backends.guard import Guard
from keras_optim._compat import internals
from keras_optim._types import Tensor
from keras_optim._types import Variable


class TorchGuard(Guard):
    def finite_or(self, new: Tensor, old: Tensor) -> Tensor:
        new = new.detach()  # `isfinite` would launch twice as many kernels.
        return torch.where(new.abs() < math.inf, new, old)

    def assign_finite(self, variable: Variable, value: Tensor) -> Tensor:
        is_plain = (
            type(value) is torch.Tensor and not torch.compiler.is_compiling()
        )
        if is_plain and not internals.in_stateless_scope():
            old = internals.storage_of(variable).detach()
            if type(old) is torch.Tensor and old.device == value.device:
                # Keras's `assign` takes as long as the guard, so write
                # directly.
                new = value.detach()
                is_finite = new.is_cpu and math.isfinite(new.sum())
                return old.copy_(new if is_finite else self.finite_or(new, old))
        return super().assign_finite(variable, value)

    def guard_buffers(self, module: Any) -> None:
        for inner in module.modules():
            is_tracking = getattr(inner, "track_running_stats", False)
            if is_tracking and _keep not in inner._forward_pre_hooks.values():
                inner.register_forward_pre_hook(_keep)
                inner.register_forward_hook(_restore)

    def unguard_buffers(self, module: Any) -> None:
        for inner in module.modules():
            for hooks in (inner._forward_pre_hooks, inner._forward_hooks):
                for key, hook in list(hooks.items()):
                    if hook in (_keep, _restore):
                        del hooks[key]


def _keep(norm: Any, inputs: Any) -> None:
    if norm.training:
        norm._kept = torch.stack([norm.running_mean, norm.running_var])


def _restore(norm: Any, inputs: Any, output: Any) -> None:
    if norm.training:
        kept = vars(norm).pop("_kept")
        # Autograd has saved the statistics, and does not see writes to `data`.
        for new, old in zip((norm.running_mean, norm.running_var), kept):
            new.data.copy_(TorchGuard().finite_or(new, old))
