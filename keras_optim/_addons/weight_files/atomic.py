"""Writing a file so that it is there whole, or not at all."""

import contextlib
import os
import pathlib
import platform
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from typing import BinaryIO

_PREFIX = ".keras_optim-draft"
_MARKER = "locked"


@contextlib.contextmanager
def replacing(path: pathlib.Path) -> Iterator[BinaryIO]:
    """Yields a new file that takes the place of `path` if all goes well."""
    path = path.resolve()  # Write through a symbolic link, not over it.
    with drafting(path.parent, path.name) as draft:
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)


@contextlib.contextmanager
def drafting(parent: pathlib.Path, name: str) -> Iterator[pathlib.Path]:
    """Yields a path that ends in `name`, in a temporary folder in `parent`.

    A process that is killed cannot remove its folder, so the next one does.
    """
    if not parent.is_dir():
        raise FileNotFoundError(f"The folder '{parent}' does not exist.")
    tags = [
        f"{zlib.crc32(os.fsencode(x)):08x}" for x in (platform.node(), name)
    ]
    # Some file systems keep locks within one machine. So a draft from another
    # machine is only removed if it was to become this same file.
    for pattern in (f"{tags[0]}-*", f"*-{tags[1]}-*"):
        for marker in list(parent.glob(f"{_PREFIX}-{pattern}/{_MARKER}")):
            _remove_if_abandoned(marker)
    prefix = "-".join([_PREFIX, *tags, ""])
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as folder:
        # The marker gets its name only once it is locked. Otherwise another
        # process could take this draft for abandoned.
        with open(pathlib.Path(folder, "unlocked"), "wb") as file:
            if _lock(file):
                os.replace(file.name, pathlib.Path(folder, _MARKER))
            yield pathlib.Path(folder, f"draft.{name[-200:]}")


def _remove_if_abandoned(marker: pathlib.Path) -> None:
    # The folder may be gone by now, or belong to another user.
    with contextlib.suppress(OSError):
        with open(marker, "r+b") as file:
            is_abandoned = _lock(file)
        if is_abandoned:
            shutil.rmtree(marker.parent)


def _lock(file: BinaryIO) -> bool:
    """Tries to take a lock that lasts while the file is open in a process."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
