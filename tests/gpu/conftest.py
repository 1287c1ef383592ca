"""These tests use a GPU if there is one. Otherwise a CPU plays its part."""

import pytest

from keras_optim._backends.torch import sizes
from keras_optim._linalg import newton_schulz
from tests.gpu import simulation


@pytest.fixture
def gpu(monkeypatch):
    """The GPU's kernels for weights of any size. On torch, also their cost."""
    monkeypatch.setattr(sizes, "LARGE_MODEL", 0)
    monkeypatch.setattr(sizes, "SMALLEST_TABLE", 16)
    monkeypatch.setattr(newton_schulz, "MIN_SYMMETRIC_SIDE", 128)
    return simulation.start(monkeypatch)
