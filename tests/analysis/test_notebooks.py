"""The notebooks run, on made-up data and on a reader's files."""

import gzip
import json
import shutil

import matplotlib.pyplot as plt
import nbclient
import nbformat
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import ROOT, encoded, without_grains_warning, write_tar

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
SMALL = {
    "1-schedules": {"SAMPLE_BLOCKS": 64, "LARGE_SAMPLE_BLOCKS": 128},
    "2-costs": {"SAMPLE_BLOCKS": 128, "HOSTS": 2},
    # A fifteenth of the made-up images would not hold one row group.
    "3-accuracy": {"SEEDS": 2, "FASHION": "fashion", "FASHION_SEEDS": 2, "SHARE_HELD": 2},
}


def outputs(cells):
    """The kinds of what the cells drew, and any warnings."""
    found = [output for cell in cells for output in cell.get("outputs", ())]
    kinds = [kind for output in found for kind in output.get("data", ()) if kind != "text/plain"]
    warnings = [without_grains_warning(output.text) for output in found if output.get("name") == "stderr"]
    return kinds + list(filter(None, warnings))


def write_fashion(folder):
    """Made-up images in the files of Fashion-MNIST."""
    folder.mkdir()
    for part, count in [("train", 1000), ("t10k", 50)]:
        pixels = np.random.default_rng(count).bytes(count * 784)
        labels = bytes(n % 10 for n in range(count))
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + pixels))
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels))


def cells_with(path, parameters):
    """A notebook's code, with one cell more after the one that is tagged "parameters", as papermill would add it."""
    first, *rest = (cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")
    assert first.metadata["tags"] == ["parameters"]
    defaults = {}
    exec(first.source, defaults)
    assert parameters.keys() <= defaults.keys()
    settings = "\n".join(f"{name} = {value!r}" for name, value in parameters.items())
    return [first, nbformat.v4.new_code_cell(settings), *rest]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # Jupyter's client leaves sockets to the garbage collector.
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_on_sample_data_and_has_its_outputs_stored(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(path, 4)
    saved = outputs(notebook.cells)
    write_fashion(tmp_path / "fashion")
    shutil.copy(path.with_name("shapes.py"), tmp_path)
    # A tight box would draw each figure twice.
    draw_once = nbformat.v4.new_code_cell("%config InlineBackend.print_figure_kwargs = {'bbox_inches': None}")
    notebook.cells = [draw_once, *cells_with(path, SMALL[path.stem])]
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert outputs(notebook.cells) == saved
    assert "image/png" in saved and "text/html" in saved


def write_own(kind, folder):
    """Writes 120 records in three sorted classes, and returns the name of their label."""
    images = [encoded(np.full((8 + n % 5, 9, 3), n, "u1"), "JPEG") for n in range(120)]
    folder.mkdir()
    if kind == "tars":
        members = [each for n in range(120) for each in [(f"{n}.jpg", images[n]), (f"{n}.cls", b"%d" % (n // 40))]]
        write_tar(folder / "a.tar", members)
        return "cls"
    if kind == "images":
        structs = [{"bytes": image, "path": None} for image in images]
        pq.write_table(pa.table({"image": structs, "label": np.arange(120) // 40}), folder / "a.parquet", 20)
        return "label"
    (folder / "a.jsonl").write_text(
        "".join(json.dumps({"text": f"topic{n // 40} " * n + "end"}) + "\n" for n in range(120))
    )
    return None


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tars", "images", "text"])
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_on_the_readers_files(path, kind, tmp_path):
    own = {"FILES": str(tmp_path / "data"), "LABEL": write_own(kind, tmp_path / "data")}
    names = {}
    for cell in cells_with(
        path, SMALL[path.stem] | own | ({"FASHION": "absent"} if "FASHION" in SMALL[path.stem] else {})
    ):
        if "LARGE_SAMPLE_BLOCKS" in cell.source and "FILES" not in cell.source:
            break  # What follows is about block sizes alone.
        exec(cell.source, names)
    assert plt.get_fignums() and len(names["source"]) == 120
    plt.close("all")
