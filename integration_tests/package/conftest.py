"""The package's source, sdist and wheel, which are built once."""

import pathlib
import shutil
import sys

import pytest

from integration_tests.package.commands import run
from integration_tests.processes import ROOT


@pytest.fixture(scope="session")
def source(tmp_path_factory: pytest.TempPathFactory) -> pathlib.Path:
    """The working tree's package, as a git repository of its own."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(
        ROOT / "keras_optim",
        folder / "keras_optim",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    for name in ("pyproject.toml", "setup.cfg", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (
        ["init"],
        ["add", "."],
        [*identity, "commit", "-m", "Test"],
    ):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="session")
def wheel(
    source: pathlib.Path, tmp_path_factory: pytest.TempPathFactory
) -> pathlib.Path:
    """`build` makes it from the sdist, so a file that the sdist lacks shows."""
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", dist, cwd=source)
    (wheel,) = dist.glob("*.whl")
    return wheel
