"""These tests use a GPU if there is one. Otherwise a CPU plays its part."""

import pytest

from tests.gpu import simulation


@pytest.fixture
def gpu(monkeypatch):
    return simulation.start(monkeypatch)
