"""The formats of 16-bit weights, against NumPy's own rounding."""

import numpy as np
import pytest
from keras import ops

from keras_optim._compression import halves
from keras_optim._compression.dithering import Noise
from tests.helpers import array

pytestmark = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def values(dtype, count=2**14):
    """Of every size that the type has, float16's subnormals included."""
    random = np.random.default_rng(0)
    low, high = (-30, 15) if dtype == "float16" else (-100, 127)
    sizes = 2 ** random.uniform(low, high, count)
    return (sizes * random.choice([-1, 1], count)).astype("float32")


def wide(x):
    return array(ops.cast(x, "float32"))


def test_a_weight_and_its_remainder_are_the_float32_value(dtype):
    x = values(dtype)
    half, remainder = halves.split(ops.convert_to_tensor(x), dtype)
    nearest = x.astype(dtype).astype("float32")
    is_tie = array(remainder) == -(2**15)
    np.testing.assert_array_equal(wide(half)[~is_tie], nearest[~is_tie])
    error = np.abs(array(halves.joined(half, remainder)) - x)
    is_subnormal = (dtype == "float16") & (np.abs(x) < 2**-14)
    assert (error <= 2.0**-41 * is_subnormal).all() and is_tie.mean() < 1e-3


@pytest.mark.parametrize("remainder", [-(2**15), -1, 2**15 - 8])
def test_no_remainder_changes_a_weight(dtype, remainder):
    x = np.append(values(dtype), [0, -0.0, 1, -2, 2**-14, 65280])
    half = ops.cast(ops.convert_to_tensor(x, "float32"), dtype)
    stale = ops.convert_to_tensor(np.full(x.shape, remainder, "int16"))
    again = halves.split(halves.joined(half, stale), dtype)[0]
    np.testing.assert_array_equal(wide(again), wide(half))


def test_random_rounding_picks_a_neighbour_without_bias(dtype):
    x = np.repeat(values(dtype, 64)[:, None], 4096, axis=1)
    tensor = ops.convert_to_tensor(x)
    noise = Noise.like(tensor, ops.ones((), "int32"), 0)
    rounded = halves.rounded(tensor, dtype, noise)
    spacing = np.ptp(wide(rounded), axis=1)
    least = np.spacing(np.abs(x[:, 0])) * (
        2**16 if dtype == "bfloat16" else 2**13
    )
    least = np.maximum(least, 2.0**-24 * (dtype == "float16"))
    np.testing.assert_array_equal(spacing, least)
    bias = wide(rounded).mean(1, dtype="float64") - x[:, 0]
    assert np.abs(bias / spacing).max() < 2e-3
    again = halves.rounded(ops.cast(rounded, "float32"), dtype, noise)
    np.testing.assert_array_equal(wide(again), wide(rounded))


def test_nan_stays_and_infinity_saturates(dtype):
    # The second NaN is a GPU's, whose bits would overflow.
    bits = np.array([0x7FC00000, 0x7FFFFFFF, 0x7F800000], "int32")
    half, remainder = halves.split(
        ops.convert_to_tensor(bits.view("float32")), dtype
    )
    for x in (wide(half), array(halves.joined(half, remainder))):
        assert np.isnan(x[:2]).all() and 6e4 < x[2] < np.inf


def test_a_difference_becomes_a_remainder_if_it_is_one(dtype):
    x = values(dtype)
    half = ops.cast(ops.convert_to_tensor(x), dtype)
    difference = ops.convert_to_tensor(x - wide(half))
    exact = array(halves.joined(half, halves.remainder_for(half, difference)))
    np.testing.assert_allclose(exact, x, 2**-22, 2**-40 * (dtype == "float16"))
    too_large = ops.convert_to_tensor(-1.5 * wide(half))
    assert not array(halves.remainder_for(half, too_large)).any()
