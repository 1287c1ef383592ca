"""The device for which JAX's step is made."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax

_TARGET: contextvars.ContextVar[Any] = contextvars.ContextVar(
    "target", default=None
)


@contextlib.contextmanager
def compiling_for(device: Any) -> Iterator[None]:
    """Makes the optimizers that are built and traced inside suit `device`.

    This is for ahead-of-time compilation. The device may come from
    `jax.experimental.topologies`, and so be absent from the machine.
    """
    token = _TARGET.set(device)
    try:
        yield
    finally:
        _TARGET.reset(token)


def device_for(value: jax.Array | None = None) -> Any:
    """The device that is compiled for, or that of `value`, or the first."""
    if target := _TARGET.get():
        return target
    if value is None:
        return jax.local_devices()[0]
    return next(iter(value.devices()))


def compute_capability(device: Any) -> float:
    """That of an NVIDIA GPU, such as 9.0, and 0 for any other device."""
    capability = str(getattr(device, "compute_capability", ""))
    return float(capability) if capability.replace(".", "").isdigit() else 0.0
