"""The counts and races that are reported for torch on a GPU."""

import keras
import pytest

from keras_optim import AdamW
from tests.helpers import array
from tests.helpers import assert_close

pytestmark = [pytest.mark.backend("torch"), pytest.mark.cpu]


@pytest.mark.parametrize(
    ("state_dtype", "expected"), [("float32", 32), ("sfp8", 20)]
)
def test_the_bytes_of_adamw_are_those_on_paper(state_dtype, expected):
    """It reads the gradient twice, and reads and writes all else once."""
    from benchmarks.compiled import stand_in

    weights = [keras.Variable("ones", (1024, 512)) for _ in range(4)]
    counter = stand_in.count(AdamW(state_dtype=state_dtype), weights)
    assert counter.bytes / 2**21 == pytest.approx(expected, abs=0.1)


@pytest.mark.slow
def test_the_generator_and_torch_compile_race_on_one_pass(monkeypatch):
    import torch

    from benchmarks.generator import Contender
    from tests.gpu import simulation

    def update(make):
        contender = Contender("small", "float32")
        before = list(map(array, contender.weights))
        with torch.no_grad():
            make(contender)()
        return [array(w) - x for w, x in zip(contender.weights, before)]

    compiled = update(Contender.compiled)
    with simulation.start(monkeypatch).cuda.device("cuda"):
        assert_close(update(Contender.generated), compiled)
    assert all(x.any() for x in compiled)
