"""Imports point down, as `setup.cfg` lays out."""

import pathlib

from importlinter import cli


def test_imports_point_down():
    config = pathlib.Path(__file__).parents[2] / "setup.cfg"
    assert cli.lint_imports(config_filename=str(config), no_cache=True) == 0
