"""The example notebook runs in a real kernel."""

import json
from pathlib import Path

import nbclient
import nbformat
import pytest

import hyperjax as hj

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def test_the_notebook_runs_and_shows_progress_figures_and_curves(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", 4)
    nbclient.execute(notebook, cwd=tmp_path)
    _, training, tracked, *_, real, _ = (c.outputs for c in notebook.cells if c.cell_type == "code")
    assert "Epoch 4/4 100%" in "".join(output.get("text", "") for output in training)
    assert "Test MAE" in training[-1].data["text/html"]
    assert training[-1].data["text/html"].count("<img") == 2
    errors = json.loads(tracked[-1].data["text/plain"])
    history = hj.load(tmp_path / "runs" / "angles").history
    assert errors == [round(epoch["validation_mae"], 1) for epoch in history]
    assert errors[-1] < 15  # Always saying 0 is off by 22.5°.
    assert "±" in real[-1].data["text/html"]
    assert "Worst examples" in (tmp_path / "runs" / "angles" / "report.html").read_text()
