import os
import re

import numpy as np
import pytest

from tests.browser.lab import CHROMIUM
from tests.data.sources import write_source
from tests.support import ROOT

PAGES = [
    page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))] if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
    if ".pdf" in code and not CHROMIUM and not os.environ.get("CI"):
        pytest.skip("needs Chromium or Chrome")
    monkeypatch.chdir(tmp_path)
    write_source(tmp_path / "silhouettes", [f"{name}/side/{take}" for name in ("ann", "bob") for take in (1, 2)])
    labels = {"labels": np.repeat(["075", "076"], 2), "types": ["nm-01", "nm-05"] * 2, "views": ["090"] * 4}
    np.savez("features.npz", embeddings=np.random.default_rng(0).normal(size=(4, 8, 2)), **labels)
    names = {}
    exec(compile(code, page.name, "exec"), names)
    assert "wb" in names
