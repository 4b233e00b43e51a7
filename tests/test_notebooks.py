import re
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = ROOT / "examples" / "notebooks"


@pytest.mark.parametrize("name", ["partition_flax", "rule_and_backend", "sparse_training"])
def test_notebook_runs_and_shows_rich_output(name):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=ROOT, timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("text/html" in output.get("data", {}) for output in outputs) >= 2


@pytest.mark.thorough
def test_the_profile_notebook_finds_its_nan():
    hub = pytest.importorskip("huggingface_hub")
    if not hub.try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors"):
        pytest.skip("distilgpt2 has not been downloaded")
    notebook = nbformat.read(NOTEBOOKS / "profile_and_find_nan.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=NOTEBOOKS, timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pages = [x["data"]["text/html"] for x in outputs if "text/html" in x.get("data", {})]
    assert "jg.optimize would save an estimated" in pages[0] and "would save none" in pages[2]
    assert re.search(r"sqrt at In\[\d+\]:3 gives NaN.*the where trap", pages[-1], re.S)
    assert outputs[-1]["text"] == "None\n"
