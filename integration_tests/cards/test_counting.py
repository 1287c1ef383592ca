"""The launches and bytes of programs whose cost can be worked out by hand."""

import jax
import numpy as np
import pytest
from jax import lax

from benchmarks.compiled import hlo
from benchmarks.compiled import xla

pytestmark = pytest.mark.all_cases
ROWS, ROW = 4096, 4 * 256  # The table has this many rows, of this many bytes.


@pytest.mark.parametrize(
    ("function", "rows_moved"),
    [
        (lambda x, ids: (None, 2 * x + 1), 2 * ROWS),
        (lambda x, ids: (x[:64] + 1, x), 2 * 64),
        (lambda x, ids: (x[:64] + x[-64:], x), 3 * 64),
        (lambda x, ids: (x.astype("float16")[:64] + 1, x), 1.5 * 64),
        (lambda x, ids: (x[ids] + 1, x), 2 * 64),
        (
            lambda x, ids: (
                None,
                lax.dynamic_update_slice(x, np.ones((64, 256), "f"), ids[:2]),
            ),
            64,
        ),
        (lambda x, ids: (None, x.at[ids].add(1.0)), 2 * 64),
    ],
    ids=["all", "slice", "slices", "cast", "gather", "update", "scatter"],
)
def test_a_kernel_moves_only_what_it_touches(function, rows_moved):
    table = jax.ShapeDtypeStruct((ROWS, 256), "float32")
    ids = jax.ShapeDtypeStruct((64,), "int32")
    step = xla.compile_step(lambda: xla.TrainStep(function, table, ids), "T4")
    launches = hlo.launches(step.as_text())
    moved = sum(x.bytes for x in launches) / ROW
    assert moved == pytest.approx(rows_moved, abs=1)


def test_a_conditional_counts_as_its_costlier_branch():
    def function(x, flag):
        return None, lax.cond(flag, lambda: 2 * x + 1, lambda: x)

    table = jax.ShapeDtypeStruct((ROWS, 256), "float32")
    flag = jax.ShapeDtypeStruct((), "bool")
    step = xla.compile_step(lambda: xla.TrainStep(function, table, flag), "T4")
    launches = hlo.launches(step.as_text())
    assert "conditional" in [x.opcode for x in launches]
    assert max(x.bytes for x in launches) == 2 * ROWS * ROW
