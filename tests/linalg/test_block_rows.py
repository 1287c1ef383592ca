"""One triangle of a symmetric product, by block rows."""

import numpy as np
import pytest
from keras import ops

from keras_optim import Muon
from keras_optim._linalg.newton_schulz import Products
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import normal
from tests.references import rules


@pytest.mark.parametrize("side", [64, 70, 9])
def test_block_rows_give_the_whole_product(side):
    (x,) = normal([(2, side, 80)], 0)
    gram = x.astype("float64") @ x.swapaxes(1, 2)
    product = Products().by_block_rows
    first = product(ops.convert_to_tensor(x), None, None, 1.0, 1.0)
    second = product(first, first, first, 0.5, -30.0)
    expected = [gram, 0.5 * gram @ gram - 30 * gram]
    assert_close([array(first), array(second)], expected, 1e-5)


@pytest.mark.cpu
@pytest.mark.backend("torch")
@pytest.mark.parametrize("shape", [(512, 520), (1040, 520)])
def test_torch_s_cpu_takes_them_in_float32(shape, monkeypatch):
    calls, original = [], Products.by_block_rows
    monkeypatch.setattr(
        Products, "by_block_rows", lambda *x: calls.append(1) or original(*x)
    )
    optimizer = Muon(1, weight_decay=0, rms_rate=None, ns_dtype="float32")
    (gradient,) = normal([shape], 0)
    run = Run(optimizer, [np.zeros(shape)]).step([gradient])
    assert_close(run.updates, [-rules.orthogonalize(gradient)])
    assert len(calls) >= 10
