"""The notebooks run, on made-up data and on a reader's files."""

import gzip
import re

import nbclient
import nbformat
import numpy as np
import pytest

from support import ROOT, write_parquet

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def pictures(cells):
    return sum("image/png" in output.get("data", {}) for cell in cells for output in cell.get("outputs", ()))


def write_fashion(folder):
    """Made-up images in the files of Fashion-MNIST."""
    folder.mkdir()
    for part, count in [("train", 1000), ("t10k", 50)]:
        pixels = np.random.default_rng(count).bytes(count * 784)
        labels = bytes(n % 10 for n in range(count))
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + pixels))
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels))
    return folder


def smaller_cells(path, settings):
    """A notebook's code, with less to compute and with further settings in its first cell."""
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    for cell in cells:
        cell.source = re.sub(r"\b(1500|4096)\b", "128", cell.source)  # The blocks of the made-up data sets.
    cells[0].source += f"\nHOSTS, SEEDS, FASHION_SEEDS = 2, 2, 2\n{settings}"
    return cells


@pytest.mark.filterwarnings("ignore")  # Jupyter's client leaves sockets to the garbage collector.
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_on_sample_data_and_on_the_readers_files(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(path, 4)
    saved = pictures(notebook.cells)
    fashion = write_fashion(tmp_path / "fashion")
    files = write_parquet(tmp_path / "data", [500], group=5)
    # A fifteenth of the made-up images would not hold one row group.
    on_samples = smaller_cells(path, f"FASHION, SHARE_HELD = {str(fashion)!r}, 2")
    on_files = smaller_cells(path, f"FILES, LABEL, FEATURES, FASHION = {str(files)!r}, 'id', 'x', 'absent'")
    # One kernel runs both, and forgets every name between them. A tight box would draw each figure twice.
    draw_once = nbformat.v4.new_code_cell("%config InlineBackend.print_figure_kwargs = {'bbox_inches': None}")
    notebook.cells = [draw_once, *on_samples, nbformat.v4.new_code_cell("%reset -f"), *on_files]
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert pictures(on_samples) == saved > 0
    assert pictures(on_files) == saved - (path.stem == "3-accuracy")  # Its last picture needs Fashion-MNIST.
