"""Runs the first lesson, and rewrites its outputs, its plot and its notebook.

The source is the text and the `python` blocks of `docs/getting-started.md`.
A `text` block directly below a `python` block is that block's output.
"""

import base64
import os
import pathlib
import re
import tempfile
import textwrap

import jupytext
import nbclient
import nbformat
from nbformat import NotebookNode
from rich.text import Text
from traitlets.config import Config

ROOT = pathlib.Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs/getting-started.md"
NOTEBOOK, PLOT = PAGE.with_suffix(".ipynb"), PAGE.with_suffix(".png")

_BLOCK = re.compile(
    r"(?P<code>^```python\n.*?^```\n)(?:\n```text\n.*?^```\n)?", re.S | re.M
)
_IMAGE = re.compile(r"^!\[.*\n\n", re.M)
_LINK = re.compile(r"\[([^\]]+)\]\(([\w-]+\.(?:md|ipynb))[^)]*\)")


def to_notebook(page: str) -> NotebookNode:
    """The page as a notebook without outputs."""
    source = _IMAGE.sub("", _BLOCK.sub(r"\g<code>", page))
    cells = jupytext.reads(source, "md").cells
    for index, cell in enumerate(cells):
        # Random ids would change the file each time that it is written.
        cell.id, cell.metadata = f"cell-{index}", {}
        if cell.cell_type == "markdown":
            # An uploaded notebook has no other pages beside it to link to.
            cell.source = _LINK.sub(r"\1 (`docs/\2`)", cell.source)
    kernel = {"name": "python3", "display_name": "Python 3"}
    metadata = {"kernelspec": kernel, "language_info": {"name": "python"}}
    return nbformat.v4.new_notebook(cells=cells, metadata=metadata)


def execute(
    notebook: NotebookNode,
    folder: pathlib.Path,
    package: pathlib.Path,
    **environment: str,
) -> None:
    """Runs every cell in `folder`, with `package` first on Python's path."""
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    paths = [str(package), *map(os.path.abspath, filter(None, inherited))]
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    with tempfile.TemporaryDirectory() as sockets:
        # Unlike TCP ports, socket files cannot clash between parallel tests.
        config = Config(
            KernelManager={"transport": "ipc", "ip": f"{sockets}/kernel"}
        )
        client = nbclient.NotebookClient(notebook, timeout=600, config=config)
        client.execute(cwd=str(folder), env=os.environ | environment)


def printed(cell: NotebookNode) -> str:
    """A cell's warnings and then its text, without colours and file names."""
    warnings, parts = [], []
    for output in cell.outputs:
        if output.get("name") == "stderr":
            found = re.findall(r"\b\w+Warning: .*", output.text)
            warnings += [textwrap.fill(x, 80) + "\n" for x in found]
        elif "image/png" not in output.get("data", {}):
            parts.append(output.get("text") or output.data["text/plain"])
    return Text.from_ansi("".join(warnings + parts)).plain.rstrip()


def plots(notebook: NotebookNode) -> list[bytes]:
    """The PNG images that the cells showed."""
    outputs = (x for cell in notebook.cells for x in cell.get("outputs", []))
    images = (x.get("data", {}).get("image/png") for x in outputs)
    return [base64.b64decode(image) for image in images if image]


def with_outputs(page: str, executed: NotebookNode) -> str:
    """The page, with the output of each block replaced by the notebook's."""
    cells = (cell for cell in executed.cells if cell.cell_type == "code")

    def replace(block: re.Match[str]) -> str:
        text = printed(next(cells))
        return block["code"] + (f"\n```text\n{text}\n```\n" if text else "")

    return _BLOCK.sub(replace, page)


def main() -> None:
    page = PAGE.read_text("utf-8")
    executed = to_notebook(page)
    with tempfile.TemporaryDirectory() as folder:
        # The page says that its outputs come from JAX on a CPU.
        device = {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}
        execute(executed, pathlib.Path(folder), ROOT, **device)
    (plot,) = plots(executed)
    PLOT.write_bytes(plot)
    PAGE.write_text(with_outputs(page, executed), "utf-8")
    nbformat.write(to_notebook(page), NOTEBOOK)


if __name__ == "__main__":
    main()
