import os

import pytest
import torch
from hypothesis import settings

import workbench as wb
from tests.support import SHARED, TINY

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the demo, and take a core each
        base, os.environ["OMP_NUM_THREADS"] = base.parent, "1"
        torch.set_num_threads(1)
    os.environ["GAIT_WORKBENCH_CACHE"] = str(base / "cache")
    os.environ["TQDM_DISABLE"] = "1"


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the real data and reference outputs in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def casia_a(shared):
    return wb.data.load(shared / "data" / "casia-a.zip")


@pytest.fixture(scope="session")
def demo():
    return wb.data.demo()


@pytest.fixture(scope="session")
def few(demo):
    """Six people from three views."""
    return demo.sel(subject=demo.subjects[:6], view=["036", "090", "144"])


@pytest.fixture(scope="session")
def trace(few):
    return wb.trace("starter", few, precision="float32")


@pytest.fixture(scope="session")
def halves(demo):
    """The starter's embeddings of ten people to fit on, and of ten to test on."""
    return [wb.embed("starter", side) for side in demo.sel(view=["018", "054", "090", "144"]).split()]


@pytest.fixture(scope="session")
def rejector(halves):
    return wb.openset.fit(halves[0])


@pytest.fixture(scope="session")
def benchmark_table(halves):
    return wb.openset.benchmark(*halves, methods=["none", "threshold", "evidential"], rates=[0, 0.3, 0.5])


@pytest.fixture(scope="session")
def finished_run(few, tmp_path_factory):
    return wb.train(few, out=tmp_path_factory.mktemp("runs") / "finished", steps=16, validation=2, **TINY)
