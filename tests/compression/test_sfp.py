import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from keras import ops

from benchmarks.steppers import compiled
from keras_optim import SGD
from keras_optim import Adagrad
from keras_optim import AdamW
from keras_optim import Muon
from keras_optim import sfp
from tests.cases import CASES
from tests.cases import make
from tests.cases import swept
from tests.helpers import Run
from tests.helpers import array
from tests.helpers import assert_close
from tests.helpers import assert_same
from tests.helpers import gradient_series
from tests.helpers import normal
from tests.helpers import saved_state
from tests.helpers import vectors
from tests.references.step import train

GEMMA = vectors("sfp_gemma")
CODES = np.array([c for c in range(256) if c != 0x80], "uint8")
quick = settings(
    max_examples=50, deadline=None, derandomize=True, database=None
)


@pytest.fixture(params=[lambda f: f, compiled], ids=["eager", "compiled"])
def wrap(request):
    return request.param


def floats(values):
    return ops.convert_to_tensor(np.array(values, "float32"))


def test_decode_matches_gemma(wrap):
    truth = np.array([x for x in GEMMA["decode"] if x is not None], "float32")
    assert (
        array(wrap(sfp.decode)(ops.convert_to_tensor(CODES))).tobytes()
        == truth.tobytes()
    )


def test_encode_matches_gemma(wrap):
    encode = wrap(lambda x: sfp.encode(x, 1.0)[0])
    for case in GEMMA["encode"]:
        assert array(encode(floats(case["inputs"]))).tolist() == case["codes"]
    patterns = np.arange(0x3FF8, dtype="int32")
    truth = np.searchsorted(GEMMA["first_bf16"], patterns, "right") - 1
    assert_same([encode(floats((patterns << 16).view("float32")))], [truth])


def test_scaling_matches_gemma(wrap):
    encode, decode = wrap(sfp.encode), wrap(sfp.decode)
    for case in GEMMA["scaled"]:
        codes, scale = encode(floats(case["inputs"]))
        truth = [
            case["codes"],
            np.float32(case["scale"]),
            np.float32(case["decoded"]),
        ]
        assert_same([codes, scale, decode(codes, scale)], truth)
    for peak in np.geomspace(2, 1e6, 50, dtype="float32"):
        assert array(encode(floats([peak]))[1]) == peak / np.float32(1.875)


@quick
@given(
    arrays(
        "float32",
        64,
        elements=st.floats(-4, 4, width=32, allow_subnormal=False),
    )
)
def test_encoding_is_monotonic(x):
    decoded = array(sfp.decode(*sfp.encode(np.sort(x), 1.0)))
    assert (np.diff(decoded) >= 0).all()


@quick
@given(st.floats(2**-60, 2**60, width=32, allow_subnormal=False))
def test_every_code_survives_decode_and_encode(scale):
    assert_same([sfp.encode(sfp.decode(CODES, scale), scale)[0]], [CODES])


def test_values_past_the_range_saturate_and_nan_shows():
    codes, _ = sfp.encode([1.95, 2, -1e30, np.inf], 1.0)
    assert array(codes).tolist() == [127, 127, 255, 127]
    assert array(sfp.decode(*sfp.encode([-np.inf, 1]))).tolist() == [-1.875, 1]
    assert np.isnan(array(sfp.encode([np.nan, 1])[1]))
    assert array(sfp.encode(np.zeros((0, 2)))[0]).shape == (0, 2)


def test_bad_codec_arguments():
    with pytest.raises(ValueError, match="`scale` must be"):
        sfp.encode([1.0], 0)
    with pytest.raises(ValueError, match="`codes` must be"):
        sfp.decode([0.5])


@pytest.mark.parametrize(("cls", "limit"), [(Muon, 1.15), (AdamW, 2.3)])
def test_bytes_of_state_per_weight(cls, limit):
    weights = normal([(128, 32), (64, 256), (4096, 4)], 0)
    optimizer = Run(cls(state_dtype="sfp8"), weights).optimizer
    size = sum(array(v).nbytes for v in optimizer.variables)
    assert size / sum(w.size for w in weights) <= limit


@pytest.mark.parametrize("name", swept())
@pytest.mark.parametrize(
    ("state_dtype", "tolerance"), [("bfloat16", 0.02), ("sfp8", 0.15)]
)
def test_low_bit_state_follows_float32(name, state_dtype, tolerance):
    shapes = [(32, 32), (1024,)]
    weights, series = normal(shapes, 0), gradient_series(shapes, 5)
    low = (
        Run(make(name, state_dtype=state_dtype), weights).steps(series).updates
    )
    case = CASES[name]
    truth = train(
        case.reference, weights, series, case.rate, 0.1, **case.variants[0]
    )
    if name == "Lion":  # A sign near 0 may tip over, which is a whole step.
        assert np.mean(np.abs(low[0] - truth[0]) > 1e-5) < tolerance / 3
    else:
        assert_close(low, truth, tolerance)


@pytest.mark.parametrize("scale", [1e-9, 1e6])
def test_state_scales_up_as_well_as_down(scale):
    series = gradient_series([(32, 32)], 5, scale)
    low, full = (
        Run(AdamW(epsilon=0, state_dtype=x), [np.zeros((32, 32))])
        .steps(series)
        .updates
        for x in ("sfp8", None)
    )
    assert_close(low, full, 0.1)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "sfp8"])
def test_a_slow_sum_still_grows(state_dtype):
    """Each step adds a thousandth, far less than the gap between codes."""
    optimizer = Adagrad(
        1, initial_accumulator_value=1000, state_dtype=state_dtype
    )
    run = Run(optimizer, [np.zeros((32, 32))]).steps(
        [[np.ones((32, 32))]] * 300
    )
    before = run.weights[0]
    last_step = before - run.step([np.ones((32, 32))]).weights[0]
    assert np.mean(last_step**-2) == pytest.approx(1301, rel=0.02)


@pytest.mark.parametrize(
    ("state_dtype", "shape"),
    [("sfp8", (32, 40)), ("sfp8", (300, 2, 2)), ("bfloat16", (1100,))],
)
def test_the_fast_codec_stores_the_bits_of_the_plain_one(state_dtype, shape):
    """Powers of two leave the rule no rounding to differ in."""
    gradient = normal([shape], 0)[0] * np.logspace(
        -12, 0, np.prod(shape)
    ).reshape(shape)
    states = [
        saved_state(
            Run(
                cls(1, state_dtype=state_dtype, fast_path=x, **options),
                [gradient],
            )
            .steps([[gradient]] * 2)
            .optimizer
        )
        for cls, options in [
            (SGD, {"momentum": 0.5}),
            (Adagrad, {"initial_accumulator_value": 0}),
        ]
        for x in (True, False)
    ]
    for fast, plain in (states[:2], states[2:]):
        keys = [key for key in plain if key.startswith("0.")]
        assert len(keys) == 1 + (state_dtype == "sfp8")
        assert_same([fast[k] for k in keys], [plain[k] for k in keys])
