from pathlib import Path

import pytest

nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")


def test_the_notebook_runs():
    notebook = nbformat.read(Path(__file__).parents[3] / "examples" / "readout_geometry.ipynb", as_version=4)
    cells = [
        cell for cell in nbclient.NotebookClient(notebook, timeout=300).execute().cells if cell.cell_type == "code"
    ]
    assert all(cell.outputs for cell in cells)
