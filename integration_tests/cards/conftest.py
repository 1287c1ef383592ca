import keras
import pytest


@pytest.fixture(autouse=True)
def default_policy_and_distribution():
    yield
    keras.config.set_dtype_policy("float32")
    keras.distribution.set_distribution(None)
