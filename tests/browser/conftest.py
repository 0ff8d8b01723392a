import os

import pytest

from tests.browser.lab import CHROMIUM, start_jupyterlab


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    if not CHROMIUM and not os.environ.get("CI"):
        pytest.skip("needs Chromium or Chrome")
    with start_jupyterlab(tmp_path_factory.mktemp("lab")) as server:
        yield server
