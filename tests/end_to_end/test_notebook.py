"""Runs the notebook that ships in a real Jupyter kernel, with a tiny model under the real one's name."""

import re
import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.running import llmft, read_metrics


def as_shown(cell):
    """Jupyter joins a stream's pieces, and lets the text after a carriage return overwrite its line."""
    lines = []
    for line in printed(cell).split("\n"):
        shown = ""
        for piece in line.split("\r"):
            shown = piece + shown[len(piece) :]
        lines.append(shown.rstrip())
    return "\n".join(lines)


def printed(cell, stream="stdout"):
    return "".join(output.text for output in cell.outputs if output.get("name") == stream)


@pytest.mark.long
def test_the_notebook_runs_and_shows_one_bar(tiny, monkeypatch, tmp_path):
    shutil.copytree(tiny(), "HuggingFaceTB/SmolLM2-135M-Instruct")
    llmft("recipes", "notebook").ok()
    notebook = nbformat.read("notebook.ipynb", as_version=4)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    NotebookClient(notebook, timeout=300).execute()

    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    (training,) = (cell for cell in cells if "llmft.train(" in cell.source)
    assert re.search(r"\rstep 1/16 █░+ loss", printed(training))
    assert len(re.findall(r"^step \d+/16 ", as_shown(training), re.MULTILINE)) == 1
    assert re.search(r"^eval at step 16 .*examples\)\nstep 16/16 █{20} loss", as_shown(training), re.MULTILINE)
    for cell in cells:
        assert not re.search(r"\x1b|Warning", printed(cell) + printed(cell, "stderr"))
    assert "eval_is_right" in read_metrics("runs/orders", "eval_loss")[-1]
    assert Path("orders-hf/model.safetensors").is_file()
