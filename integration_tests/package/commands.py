"""Commands that must not see the checkout's package."""

import os
import pathlib
import subprocess


def run(*command: object, cwd: pathlib.Path, backend: str = "jax") -> str:
    """Returns what the command printed, and fails if the command does."""
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment | {"KERAS_BACKEND": backend},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout
