import pytest
import xarray as xr

import workbench as wb
from tests.support import AWKWARD_NAMES, make_gaussian_embeddings, run_python
from workbench.core import files


@pytest.fixture(scope="module")
def items(trace, halves, rejector, benchmark_table):
    enrolled, probes = wb.openset.leave_out(halves[1])
    gallery = wb.Gallery(enrolled, rejector)
    results = {
        "embeddings": probes,
        "scores": wb.evaluate(halves[1]),
        "benchmark": benchmark_table,
        "answers": gallery.identify(probes, top=2),
    }
    results |= {
        "prompts": trace.prompts(),
        "attention": trace.attention(0, window=None),
        "sweep": trace.sweep(window=[4, None]),
    }
    results["names"] = make_gaussian_embeddings(4, 1).assign_coords(subject=("sequence", AWKWARD_NAMES))
    return results | {"trace": trace[12:24], "model": trace.model, "rejector": rejector, "gallery": gallery}


def test_every_type_round_trips(items, tmp_path):
    loaded = {name: wb.load(wb.save(item, tmp_path / name)) for name, item in items.items()}
    for name, item in items.items():
        if isinstance(item, xr.DataArray | xr.Dataset):
            xr.testing.assert_identical(loaded[name], item)
    assert loaded["model"].fingerprint == items["model"].fingerprint
    xr.testing.assert_identical(loaded["trace"].embed(k=2), items["trace"].embed(k=2))
    assert len(loaded["trace"].features) == 12 * 30
    for gallery in (loaded["gallery"], wb.Gallery(items["gallery"].entries, loaded["rejector"])):
        xr.testing.assert_identical(gallery.identify(items["embeddings"], top=2), items["answers"])


@pytest.mark.parametrize("name", ["embeddings", "trace", "model", "rejector", "gallery"])
def test_overwriting_truncation_and_newer_formats_are_clear_errors(items, tmp_path, monkeypatch, name):
    path = wb.save(items[name], tmp_path / "file")
    with pytest.raises(wb.WorkbenchError, match="overwrite=True"):
        wb.save(items[name], path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(wb.WorkbenchError, match="truncated"):
        wb.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT_VERSION", files.FORMAT_VERSION + 1)
        wb.save(items[name], path, overwrite=True)
    with pytest.raises(wb.WorkbenchError, match="Upgrade"):
        wb.load(path)


@pytest.mark.parametrize("name", ["embeddings", "scores", "trace", "model", "rejector", "gallery"])
def test_a_damaged_file_is_refused(items, tmp_path, name):
    path = wb.save(items[name], tmp_path / "file")
    content = path.read_bytes()
    quarter = len(content) // 4
    zeroed = [content[:start] + bytes(quarter) + content[start + quarter :] for start in range(0, 4 * quarter, quarter)]
    offsets = [*range(0, len(content), len(content) // 20), len(content) - 1]
    flipped = [content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :] for offset in offsets]
    for damaged in [*zeroed, *flipped, content[:-8]]:
        path.write_bytes(damaged)
        with pytest.raises(wb.WorkbenchError, match="damaged"):
            wb.load(path)


FULL_DISK = """
import resource, signal, numpy as np, workbench as wb
walks, large = wb.data.demo(), wb.embeddings(np.ones((900, 900)), subject="a")
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
for write in (lambda: wb.save(large, "existing", overwrite=True),
              lambda: wb.save(wb.models.load("starter"), "existing", overwrite=True),
              lambda: wb.data.from_arrays(list(walks[:99]), subject="full disk"), lambda: wb.train(walks, out="run")):
    try:
        write()
    except wb.WorkbenchError as error:
        print(error)
"""


def test_a_full_disk_is_a_clear_error_and_loses_nothing(demo, tmp_path):
    (tmp_path / "existing").write_text("old")
    assert run_python("-c", FULL_DISK, cwd=tmp_path).stdout.count("Free some disk space") == 4
    assert (tmp_path / "existing").read_text() == "old"
    assert not list(tmp_path.rglob("*.partial"))
