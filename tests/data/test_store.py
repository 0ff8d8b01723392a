"""A store survives failed loads, interruptions and upgrades."""

import errno
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import pytest
from filelock import FileLock, Timeout

import workbench as wb
from tests.data.sources import assert_same_walks, draw_clip, make_walks, write_frames, write_source
from workbench.data import loader
from workbench.data.filesystem import Directory, Entry
from workbench.data.store import compute_cache_key

PARTITION = {"TRAIN_SET": ["002"], "TEST_SET": ["001"]}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return wb.data.load(write_source(tmp_path_factory.mktemp("expected")))


@pytest.fixture
def source(tmp_path):
    return write_source(tmp_path / "source")


@pytest.fixture
def prepared_paths(monkeypatch):
    """The paths of the units that are prepared during the test."""
    paths, prepare_unit = [], loader.prepare_unit

    def record_call(cache_key, unit, options):
        paths.append(unit.path)
        return prepare_unit(cache_key, unit, options)

    monkeypatch.setattr(loader, "prepare_unit", record_call)
    return paths


def deny_reading(monkeypatch, path_prefix):
    """File modes do not restrict root, which runs the tests in containers."""
    open_file = Directory.open_file

    def open_or_raise(self, path):
        if path.startswith(path_prefix):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return open_file(self, path)

    monkeypatch.setattr(Directory, "open_file", open_or_raise)


def count_stored_clips(directory):
    with closing(sqlite3.connect(directory / "walks.sqlite")) as connection:
        return connection.execute("SELECT count(*) FROM pixels").fetchone()[0]


def test_cache_keys_are_those_of_release_0_1():
    assert compute_cache_key(Path("/data/walks"), None, "{subject}", True, False) == "f2ce63f9b71b9021d7461220"
    assert compute_cache_key(2, True, None, loader.NO_SEGMENTER_KEY) == "d9779178b77bba5906cdbb62"
    assert compute_cache_key("ann/1", [Entry("1.png", 10, 20)]) == "2a639607a8dbbd84111d3c13"
    assert (
        wb.data.from_arrays([np.full((5, 64, 64), np.eye(64) * 255, np.uint8)], subject="ann").index.attrs["dataset"]
        == "arrays b2d6e3"
    )


def test_the_cache_detects_a_changed_added_or_removed_frame(source, prepared_paths):
    directory = source / "001/nm-01/090"
    original = wb.data.load(source)[0]
    cv2.imwrite(str(directory / "001.png"), draw_clip(7)[0])
    assert not np.array_equal(wb.data.load(source)[0][0], original[0])
    shutil.copy(directory / "001.png", directory / "009.png")
    assert len(wb.data.load(source)[0]) == 9
    (directory / "002.png").unlink()
    assert len(wb.data.load(source)[0]) == 8
    assert count_stored_clips(wb.data.load(source).path) == 4
    assert prepared_paths[4:] == ["001/nm-01/090"] * 3


def test_an_interrupted_load_does_not_repeat_finished_work(source, monkeypatch, prepared_paths, expected):
    prepare_unit = loader.prepare_unit

    def interrupt_third_call(*arguments):
        packed = prepare_unit(*arguments)
        if len(prepared_paths) == 3:
            raise KeyboardInterrupt
        return packed

    monkeypatch.setattr(loader, "prepare_unit", interrupt_third_call)
    with pytest.raises(KeyboardInterrupt):
        wb.data.load(source, workers=1)
    assert_same_walks(wb.data.load(source, workers=1), expected)
    assert len(prepared_paths) == 5


@pytest.mark.parametrize("failure", ["oversize frame", "damaged archive", "nothing usable", "wrong partition"])
def test_a_failed_reload_leaves_the_store_intact(source, tmp_path, expected, failure):
    walks = wb.data.load(source, out=tmp_path / "store")
    write_frames(source / "001/nm-01/090", draw_clip(9)[:3] * 0)
    options = {}
    if failure == "oversize frame":
        cv2.imwrite(str(source / "002/nm-05/090/001.png"), np.zeros((2, 9000), np.uint8))
    elif failure == "damaged archive":
        (source / "003.zip").write_bytes(b"not a zip")
    elif failure == "nothing usable":
        for file in source.rglob("*.png"):
            file.write_bytes(b"")
    else:
        options["partition"] = {"TRAIN_SET": ["ann"], "TEST_SET": ["bob"]}
    with pytest.raises(wb.WorkbenchError):
        wb.data.load(source, out=tmp_path / "store", workers=1, **options)
    for actual in (walks, wb.data.load(tmp_path / "store")):
        assert_same_walks(actual, expected)
        assert actual.report.empty


def test_the_units_of_a_failed_load_are_erased_by_the_next_one(source):
    store = wb.data.load(source).path
    write_frames(source / "003/nm-01/090", draw_clip(9))
    write_frames(source / "004/nm-01/090", np.zeros((1, 2, 9000), np.uint8))
    with pytest.raises(wb.WorkbenchError, match="limit"):
        wb.data.load(source, workers=1)
    assert count_stored_clips(store) == 5
    for subject in ("003", "004"):
        shutil.rmtree(source / subject)
    assert count_stored_clips(wb.data.load(source).path) == 4


@pytest.mark.parametrize("partitions", [(PARTITION, None), (None, PARTITION)])
def test_each_load_keeps_its_split(tmp_path, prepared_paths, partitions):
    source = write_source(tmp_path, ["001/a", "001/b", "002/a", "002/b"])
    paths = [wb.data.load(source, partition=partition).path for partition in 2 * partitions]
    assert paths[:2] == paths[2:]
    for path, partition in zip(paths, partitions, strict=False):
        assert wb.data.load(path).split()[0].subjects == (["002"] if partition else ["001"])
    assert len(prepared_paths) == 4


def test_out_refuses_another_split_but_accepts_an_extended_one(source, tmp_path):
    wb.data.load(source, partition=PARTITION, out=tmp_path / "store")
    with pytest.raises(wb.WorkbenchError, match="another split"):
        wb.data.load(source, out=tmp_path / "store")
    write_frames(source / "003/nm-01/090", draw_clip(9))
    walks = wb.data.load(source, partition=PARTITION | {"TEST_SET": ["001", "003"]}, out=tmp_path / "store")
    assert [part.subjects for part in walks.split()] == [["002"], ["001", "003"]]


@pytest.mark.parametrize("is_archived", [False, True])
def test_a_read_error_is_reported_with_its_cause_and_not_cached(source, monkeypatch, expected, is_archived):
    if is_archived:
        shutil.make_archive(source / "002", "zip", source, "002")
        shutil.rmtree(source / "002")
    with monkeypatch.context() as patch:
        deny_reading(patch, "002")
        walks = wb.data.load(source)
        assert walks.subjects == ["001"]
        assert set(walks.report.query("code == 'unreadable'")["reason"]) == {"could not be read: Permission denied"}
        assert wb.data.load(source).report.equals(walks.report)
    walks = wb.data.load(source)
    assert_same_walks(walks, expected)
    assert walks.report.empty


def test_a_read_error_never_erases_prepared_walks(source, monkeypatch, expected):
    path = wb.data.load(source).path
    os.utime(source / "002/nm-01/090/001.png", (0, 0))
    deny_reading(monkeypatch, "002")
    with pytest.raises(wb.WorkbenchError, match="Permission denied"):
        wb.data.load(source)
    assert_same_walks(wb.data.load(path), expected)


def test_a_store_reopens_without_its_source(source, tmp_path, expected):
    path = wb.data.load(source, out=tmp_path / "store").path
    shutil.rmtree(source)
    assert_same_walks(wb.data.load(path), expected)


def test_a_format_1_store_is_reloaded_without_its_cached_read_errors(source, tmp_path, prepared_paths, expected):
    store = wb.data.load(source, out=tmp_path / "store").path
    with closing(sqlite3.connect(store / "walks.sqlite")) as connection:
        connection.executescript("""
            DROP TABLE pending_units;
            ALTER TABLE notes DROP COLUMN code;
            UPDATE catalogue SET header = json_remove(
                json_set(header, '$.format', 1, '$.state', 'old'), '$.checksum', '$.partition', '$.preparation');
            INSERT INTO notes SELECT unit, path || '/009.png', 'dropped', 'empty, truncated or not an image'
                FROM clips WHERE path = '002/nm-01/090';
        """)
    assert list(wb.data.load(store).report["code"]) == ["empty_truncated_or_not_an_image"]
    walks = wb.data.load(source, out=store)
    assert_same_walks(walks, expected)
    assert walks.report.empty
    assert prepared_paths[4:] == ["002/nm-01/090"]


def test_no_damaged_page_of_a_store_changes_its_walks(tmp_path):
    original = make_walks(["ann", "bob", "cyd"])
    file = wb.save(original, tmp_path / "store") / "walks.sqlite"
    content, error_count = file.read_bytes(), 0
    for offset in range(0, len(content), 2048):
        file.write_bytes(content[:offset] + bytes(2048) + content[offset + 2048 :])
        try:
            walks = wb.load(file.parent)
            repr(walks)
            assert_same_walks(walks, original)
        except wb.WorkbenchError as error:
            assert "damaged" in str(error)
            error_count += 1
    assert error_count > 10
    file.write_bytes(content.replace(b'"protocol": "general"', b'"protocol": "casia-b"'))
    with pytest.raises(wb.WorkbenchError, match="checksum"):
        wb.load(file.parent)


def test_concurrent_loads_prepare_each_unit_once(source, prepared_paths, expected):
    with ThreadPoolExecutor(2) as executor:
        assert {walks.fingerprint for walks in executor.map(wb.data.load, [source] * 2)} == {expected.fingerprint}
    assert len(prepared_paths) == 4


BLOCKING_LOAD = """
import os, sys, time, pathlib, filelock
from workbench.data import loader, store

def block_forever(cache_key, unit, options):
    with filelock.FileLock(lock_path):
        pathlib.Path(lock_path + ".held").touch()
        time.sleep(60)

lock_path, loader.prepare_unit, store.MIN_UNITS_FOR_PROCESSES = sys.argv[2], block_forever, 1
loader.load(sys.argv[1], workers=2)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_sigkill_leaves_no_workers_and_the_next_load_removes_the_scratch(source, tmp_path, monkeypatch, expected):
    monkeypatch.setenv("GAIT_WORKBENCH_CACHE", str(tmp_path / "cache"))
    archive, worker_lock = shutil.make_archive(tmp_path / "data", "tar", source), tmp_path / "worker.lock"
    command = [sys.executable, "-c", BLOCKING_LOAD, archive, worker_lock]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        deadline = time.monotonic() + 60
        while not (tmp_path / "worker.lock.held").exists() and time.monotonic() < deadline and process.poll() is None:
            time.sleep(0.05)
        try:
            wb.data.load(source)  # must not remove the scratch directory of a live process
            with pytest.raises(Timeout):
                FileLock(worker_lock).acquire(timeout=0)
        finally:
            process.send_signal(signal.SIGKILL)
    assert len(list((tmp_path / "cache/scratch").rglob("*.png"))) == 32
    with FileLock(worker_lock, timeout=20):  # released only when the worker exits
        assert_same_walks(wb.data.load(archive), expected)
    assert not list((tmp_path / "cache/scratch").iterdir())
