"""The first lesson's notebook, run as a reader would run it."""

import os
import pathlib
import re
import shutil
import sysconfig

import nbformat
import pytest
from nbclient.exceptions import CellExecutionError
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell

from examples import lesson

# These save seconds of importing, and change no result.
SHORTCUTS = """
import gc, os, sys
gc.set_threshold(200_000)
if os.environ["KERAS_BACKEND"] != "tensorflow":
    sys.modules["tensorflow"] = None
"""

# What the lesson's text says, checked on the lesson's own variables.
CLAIMS = """
import pytest
assert keras.backend.backend() == os.environ["KERAS_BACKEND"]
assert Path(keras_optim.__file__).is_relative_to(os.environ["PIP_PREFIX"])
assert start["val_accuracy"][-1] > 0.8 and accuracy > 0.9
assert stop.best_epoch < stop.stopped_epoch
assert val_loss == pytest.approx(stop.best, rel=1e-4)
assert rest["loss"][-1] < rest["loss"][stop.best_epoch - 3]
assert gap == 0
assert parity_accuracy > 0.8
assert np.isfinite(broken.history.history["loss"]).all()
assert all(np.isfinite(w).all() for w in broken.get_weights())
faulty = {x.path for x in broken.optimizer.diagnose() if x.nonfinite_steps}
assert faulty == {w.path for w in broken.get_layer("before_root").weights}
"""

# This fast path's steps are a fifth too long. The weights would hardly show it.
WRONG_FAST_PATH = """
@keras_optim.register_fast_path("orthogonalize", backend="torch", device="cpu")
def orthogonalize(stack, coefficients, dtype):
    for a, b, c in coefficients:
        gram = stack @ stack.mT
        stack = a * stack + (b * gram + c * gram @ gram) @ stack
    return 1.2 * stack
"""

# This optimizer has the right updates, but never takes the fast path.
NO_FAST_PATH = """
keras_optim.AutoMuon = lambda fast_path, cls=keras_optim.AutoMuon: cls(
    fast_path=False
)
"""


def read() -> NotebookNode:
    return nbformat.read(lesson.NOTEBOOK, as_version=4)


def code_cells(notebook: NotebookNode) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def execute(
    cells: list[NotebookNode], folder: pathlib.Path, backend: str = "jax"
) -> None:
    """Runs cells in `folder`. Their pip installs only into that folder."""
    prefix = folder / "prefix"
    site = pathlib.Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    site.mkdir(parents=True)
    lesson.execute(
        nbformat.v4.new_notebook(cells=[new_code_cell(SHORTCUTS), *cells]),
        folder,
        site,
        KERAS_BACKEND=backend,
        PIP_PREFIX=str(prefix),
        PIP_NO_DEPS="1",
        # `make package` passes the flags that shorten XLA's compilation.
        XLA_FLAGS=os.environ.get(f"FLAGS_{backend}", ""),
        JAX_TRACEBACK_IN_LOCATIONS_LIMIT="0",
    )


def test_the_notebook_is_made_from_the_page():
    page = lesson.PAGE.read_text("utf-8")
    assert read() == lesson.to_notebook(page), "Run `make lesson`."


@pytest.mark.parametrize("backend", ["jax", "tensorflow", "torch"])
def test_the_notebook_runs_from_the_wheel(backend, wheel, tmp_path):
    shutil.copy(wheel, tmp_path)
    notebook = read()
    execute([*notebook.cells, new_code_cell(CLAIMS)], tmp_path, backend)

    assert len(lesson.plots(notebook)) == 1
    *_, tuning, diagnosis, report = map(lesson.printed, code_cells(notebook))
    assert re.findall(r"│ (yes|no) ", tuning) == ["yes"] * 4 + ["no"] * 2
    assert "UserWarning: AutoMuon skipped" in diagnosis
    engine = "torch" if backend == "torch" else "XLA"
    assert f"Fast path: {engine} on " in report
    assert report.endswith("agrees with the plain path.")


def test_the_last_cell_notices_a_wrong_or_absent_fast_path(wheel, tmp_path):
    shutil.copy(wheel, tmp_path)
    setup, *_, check = code_cells(read())
    wrong, absent = (
        new_code_cell(check.source, metadata={"tags": ["raises-exception"]})
        for _ in range(2)
    )
    first = new_code_cell("import keras_optim" + WRONG_FAST_PATH)
    cells = [setup, first, wrong, new_code_cell(NO_FAST_PATH), absent]
    execute(cells, tmp_path, "torch")

    for cell in (wrong, absent):
        assert cell.outputs.pop().evalue.startswith("The check failed.")
    assert "Fast path: torch" in lesson.printed(wrong)
    assert "Fast path: none" in lesson.printed(absent)


def test_the_first_cell_installs_a_clone(source, tmp_path):
    """Python mistakes a clone called `keras_optim` for an empty package."""
    shutil.copytree(source, tmp_path / "keras_optim")
    origin = new_code_cell("print(importlib.util.find_spec('keras_optim'))")
    execute([code_cells(read())[0], origin], tmp_path)
    assert f"origin='{tmp_path / 'prefix'}" in lesson.printed(origin)


def test_the_first_cell_asks_for_a_wheel_if_there_is_none(tmp_path):
    with pytest.raises(CellExecutionError) as raised:
        execute(code_cells(read())[:1], tmp_path)
    assert raised.value.evalue.startswith("Put one wheel or one clone")
