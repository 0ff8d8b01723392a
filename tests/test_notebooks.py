import os
import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.browser.lab import CHROMIUM
from tests.support import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# Every cell runs, on less data and fewer steps. The browser's tour test and benchmarks.widgets use the full sizes.
REDUCTIONS = {
    "wb.data.demo()": 'wb.data.demo().sel(view=["054", "090", "126"])',
    'wb.data.demo("wild")': 'wb.data.synthetic_walks(20, scene="wild")',
    "steps=200": "steps=20",
}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_and_their_solutions_run_from_a_fresh_kernel(path, tmp_path):
    notebook = nbformat.read(path, 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert "widgets" not in notebook.metadata
    assert not any(cell.outputs or cell.execution_count for cell in code)
    assert sum("wb.data.demo(" in cell.source for cell in code) == 1
    if ".pdf" in path.read_text() and not CHROMIUM and not os.environ.get("CI"):
        pytest.skip("needs Chromium or Chrome")
    for cell in code:
        for full, reduced in REDUCTIONS.items():
            cell.source = cell.source.replace(full, reduced)
    solutions = re.findall(r"```python\n(.*?)```", "".join(cell.source for cell in notebook.cells), re.S)
    assert solutions
    notebook.cells += [nbformat.v4.new_code_cell(solution) for solution in solutions]
    NotebookClient(
        notebook, timeout=600, store_widget_state=False, resources={"metadata": {"path": tmp_path}}
    ).execute()
