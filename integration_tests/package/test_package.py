"""The built package, outside the checkout."""

import math
import re
import shutil
import sys
import zipfile

import pytest
from twine.commands.check import check

import keras_optim
from integration_tests.package.commands import run
from integration_tests.processes import ROOT
from keras_optim._migrations.version import FORMAT_VERSION

TRAIN = """
import importlib.util, keras, keras_optim, numpy as np
assert "site-packages" in keras_optim.__file__ and keras.__version__ == "3.12.0"
assert not any(map(importlib.util.find_spec, ["tensorflow", "torch"]))
model = keras.Sequential([keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
model.compile(keras_optim.Muon(0.02, fast_path=True), "mse")
x = np.random.default_rng(0).normal(size=(256, 4))
losses = model.fit(x, x[:, :1], epochs=10, verbose=0).history["loss"]
assert losses[-1] < losses[0] / 4, losses
"""


@pytest.fixture(scope="module")
def python(wheel, tmp_path_factory):
    """Runs a new environment's Python: the wheel, JAX and the oldest Keras."""
    home = tmp_path_factory.mktemp("home")
    run(sys.executable, "-m", "venv", "venv", cwd=home)
    shutil.copytree(ROOT / "examples", home / "examples")

    def python(*arguments):
        return run(home / "venv/bin/python", *arguments, cwd=home)

    python(
        "-m",
        "pip",
        "install",
        "--no-compile",
        f"{wheel}[jax]",
        "keras==3.12.0",
        "matplotlib",
    )
    return python


def test_the_wheel_and_the_sdist_pass_twine_check(wheel):
    (sdist,) = wheel.parent.glob("*.tar.gz")
    has_failed = check([str(wheel), str(sdist)], strict=True)
    assert not has_failed
    assert "keras_optim/py.typed" in zipfile.ZipFile(wheel).namelist()


def test_the_minor_version_is_the_saved_format_s(wheel):
    version = wheel.name.split("-")[1]
    assert version == keras_optim.__version__
    assert int(version.split(".")[1]) == FORMAT_VERSION
    changelog = (ROOT / "CHANGELOG.md").read_text()
    assert re.findall(r"^## (\S+)", changelog, re.M)[0] == version


def test_the_wheel_trains(python):
    python("-c", TRAIN)


def test_the_readme_s_code(python):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S
    )
    assert blocks
    python("-c", "\n".join(blocks))


def check_the_demo(python, path):
    """Each of the three runs must beat a uniform guess of the next byte."""
    output = python("-m", "examples.demo", "--steps", 16)
    assert f"Fast path: {path}" in output
    losses = re.findall(r": validation loss (\S+),", output)
    assert [float(x) < math.log(256) for x in losses] == [True] * 3


def test_the_demo(python):
    check_the_demo(python, "XLA")


@pytest.mark.parametrize(
    "backend, path", [("tensorflow", "XLA"), ("torch", "torch on cpu")]
)
def test_the_demo_on_the_other_backends(
    wheel, tmp_path, backend, path, monkeypatch
):
    """`make oldest` has TensorFlow under XLA's default flags."""
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")

    def python(*arguments):
        return run(sys.executable, *arguments, cwd=tmp_path, backend=backend)

    python("-m", "pip", "install", "--no-deps", "--target", ".", wheel)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    origin = python("-c", "import keras_optim; print(keras_optim.__file__)")
    assert origin.startswith(str(tmp_path))
    check_the_demo(python, path)
    assert (tmp_path / "output/demo.png").read_bytes().startswith(b"\x89PNG")


def test_the_two_tower_example(python):
    output = python("-m", "examples.two_tower", "--steps", 500)
    found = re.search(r"Error (\S+) \(variance (\S+)\)", output)
    assert float(found[1]) < 0.7 * float(found[2])


def test_an_install_from_git_trains(python, source):
    python(
        "-m",
        "pip",
        "install",
        "--force-reinstall",
        "--no-deps",
        f"git+{source.as_uri()}",
    )
    python("-c", TRAIN)
