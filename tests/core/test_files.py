"""Atomic writes, write errors, and netCDF round trips."""

import datetime
import errno
import os
import signal
import stat
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import workbench as wb
from workbench.core import netcdf
from workbench.core.files import translate_write_errors, write_atomically, write_bytes

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes, links and signals")
DATASET = xr.Dataset(
    {"score": (("row", "column"), np.ones((3, 2), np.float32), {"unit": None})},
    {"row": ["a", "b", "c"], "subject": ("row", ["1", "1", "2"]), "take": ("row", ["1", "2", "1"])},
)


def add_label(values):
    return DATASET.assign_coords(label=("row", values))


@posix_only
def test_overwriting_keeps_the_mode_and_writes_through_a_symlink(tmp_path):
    target = write_bytes(tmp_path / "private/gallery", b"old")
    target.chmod(0o600)
    (tmp_path / "link").symlink_to(target)
    write_bytes(tmp_path / "link", b"new", overwrite=True)
    assert (tmp_path / "link").is_symlink()
    assert (target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) == (b"new", 0o600)


def test_concurrent_writers_do_not_overwrite_or_remove_each_others_files(tmp_path):
    path = tmp_path / "result"
    with pytest.raises(wb.WorkbenchError, match="already exists"), write_atomically(path, overwrite=False) as first:
        first.write_bytes(b"first")
        write_bytes(path, b"second", overwrite=False)
        assert first.read_bytes() == b"first"
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"second"]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES, errno.ENOLCK, errno.ENOENT, errno.EIO])
def test_a_write_error_names_its_cause(tmp_path, code):
    with pytest.raises(wb.WorkbenchError, match=os.strerror(code)) as raised, translate_write_errors(tmp_path):
        raise OSError(code, os.strerror(code))
    assert ("disk space" in str(raised.value)) == (code == errno.ENOSPC)


KILLED_WRITER = """
import os, signal, sys
from workbench.core.files import write_atomically
with write_atomically(sys.argv[1]) as path:
    path.write_bytes(b"incomplete")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@posix_only
def test_the_next_write_removes_what_a_killed_writer_left(tmp_path):
    path = tmp_path / "result[1].nc"
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, path]).returncode == -signal.SIGKILL
    assert list(tmp_path.glob("*.partial")) and not path.exists()
    (tmp_path / f".{path.name}.0123abcd.partial").write_bytes(b"left by release 0.1")
    (starting_writers_lock := tmp_path / f".{path.name}.4567abcd.partial.lock").touch()
    write_bytes(path, b"complete")
    assert set(tmp_path.iterdir()) == {path, starting_writers_lock}


def test_sigint_during_a_netcdf_write_is_raised_after_hdf5_returns(tmp_path, monkeypatch):
    path, write = write_bytes(tmp_path / "result.nc", b"old"), netcdf._DeferredErrorFile.write
    completed_writes = []

    def interrupt_and_write(self, content):
        signal.raise_signal(signal.SIGINT)
        completed_writes.append(len(content))
        return write(self, content)

    monkeypatch.setattr(netcdf._DeferredErrorFile, "write", interrupt_and_write)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            wb.save(DATASET, path, overwrite=True)
    finally:
        handler = signal.signal(signal.SIGINT, previous_handler)
    assert completed_writes and handler is signal.default_int_handler
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    "dataset",
    [
        pytest.param(add_label(pd.to_datetime(["2026-01-01", None, "2026-03-01"])), id="datetime64"),
        pytest.param(add_label(pd.Categorical(["x", "y", "x"])), id="categorical"),
        pytest.param(add_label(np.array(["x" * 99, "y", "x" * 99], object)), id="long text"),
        pytest.param(DATASET.drop_vars("row").set_index(row=["subject", "take"]), id="MultiIndex"),
        pytest.param(DATASET.stack(cell=["row", "column"]), id="stacked"),
        pytest.param(DATASET.rename(score="a/b", subject="c/d", column="e/f", take="g h"), id="names"),
        pytest.param(DATASET.isel(row=0), id="scalar labels"),
        pytest.param(DATASET.isel(row=[]), id="empty"),
    ],
)
def test_netcdf_round_trip(tmp_path, dataset):
    xr.testing.assert_identical(wb.load(wb.save(dataset, tmp_path / "result.nc")), dataset)


def test_dates_are_saved_as_datetime64_in_a_file_that_xarray_opens(tmp_path):
    path = wb.save(add_label([datetime.date(2026, 1, day) for day in (1, 2, 3)]), tmp_path / "result.nc")
    with xr.open_dataset(path) as external:
        for dataset in (wb.load(path), external):
            assert list(dataset["label"].dt.day) == [1, 2, 3]


@pytest.mark.parametrize(
    "dataset",
    [
        pytest.param(add_label(["x", None, "y"]), id="mixed"),
        pytest.param(add_label(pd.date_range("2026", periods=3, tz="Asia/Tokyo")), id="time zone"),
        pytest.param(add_label(["x\0y", "", ""]), id="NUL"),
        pytest.param(DATASET.rename(score=1), id="integer name"),
        pytest.param(DATASET.assign_attrs(date=datetime.date(2026, 1, 1)), id="date attribute"),
    ],
)
def test_values_that_netcdf_would_change_are_refused(tmp_path, dataset):
    with pytest.raises(wb.WorkbenchError, match="str"):
        wb.save(dataset, tmp_path / "result.nc")
    assert not list(tmp_path.iterdir())
