"""A save removes the drafts of killed processes, and no others."""

import subprocess
import sys

import keras
import pytest

from keras_optim import save_checkpoint
from keras_optim import save_weights
from keras_optim._addons.weight_files import atomic

# It loads the one module by its path, as importing Keras takes seconds.
WRITER = """
import pathlib, runpy, sys
drafting = runpy.run_path(sys.argv[1])["drafting"]
with drafting(pathlib.Path(sys.argv[2]), "epoch_1.keras") as draft:
    draft.write_text("half")
    print(flush=True)
    input()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It has no `flock`.")
@pytest.mark.parametrize("save", [save_checkpoint, save_weights])
def test_a_draft_goes_once_its_process_is_killed(save, tmp_path):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    path = tmp_path / "epoch_2.keras"
    with subprocess.Popen(
        [sys.executable, "-c", WRITER, atomic.__file__, tmp_path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as writer:
        writer.stdout.readline()
        save(model, path)
        assert [x.read_text() for x in tmp_path.glob("*/*.keras")] == ["half"]
        writer.kill()
    save(model, path)
    assert list(tmp_path.iterdir()) == [path]
