"""Random shapes, types and combinations of options, against the reference."""

import numpy as np
from hypothesis import assume
from hypothesis import given
from hypothesis import seed
from hypothesis import settings
from hypothesis import strategies as st

from tests.cases import CASES
from tests.cases import EXPORTED
from tests.cases import OWN_THEIR_DECAY
from tests.cases import make
from tests.helpers import BACKEND
from tests.helpers import Run
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.references.step import train
from tests.sampling import TAKES_ALL

OPTIONS = st.fixed_dictionaries(
    {
        "weight_decay": st.sampled_from([0.25, 0]),
        "weight_decay_mode": st.sampled_from(
            ["decay_then_clip", "clip_then_decay", "decoupled", "cautious"]
        ),
        "gradient_scale": st.sampled_from([0.5, 1, -2]),
        "gradient_accumulation_steps": st.sampled_from([2, None]),
    }
)
CLIPS = st.sampled_from(
    [{"global_clipnorm": 1}, {"clipnorm": 0.5}, {"clipvalue": 0.75}, {}]
)
SHAPES = st.lists(
    st.lists(st.integers(1, 9), max_size=2).map(tuple), min_size=1, max_size=3
)


# Each backend draws other examples.
@seed(["torch", "jax", "tensorflow"].index(BACKEND))
@settings(max_examples=60 if TAKES_ALL else 20, deadline=None, database=None)
@given(
    # SOAP's reference is defined for only some shapes.
    name=st.sampled_from([name for name in EXPORTED if "SOAP" not in name]),
    shapes=SHAPES,
    options=OPTIONS,
    clip=CLIPS,
    fast_path=st.booleans(),
    dtype=st.sampled_from(["float32", "bfloat16", "float16"]),
)
def test_any_combination_equals_the_reference(
    name, shapes, options, clip, fast_path, dtype
):
    def on_grid(arrays):
        """Values that every type holds exactly, and none is zero."""
        return [(np.floor(x * 16) + 0.5) / 16 for x in arrays]

    assume(
        name not in OWN_THEIR_DECAY
        or options["weight_decay_mode"] != "cautious"
    )
    case, weights = CASES[name], on_grid(normal(shapes, 0))
    series = [on_grid(grads) for grads in gradient_series(shapes, 4)]
    run = Run(
        make(name, fast_path=fast_path, **options, **clip), weights, dtype
    )
    truth = train(
        case.reference,
        weights,
        series,
        case.rate,
        **case.variants[0],
        **options,
        **clip,
    )
    rounding = {"float32": 2**-21, "bfloat16": 2**-8, "float16": 2**-11}[dtype]
    for actual, expected, start in zip(
        run.steps(series).updates, truth, weights
    ):
        allowed = 1e-3 * np.abs(expected).max() + rounding * np.abs(
            start + expected
        )
        assert (np.abs(actual - expected) <= allowed).all()
