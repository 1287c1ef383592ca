"""Matrices that are orthogonalised in strips."""

import numpy as np
import pytest

from keras_optim import Group
from keras_optim import Muon
from keras_optim import SOAPMuon
from tests.gpu import simulation
from tests.helpers import Run
from tests.helpers import assert_close
from tests.helpers import normal
from tests.helpers import path_of
from tests.leading import Leading
from tests.leading import LeadingRule
from tests.references.strips import in_strips

# Square, wide and tall; cut evenly, with padding and not at all; alone in a
# stack, with their like, and padded among other shapes.
SHAPES = [(16, 16), (17, 40), (30, 19), (8, 30), *[(16, 150)] * 3, (140, 23)]


def bare(cls=Muon, **options):
    """Its step is the orthogonalised gradient."""
    options = {"strip_width": 8, "ns_dtype": "float32"} | options
    return cls(1.0, weight_decay=0, momentum=0, rms_rate=None, **options)


def directions(optimizer, grads):
    run = Run(optimizer, [np.zeros_like(g) for g in grads]).step(grads)
    return [-x for x in run.updates]


def uneven(shapes):
    """Strips differ so in size that each has to be normalised by itself."""
    grads = normal(shapes, 0)
    grads[0][8:] *= 1e-12
    grads[2][:, :7] *= 1e-12
    grads[1][:6] *= 1e10
    return grads


def assert_in_strips(optimizer, tolerance=1e-4):
    grads = uneven(SHAPES)
    truth = [in_strips(g, 8) for g in grads]
    assert_close(directions(optimizer, grads), truth, tolerance)


def test_equals_the_reference(fast_path):
    assert_in_strips(bare(fast_path=fast_path))


@pytest.mark.backend("torch")
@pytest.mark.parametrize(
    ("ns_dtype", "tolerance"), [("float32", 1e-4), ("float16", 0.01)]
)
def test_between_triton_s_kernels(ns_dtype, tolerance, monkeypatch):
    simulation.start(monkeypatch)
    optimizer = bare(ns_dtype=ns_dtype, fast_path=True)
    assert_in_strips(optimizer, tolerance)
    assert "compiled by Triton" in path_of(optimizer)


@pytest.mark.parametrize(
    "on_gpu", [False, pytest.param(True, marks=pytest.mark.backend("torch"))]
)
def test_with_splits_and_batch_axes(on_gpu, monkeypatch):
    if on_gpu:
        simulation.start(monkeypatch)
    group = Group("w*", input_axes=0, batch_axes=1, splits=[24, 11, 4])
    optimizer = bare(groups=[group], fast_path=True)
    grads = normal([(20, 2, 39)] * 3, 0)
    pieces = [
        np.s_[:, head, start:end]
        for head in (0, 1)
        for start, end in ((0, 24), (24, 35), (35, 39))
    ]
    assert_close(
        [x[piece] for x in directions(optimizer, grads) for piece in pieces],
        [in_strips(g[piece], 8) for g in grads for piece in pieces],
    )
    assert ("compiled by Triton" in path_of(optimizer)) == on_gpu


@pytest.mark.parametrize(
    "on_gpu", [False, pytest.param(True, marks=pytest.mark.backend("torch"))]
)
def test_a_strip_without_a_gradient_comes_to_rest(on_gpu, monkeypatch):
    if on_gpu:
        simulation.start(monkeypatch)
    grads = normal([(16, 16)] * 2, 0)
    grads[0][8:] = 0
    grads[1] *= 1e-30
    half, faded = directions(bare(fast_path=True), grads)
    assert_close([half], [in_strips(grads[0], 8)])
    assert abs(faded).max() < 1e-6


def test_the_update_keeps_its_size_in_the_default_type():
    grads = normal([(128, 256)], 0)
    optimizer = Muon(1.0, weight_decay=0, strip_width=16)
    (x,) = directions(optimizer, grads)
    assert_close([x], [0.2 * 16 * in_strips(grads[0], 16)], 0.05)
    # The classic table leaves singular values between these two.
    assert 0.68 < np.sqrt(np.mean(x**2)) / 0.2 < 1.21


def test_groups_and_relatives_take_a_width():
    grads = normal([(12, 20)] * 2, 0)
    groups = [Group("w1", options={"strip_width": None})]
    config = bare(SOAPMuon, groups=groups, strip_width=4).get_config()
    assert config["strip_width"] == 4
    assert_close(
        directions(SOAPMuon.from_config(config), grads),
        [in_strips(grads[0], 4), in_strips(grads[1], None)],
    )


@pytest.mark.parametrize("width", [0, -1, 8.5, True, "auto"])
def test_a_bad_width_is_refused(width, monkeypatch):
    with pytest.raises(ValueError, match="`strip_width` must be"):
        Muon(strip_width=width)
    monkeypatch.setattr(LeadingRule, "strip_width", lambda *_: width)
    with pytest.raises(ValueError, match="positive `int` from `strip_width`"):
        Run(Leading(), normal([(4, 9)], 0))
