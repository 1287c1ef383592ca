"""These tests use a GPU if there is one. Otherwise a CPU plays its part."""

import pytest

from keras_optim._linalg import newton_schulz
from tests.gpu import simulation


@pytest.fixture
def gpu(monkeypatch):
    """On torch: the GPU's kernels for weights of any size, and their cost."""
    from keras_optim._backends.loops import sizes
    from keras_optim._backends.torch.gpu import kernels as gpu_kernels

    monkeypatch.setattr(sizes, "LARGE_MODEL", 0)
    monkeypatch.setattr(gpu_kernels, "SMALLEST_TABLE", 16)
    monkeypatch.setattr(newton_schulz, "MIN_SYMMETRIC_SIDE", 128)
    return simulation.Device(monkeypatch)
